"""Mapping each input file to its output path, before anything is written."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from fdd.errors import MediaError, SettingError
from fdd.media.directories import IMAGE_SUFFIXES, is_image, walk_files
from fdd.media.map_names import has_map_name
from fdd.media.unsupported import UNSUPPORTED_SUFFIXES, is_text_with_media_suffix, validate_supported_format
from fdd.media.video import CONTAINERS, is_video
from fdd.runtime.identity import FileIdentity, get_file_identity, validate_outputs_are_not_inputs

IGNORED_FILE_NAMES = ("thumbs.db", "desktop.ini")
FLOAT_MAP_SUFFIXES = (".exr", ".pfm")
SIBLING_RADIUS = 3


@dataclass(frozen=True)
class WriteOptions:
    """The options that override the safe defaults for writing files."""

    overwrite: bool = False  # replace files that were not generated from these inputs
    force: bool = False  # process files that are detected as label or depth maps
    allow_loss: bool = False  # write a file that lacks features of its input
    bit_depth: int | None = None  # the significant bits of 16-bit samples, overriding the file and the estimate

    def list_overrides(self) -> list[str]:
        """Return the options that change a result and that earlier journals did not hash, where they are set."""
        return [f"bit_depth={self.bit_depth}"] if self.bit_depth else []


@dataclass(frozen=True, slots=True)
class FileJob:
    """The input path and output path of one file to process."""

    input_path: Path
    output_path: Path
    qualified_name: PurePath  # for map detection: starts with the name of the input directory, or else of the parent
    is_explicit: bool  # passed as an argument, not found in a directory
    output_exists_in_inputs: bool = False  # such a file counts as an input, unless the journal records it as an output
    siblings: tuple[Path, ...] = ()  # the nearest other input images with the same stem

    def detect_file_type(self) -> Literal["image", "video", "data"]:
        """Return the input's type. Raises `MediaError` for an image or video in an unsupported format."""
        path = self.input_path
        if not path.is_file():
            raise MediaError("it is a broken link, or not a regular file")
        if is_text_with_media_suffix(path) and not self.is_explicit:
            return "data"
        if _is_media(path):
            return "image" if is_image(path) else "video"
        suffix = path.suffix.lower()
        keeps_suffix = suffix == self.output_path.suffix.lower()
        if keeps_suffix and suffix in FLOAT_MAP_SUFFIXES and has_map_name(self.qualified_name):
            return "data"
        validate_supported_format(path, by_content=not self.is_explicit)
        return "image" if self.is_explicit else "data"

    def has_same_container(self) -> bool:
        """Return whether the input suffix and the output suffix denote the same video container."""
        input_suffix, output_suffix = self.input_path.suffix.lower(), self.output_path.suffix.lower()
        return CONTAINERS.get(input_suffix, input_suffix) == CONTAINERS.get(output_suffix, output_suffix)


@dataclass(frozen=True)
class FileManifest:
    """The jobs of one run, and the directory that contains all their outputs."""

    jobs: list[FileJob]
    output_directory: Path


class _InputFile(NamedTuple):
    path: Path
    relative_output_path: PurePath
    qualified_name: PurePath
    is_explicit: bool


def build_manifest(
    inputs: Sequence[Path], output: Path, format: str | None = None, subdirectories: Sequence[str] = ("",)
) -> FileManifest:
    """Return one job for each input file and each of the `subdirectories` of `output`.

    The contents of a single input directory go directly into `output`; several inputs keep their own names in it.
    Raises `MediaError` if an input is missing or would be overwritten, or if two inputs have the same output path.
    """
    inputs = list({_normalize_path(path): path for path in inputs}.values())
    if missing := [path for path in inputs if not path.exists()]:
        raise MediaError(f"{missing[0]}: no such file or directory")
    suffix = None if format is None else "." + format.lower().lstrip(".")
    if suffix is not None and suffix not in IMAGE_SUFFIXES:
        raise SettingError(f"unknown format '{format}'; choose from png, jpg, webp, tiff, bmp, ppm, gif, avif and jp2")
    if _is_media(output) and not output.is_dir():
        manifest = FileManifest([_make_single_job(inputs, output, suffix)], output.parent)
    elif output.exists() and not output.is_dir():
        raise MediaError(f"{output} is a file; --output must be a directory, or the name of an image or a video")
    else:
        manifest = FileManifest(list(_make_directory_jobs(inputs, output, suffix, subdirectories)), output)
    if not any(
        job.is_explicit or _is_media(job.input_path) or job.input_path.suffix.lower() in UNSUPPORTED_SUFFIXES
        for job in manifest.jobs
    ):
        raise MediaError(f"there are no images or videos in {', '.join(map(str, inputs))}")
    _validate_output_paths(manifest.jobs)
    return manifest


def _make_single_job(inputs: Sequence[Path], output: Path, suffix: str | None) -> FileJob:
    input_path = inputs[0]
    if len(inputs) > 1 or input_path.is_dir():
        raise MediaError(
            f"{output} is a file name; --output must be a directory for an input directory or several inputs"
        )
    if input_path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        validate_supported_format(input_path, by_content=False)
    if is_video(input_path) != is_video(output):
        raise MediaError(f"cannot convert {input_path} to {output}: both must be images, or both videos")
    if suffix is not None and suffix != output.suffix.lower():
        raise SettingError(f"--format {suffix[1:]} conflicts with the output suffix {output.suffix}; omit --format")
    return FileJob(input_path, output, _qualify_name(input_path), is_explicit=True)


def _make_directory_jobs(
    inputs: Sequence[Path], output_directory: Path, suffix: str | None, subdirectories: Sequence[str]
) -> Iterator[FileJob]:
    files, excluded_identities = _list_input_files(inputs, output_directory)
    siblings = _find_siblings([file.path for file in files if is_image(file.path)])
    for file in files:
        relative_path = file.relative_output_path
        if suffix and is_image(file.path):
            relative_path = relative_path.with_suffix(suffix)
        for subdirectory in subdirectories:
            output_path = output_directory / subdirectory / relative_path
            exists_in_inputs = bool(excluded_identities) and get_file_identity(output_path) in excluded_identities
            yield FileJob(
                input_path=file.path,
                output_path=output_path,
                qualified_name=file.qualified_name,
                is_explicit=file.is_explicit,
                output_exists_in_inputs=exists_in_inputs,
                siblings=siblings.get(file.path, ()),
            )


def _list_input_files(inputs: Sequence[Path], output_directory: Path) -> tuple[list[_InputFile], set[FileIdentity]]:
    """Return the files to process, and the identities of those excluded because they are in `output_directory`."""
    files: list[_InputFile] = []
    excluded_identities: set[FileIdentity] = set()
    for root, output_name in zip(inputs, _choose_output_names(inputs), strict=True):
        if not root.is_dir():
            files.append(_InputFile(root, output_name, _qualify_name(root), is_explicit=True))
            continue
        root_name = _normalize_path(root).name
        for path, is_in_output in _walk_input_directory(root, output_directory):
            if is_in_output:
                if (identity := get_file_identity(path)) is not None:
                    excluded_identities.add(identity)
            elif path.name.lower() not in IGNORED_FILE_NAMES:
                subpath = path.relative_to(root)
                files.append(_InputFile(path, output_name / subpath, root_name / subpath, is_explicit=False))
    return files, excluded_identities


def _find_siblings(images: Sequence[Path]) -> dict[Path, tuple[Path, ...]]:
    """Map each of the `images` that shares its stem to up to `SIBLING_RADIUS` such images on each side of it."""
    by_stem: dict[str, list[Path]] = defaultdict(list)
    for path in images:
        by_stem[path.stem].append(path)
    return {
        path: (*group[max(0, index - SIBLING_RADIUS) : index], *group[index + 1 : index + 1 + SIBLING_RADIUS])
        for group in by_stem.values()
        if len(group) > 1
        for index, path in enumerate(group)
    }


def _walk_input_directory(root: Path, output_directory: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each file under `root`, and whether its path passes through `output_directory`."""
    output_identity = get_file_identity(output_directory)

    @cache
    def is_in_output(directory: Path) -> bool:
        return directory != root and (get_file_identity(directory) == output_identity or is_in_output(directory.parent))

    return ((path, is_in_output(path.parent)) for path in walk_files(root))


def _choose_output_names(inputs: Sequence[Path]) -> list[PurePath]:
    """Return each input's path in the output: its name or, if two names collide, its path from the common ancestor."""
    if len(inputs) == 1 and inputs[0].is_dir():
        return [PurePath()]
    paths = [_normalize_path(path) for path in inputs]
    if len({path.name for path in paths}) == len(paths):
        return [PurePath(path.name) for path in paths]
    ancestor = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(ancestor) for path in paths]


def _validate_output_paths(jobs: Sequence[FileJob]) -> None:
    validate_outputs_are_not_inputs((job.output_path for job in jobs), (job.input_path for job in jobs))
    resolve_directory = cache(os.path.realpath)
    inputs_by_output: dict[tuple[str, str], Path] = {}
    for job in jobs:
        key = resolve_directory(job.output_path.parent), job.output_path.name
        if key in inputs_by_output:
            raise MediaError(
                f"{inputs_by_output[key]} and {job.input_path} have the same output path {job.output_path}; "
                "rename one, or keep the input formats"
            )
        inputs_by_output[key] = job.input_path


def _is_media(path: Path) -> bool:
    return is_image(path) or is_video(path)


def _qualify_name(path: Path) -> PurePath:
    return PurePath(_normalize_path(path).parent.name, path.name)


def _normalize_path(path: Path) -> Path:
    """Return the absolute `path` with `..` removed, without resolving symbolic links."""
    return Path(os.path.normpath(path.absolute()))
