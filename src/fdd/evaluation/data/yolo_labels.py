"""Matching YOLO label files with images. An image without one has no objects, so a missed match lowers the score."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fdd.errors import DataError
from fdd.evaluation.data.samples import describe_orphans
from fdd.evaluation.data.text import read_text
from fdd.media.directories import IMAGE_SUFFIXES, is_image, walk_files

LABEL_LINE = re.compile(r"\s*[\d.]+[ \t]+[\d.-]")


def match_labels(images: Sequence[Path]) -> tuple[dict[Path, Path], str]:
    """Return the label path of each of `images`, which need not exist, and a note on label files without an image.

    Raises `DataError` if there are both such files and images without a label file: they may be misnamed pairs.
    """
    absolute_paths = {image: Path(os.path.normpath(image.absolute())) for image in images}
    directories = {path.parent for path in absolute_paths.values()}
    label_directories = {directory: _find_label_directory(directory) for directory in directories}
    matches: dict[Path, Path] = {}
    orphans: list[Path] = []
    for directory in sorted(directories):
        if directories.isdisjoint(directory.parents):
            directory_matches, directory_orphans = _match_directory(directory, label_directories[directory])
            matches |= directory_matches
            orphans += directory_orphans
    labels = {
        image: matches.get(path, label_directories[path.parent] / f"{path.stem}.txt")
        for image, path in absolute_paths.items()
    }
    orphans = sorted(set(orphans) - set(labels.values()))
    if orphans and (unlabeled := [image for image, label in labels.items() if not label.is_file()]):
        raise DataError(
            f"{orphans[0]} matches no image, and {unlabeled[0]} has no label file; rename or remove the label files "
            f"that match no image ({len(orphans)}), or add an empty one for each image that has no objects"
        )
    return labels, describe_orphans(orphans)


def _find_label_directory(image_directory: Path) -> Path:
    """Replace the last `images` in the path with `labels`. If there is none, the labels are beside the images."""
    parts = list(image_directory.parts)
    if "images" in parts:
        parts[-1 - parts[::-1].index("images")] = "labels"
    if not (label_directory := Path(*parts)).is_dir():
        raise DataError(f"{image_directory} has no labels: the directory {label_directory} is missing")
    return label_directory


def _match_directory(image_directory: Path, label_directory: Path) -> tuple[dict[Path, Path], list[Path]]:
    """Return the label file of each image under `image_directory` that has one, and the unmatched label files."""
    labels = {path.relative_to(label_directory): path for path in walk_files(label_directory) if _is_text_file(path)}
    matches = {}
    unmatched_images = defaultdict(list)
    for image in filter(is_image, walk_files(image_directory)):
        name = image.relative_to(image_directory)
        if label := labels.get(name.with_suffix(".txt")):
            matches[image] = label
        else:
            unmatched_images[_normalize_name(name)].append(image)
    exact_matches = set(matches.values())
    orphans = []
    for name, label in labels.items():
        if label in exact_matches:
            continue
        candidates = unmatched_images.get(_normalize_name(name), [])
        # "a.png.txt" names one of "a.png" and "a.jpg".
        candidates = [image for image in candidates if image.name == label.stem] or candidates
        if len(candidates) > 1:
            raise DataError(f"{label} could belong to {candidates[0]} or to {candidates[1]}; rename it")
        if not candidates:
            orphans.append(label)
        elif (other_label := matches.setdefault(candidates[0], label)) != label:
            raise DataError(f"{other_label} and {label} could both be the label of {candidates[0]}; remove one")
    return matches, list(filter(_contains_boxes, orphans))


def _is_text_file(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def _normalize_name(name: Path) -> str:
    """Remove what tools and file systems change in a name: case, Unicode form, trailing spaces and extra suffixes.

    >>> _normalize_name(Path("Day/Frame.1.PNG .txt"))
    'day/frame.1'
    """
    text = unicodedata.normalize("NFKC", name.as_posix()).casefold()
    while (suffix := Path(text).suffix) in (*IMAGE_SUFFIXES, ".txt"):
        text = text.removesuffix(suffix).rstrip()
    return text


def _contains_boxes(path: Path) -> bool:
    """Distinguish a label file from a class list, an image list or a README."""
    try:
        return bool(LABEL_LINE.match(read_text(path)))
    except DataError:
        return False
