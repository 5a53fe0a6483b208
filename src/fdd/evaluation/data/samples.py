"""The types that dataset readers return. Images and labels are decoded lazily, so a dataset of any size streams."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fdd.errors import DataError
from fdd.evaluation.corruptions import CLEAN, Condition
from fdd.evaluation.data.text import read_lines
from fdd.media.directories import is_image, walk_files
from fdd.media.orientation import Header, read_header
from fdd.media.reading import read_image
from fdd.media.unsupported import CAMERA_RAW_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES

VALIDATION_NAMES = ("val", "valid", "validation")
TRAINING_SPLIT = re.compile(r"train(ing)?[\W_]?\d*", re.IGNORECASE)
# In order of preference.
HELD_OUT_SPLITS = [re.compile(rf"{name}[\W_]?\d*", re.IGNORECASE) for name in (*VALIDATION_NAMES, "test(ing)?")]
UNSUPPORTED_SUFFIXES = frozenset(f"{CAMERA_RAW_SUFFIXES} {UNSUPPORTED_IMAGE_SUFFIXES}".split())


@dataclass(frozen=True, slots=True)
class ImageSource:
    """An image file, or one `row` of a `.npy` array of images whose (height, width) is `size`."""

    path: Path
    row: int | None = None
    size: tuple[int, int] = (0, 0)

    def read(self) -> np.ndarray[Any, Any]:
        """Decode to uint8 (H, W, 3), without applying the EXIF orientation."""
        if self.row is not None:
            return np.array(np.load(self.path, "r")[self.row])
        return read_image(self.path).to_rgb8()

    def read_header(self) -> Header:
        """Return the size and the EXIF orientation."""
        return read_header(self.path) if self.row is None else Header(self.size)


@dataclass(frozen=True, slots=True)
class Label:
    """A label's path, and a function that reads it in its task's format, given the image's (height, width).

    `read_canvas` is set for formats that do not specify whether they follow the image's EXIF orientation. It returns
    the header of the image that was annotated, with a size of (0, 0) if that is unknown.
    """

    path: Path
    read: Callable[[tuple[int, int]], Any]
    read_canvas: Callable[[], Header] | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    """An image and its label. `images` has the conditions stored as files; others are generated from the clean one."""

    name: str
    images: Mapping[Condition, ImageSource]
    label: Label | None = None
    # Filled in by `validation.validate_dataset`.
    size: tuple[int, int] = (0, 0)  # (height, width), after applying the orientation
    orientations: tuple[int, ...] = ()  # the EXIF orientation to apply to each of `images`
    label_digest: str = ""


@dataclass(frozen=True)
class Classes:
    """The model's class count and class names, if known."""

    count: int | None = None
    names: Sequence[str] = ()
    is_confirmed: bool = False  # the user has declared that the dataset has the same classes
    order: str | None = None  # of numbered class directories: "numeric" or "text"


@dataclass(frozen=True)
class Dataset:
    """`layout` names the detected layout. `stored_conditions` are the corruptions that the dataset has as files."""

    layout: str
    samples: Sequence[Sample]
    stored_conditions: Sequence[Condition] = ()
    note: str = ""  # an assumption of the reader that the user may need to override
    # The dataset's class names by id, if its boxes are matched with a detector's by id alone.
    class_names: Mapping[int, str] = field(default_factory=dict)
    has_ambiguous_ids: bool = False  # a model that counts these classes from 0 would number them differently
    labeled_classes: frozenset[int] | None = None  # of boxes and label maps; filled in by `validation.validate_dataset`


def make_clean_sample(root: Path, image: Path, label: Label | None = None) -> Sample:
    """Return a sample with `image` as its clean condition, named by its path relative to `root`."""
    name = image.relative_to(root) if image.is_relative_to(root) else image
    return Sample(name.as_posix(), {CLEAN: ImageSource(image)}, label)


def find_dataset_images(directory: Path) -> list[Path]:
    """List the images under `directory`. An unsupported one raises `DataError`, so that no score silently omits it."""
    files = list(walk_files(directory))
    images = list(filter(is_image, files))
    stems = {path.stem for path in images}
    for path in files:
        if path.suffix[1:].lower() in UNSUPPORTED_SUFFIXES and path.stem not in stems:
            raise DataError(f"{path}: {path.suffix} files are not supported; convert it to PNG, or remove it")
    return images


def require_label_file(label: Path, image: Path) -> Path:
    """Return `label`, the label path of `image`. Raises `DataError` if the file does not exist."""
    if not label.is_file():
        raise DataError(f"{image} has no label: {label} is missing")
    return label


def find_held_out_split(names: Sequence[str]) -> str | None:
    """Return the first of the directory `names` that is a validation split, or else a test split.

    >>> find_held_out_split(["test", "train2017", "Val2017"])
    'Val2017'
    """
    return next((name for pattern in HELD_OUT_SPLITS for name in names if pattern.fullmatch(name)), None)


def describe_orphans(labels: Sequence[Path]) -> str:
    """Return a note on `labels`, the label files that match no image, or "" if there are none."""
    if not labels:
        return ""
    return f"label files that match no image were not scored ({len(labels)}), such as {labels[0]}"


def join_notes(*notes: str) -> str:
    """Join the `notes` that are not empty."""
    return "; ".join(filter(None, notes))


def find_generic_pairs(root: Path, suffixes: Iterable[str]) -> tuple[str, dict[Path, Path]]:
    """Return the layout name, and the file in `labels/` for each file in `images/`, excluding the training split."""
    images, labels = root / "images", root / "labels"
    names = sorted(path.name for path in images.glob("*/"))
    split = find_held_out_split(names)
    if split is None or not any(map(TRAINING_SPLIT.fullmatch, names)):
        return "images and labels", match_stems(find_dataset_images(images), images, labels, suffixes)
    return f"images/{split} and labels/{split}", match_stems(
        find_dataset_images(images / split), images, labels, suffixes
    )


def find_listed_images(directory: Path, list_paths: Iterable[Path]) -> list[Path]:
    """Return the images in `directory` whose stems the first existing file of `list_paths` lists, or else all."""
    images = find_dataset_images(directory)
    list_path = next(filter(Path.is_file, list_paths), None)
    if list_path is None:
        return images
    stems = set(read_lines(list_path))
    if missing := stems - {path.stem for path in images}:
        raise DataError(f"{list_path} lists '{min(missing)}', which is not in {directory}")
    return [path for path in images if path.stem in stems]


def match_stems(images: Iterable[Path], root: Path, directory: Path, suffixes: Iterable[str]) -> dict[Path, Path]:
    """Map each of `images` under `root` to the file under `directory` with the same relative path, suffix aside."""
    paths_by_stem: dict[Path, Path] = {}
    for path in (path for path in walk_files(directory) if path.suffix.lower() in suffixes):
        if (duplicate := paths_by_stem.setdefault(path.relative_to(directory).with_suffix(""), path)) != path:
            raise DataError(f"{duplicate} and {path} have the same stem; remove one")
    matches = {}
    for image in images:
        if (stem := image.relative_to(root).with_suffix("")) not in paths_by_stem:
            raise DataError(
                f"{image} has no match in {directory}: expected {stem} with one of {', '.join(sorted(suffixes))}"
            )
        matches[image] = paths_by_stem[stem]
    return matches


def validate_class_count(source: str | Path, count: int, classes: Classes) -> None:
    """Raise `DataError` if `source` has another class `count` than the model, whose score would be meaningless."""
    if classes.count is not None and classes.count != count:
        raise DataError(
            f"{source} has {count} classes, and the model predicts {classes.count}; use a model trained on them"
        )
