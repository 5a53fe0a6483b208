"""Validation of every image header and label before scoring starts, so that a long run does not fail late."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fdd.errors import DataError
from fdd.evaluation.corruptions import MIN_IMAGE_SIZE
from fdd.evaluation.data.samples import Dataset, Label, Sample
from fdd.evaluation.tasks.detection import COUNTED
from fdd.evaluation.tasks.segmentation import IGNORED
from fdd.media.orientation import IDENTITY_ORIENTATION, Header
from fdd.task_models.boxes import Boxes

ORIENTATIONS = ("upright", "stored")


def validate_dataset(dataset: Dataset, root: Path, will_corrupt: bool, orientation: str | None) -> Dataset:
    """Return `dataset` with each sample's size, orientations and label digest filled in. Raises `DataError`."""
    samples = []
    has_other_labels = False
    labeled_classes: set[int] = set()
    for sample in dataset.samples:
        sample, label = _validate_sample(sample, will_corrupt, orientation)
        samples.append(sample)
        has_other_labels = has_other_labels or not isinstance(label, Boxes | np.ndarray)
        labeled_classes.update(_list_classes(label))
    if not has_other_labels and not labeled_classes:
        raise DataError(
            f"the labels of the {len(samples)} images selected from {root} contain no object or pixel to score"
        )
    return replace(dataset, samples=samples, labeled_classes=frozenset(labeled_classes) or None)


def _validate_sample(sample: Sample, will_corrupt: bool, orientation: str | None) -> tuple[Sample, Any]:
    """Return the completed sample and its label. `orientation` is the value of `--orientation`."""
    sources = list(sample.images.values())
    headers = [source.read_header() for source in sources]
    if orientation is None and _is_label_in_stored_orientation(sample.label, headers[0], sources[0].path):
        orientation = "stored"
    if orientation == "stored":
        headers = [Header(header.size) for header in headers]
    height, width = size = headers[0].display_size
    for source, header in zip(sources, headers, strict=True):
        if header.display_size != size:
            raise DataError(f"{source.path} and {sources[0].path} differ in size")
    if will_corrupt and min(size) < MIN_IMAGE_SIZE:
        raise DataError(
            f"{sources[0].path} is {width}x{height}, and corruptions require at least {MIN_IMAGE_SIZE}x{MIN_IMAGE_SIZE}"
        )
    label = sample.label and sample.label.read(size)
    orientations = tuple(header.orientation for header in headers)
    return replace(sample, size=size, orientations=orientations, label_digest=_compute_label_digest(label)), label


def _is_label_in_stored_orientation(label: Label | None, header: Header, image: Path) -> bool:
    """Infer from the label's shape or EXIF tag whether its annotation tool ignored the image's orientation."""
    if header.orientation == IDENTITY_ORIENTATION or label is None or label.read_canvas is None:
        return False
    canvas = label.read_canvas()
    if canvas.orientation == header.orientation:
        return False
    height, width = canvas.display_size
    stored_height, stored_width = header.size
    if header.size != header.display_size and height and width and height != width:
        return (height > width) == (stored_height > stored_width)
    raise DataError(
        f"{image} has EXIF orientation {header.orientation}, and {label.path} does not indicate if it applies; "
        "pass --orientation upright if the labels match the images as displayed, or else --orientation stored"
    )


def _compute_label_digest(label: Any) -> str:
    """Hash the decoded label, so that the digest also changes with the class names and the options."""
    digest = hashlib.sha256()
    if label is not None:
        for array in label if isinstance(label, tuple) else (label,):
            digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()


def _list_classes(label: Any) -> list[int]:
    """Return the classes that are scored in boxes or in a label map."""
    if isinstance(label, Boxes):
        return label.classes[label.scores == COUNTED].tolist()
    return np.flatnonzero(np.bincount(label[label != IGNORED])).tolist() if isinstance(label, np.ndarray) else []
