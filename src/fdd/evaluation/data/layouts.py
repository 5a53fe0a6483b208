"""Detection of a dataset's layout from its directory tree."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fdd.errors import DataError, SettingError
from fdd.evaluation.corruptions import CLEAN, REAL, Condition
from fdd.evaluation.data.classification import read_classification_dataset
from fdd.evaluation.data.depth import read_depth_dataset
from fdd.evaluation.data.detection import read_detection_dataset
from fdd.evaluation.data.samples import (
    Classes,
    Dataset,
    ImageSource,
    Sample,
    describe_orphans,
    find_dataset_images,
    find_held_out_split,
    join_notes,
    make_clean_sample,
    match_stems,
)
from fdd.evaluation.data.segmentation import read_segmentation_dataset
from fdd.evaluation.data.text import read_text
from fdd.evaluation.data.yolo import YAML_SUFFIXES, read_yolo_dataset
from fdd.media.directories import IMAGE_SUFFIXES, is_image, walk_files
from fdd.media.map_names import has_map_name
from fdd.media.maps import is_map
from fdd.media.reading import read_image
from fdd.training.dataset import LabelReader

ANNOTATION_SUFFIXES = (".xml", ".txt", ".json")
# A file with the labels of many images, by its name or by the keys of COCO's JSON.
ANNOTATION_FILE_NAME = re.compile(r".*annotation.*\.(jsonl?|csv|xml)|(.*labels.*|_classes)\.csv", re.IGNORECASE)
COCO_KEYS = ('"annotations"', '"categories"')


def open_dataset(
    root: Path,
    task: str | None,
    classes: Classes,
    conditions: Sequence[Condition] = (),
    *,
    ignore_label: int | None = None,
    split: Path | None = None,
) -> Dataset:
    """Return the dataset at `root`, with any labels that it has for `task`. Raises `DataError` if it has no images."""
    dataset = None
    if task == "detection" and (root / "data.yaml").is_file() and not any(root.glob("labels/**/*.xml")):
        root = root / "data.yaml"
    if root.suffix.lower() in YAML_SUFFIXES and root.is_file():
        if task not in ("detection", None):
            raise DataError(f"{root} is a YOLO dataset, which requires --task detection; pass a directory")
        dataset = read_yolo_dataset(root, classes if task else None)
    elif not root.is_dir():
        raise DataError(f"{root} is neither a directory nor a YOLO data.yaml, nor a video for `fdd evaluate`")
    elif (pairs := find_paired_paths(root)) is not None:
        dataset = _make_paired_dataset(root, pairs)
    elif task == "segmentation":
        dataset = read_segmentation_dataset(root, classes, ignore_label)
    elif task == "depth":
        dataset = read_depth_dataset(root, split)
    elif task == "classification":
        dataset = read_classification_dataset(root, classes, conditions)
    elif task == "detection":
        dataset = read_detection_dataset(root, classes)
    dataset = dataset or _read_unlabeled_dataset(root, task)
    if not dataset.samples:
        raise DataError(f"{root} looks like {dataset.layout}, but has none of the requested images")
    if dataset.layout == "YOLO":  # its reader matches names less strictly, and reports unmatched labels itself
        return dataset
    return replace(dataset, note=join_notes(dataset.note, describe_orphans(_find_orphans(root, dataset))))


def find_training_labels(
    root: Path, task: str | None, classes: int, ignore_label: int | None = None
) -> dict[Path, LabelReader]:
    """Return the label reader of each image at `root`, for training a label-conditioned prior."""
    if task not in ("segmentation", "classification") or not classes:
        raise SettingError("a label-conditioned prior needs --task segmentation or classification, and --classes")
    samples = open_dataset(root, task, Classes(classes, is_confirmed=True), ignore_label=ignore_label).samples
    labels = {
        sample.images[CLEAN].path: sample.label.read for sample in samples if sample.label and CLEAN in sample.images
    }
    if len(labels) < len(samples):
        raise DataError(f"{root} does not contain clean image files with {task} labels")
    return labels


def find_paired_paths(root: Path) -> dict[Path, Path] | None:
    """Map each image in `degraded/` to its target in `clean/`. Return None unless `root` has both directories."""
    degraded, clean = root / "degraded", root / "clean"
    if not (degraded.is_dir() and clean.is_dir()):
        return None
    return match_stems(find_dataset_images(degraded), degraded, clean, IMAGE_SUFFIXES)


def _find_orphans(root: Path, dataset: Dataset) -> list[Path]:
    """Return the unused files in `labels/` that have the directory and the suffix of a label that is used."""
    paths = {sample.label.path for sample in dataset.samples if sample.label}
    patterns = {(path.parent, path.suffix) for path in paths if path.is_relative_to(root / "labels")}
    if not patterns:
        return []
    return [
        path for path in walk_files(root / "labels") if (path.parent, path.suffix) in patterns and path not in paths
    ]


def _make_paired_dataset(root: Path, pairs: dict[Path, Path]) -> Dataset:
    samples = [
        Sample(image.relative_to(root).as_posix(), {CLEAN: ImageSource(clean), REAL: ImageSource(image)})
        for image, clean in pairs.items()
    ]
    return Dataset("degraded and clean pairs", samples, stored_conditions=[REAL])


def _read_unlabeled_dataset(root: Path, task: str | None) -> Dataset:
    """Return the images at `root`. Labels in an unknown layout raise, so that they are neither scored nor ignored."""
    directory = root / "images" if (root / "images").is_dir() else root
    images = find_dataset_images(directory)
    files = list(walk_files(root if task else directory))
    if task not in (None, "depth"):
        _validate_no_annotation_files(root, task, files)
    stem_counts = Counter(path.stem for path in files if is_image(path))
    # Files outside `images/` are never scored, so a map there matters only to a task whose labels are maps.
    map_candidates = filter(is_image, files) if task in ("segmentation", "depth") else images
    for path in map_candidates:
        name = path.relative_to(root)
        if (has_map_name(name) or stem_counts[path.stem] > 1) and is_map(read_image(path), name):
            raise _make_unknown_layout_error(path, "a label map", root)
    if task in ("detection", "classification"):
        for path in files:
            if path.suffix.lower() in ANNOTATION_SUFFIXES and path.stem in stem_counts:
                raise _make_unknown_layout_error(path, "an annotation", root)
    return Dataset("images without labels", [make_clean_sample(root, image) for image in images])


def _validate_no_annotation_files(root: Path, task: str | None, files: Sequence[Path]) -> None:
    annotation_files = list(filter(_is_annotation_file, files))
    if not annotation_files:
        return
    by_directory = {path.relative_to(root).parts[0]: path for path in annotation_files}
    split = find_held_out_split(list(by_directory))
    path = by_directory[split] if split else annotation_files[0]
    if task == "detection" and path.suffix == ".json" and path.parent != root:
        directory = path.parent.parent if path.parent.name in ("annotations", "labels") else path.parent
        raise DataError(f"{root} has annotations in subdirectories, such as {path}; pass one split, as in {directory}")
    raise _make_unknown_layout_error(path, "an annotation file", root)


def _is_annotation_file(path: Path) -> bool:
    if ANNOTATION_FILE_NAME.fullmatch(path.name):
        return True
    if path.suffix.lower() != ".json":
        return False
    text = read_text(path)
    return all(key in text for key in COCO_KEYS)


def _make_unknown_layout_error(label: Path, description: str, root: Path) -> DataError:
    return DataError(
        f"{label} looks like {description}, but {root} has no supported layout for this task; pass a directory with "
        "images/ beside labels/, or one that contains only input images"
    )
