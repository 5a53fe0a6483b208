"""Label maps: Cityscapes and its adverse-weather variants, ADE20K, Pascal VOC, and `images/` beside `labels/`."""

import re
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from fdd.errors import DataError
from fdd.evaluation.data.maps import MAP_SUFFIXES, make_map_label, read_map
from fdd.evaluation.data.samples import (
    Classes,
    Dataset,
    find_dataset_images,
    find_generic_pairs,
    find_listed_images,
    make_clean_sample,
    match_stems,
    require_label_file,
    validate_class_count,
)
from fdd.evaluation.tasks.segmentation import IGNORED
from fdd.media.image import Array

CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
CITYSCAPES_VARIANTS = {
    "leftImg8bit": "Cityscapes",
    "leftImg8bit_foggy": "Foggy Cityscapes",
    "leftImg8bit_foggyDBF": "Foggy Cityscapes-DBF",
    "leftImg8bit_rain": "Rain Cityscapes",
}
VOID = 255
WHITE_LEVELS = (255, 65535)


def read_segmentation_dataset(root: Path, classes: Classes, ignore_label: int | None) -> Dataset | None:
    """Return the dataset at `root`, or None if it has no labels."""
    note = ""
    class_count = classes.count or 0
    if variants := [name for name in CITYSCAPES_VARIANTS if (root / name / "val").is_dir()]:
        layout, class_count = CITYSCAPES_VARIANTS[variants[0]], len(CITYSCAPES_IDS)
        pairs = _find_cityscapes_pairs(root, root / variants[0] / "val")
        class_mapping = dict.fromkeys((*range(34), VOID), IGNORED)
        class_mapping |= {label_id: index for index, label_id in enumerate(CITYSCAPES_IDS)}
        if len(variants) > 1:
            note = f"{variants[0]} was scored, and not {', '.join(variants[1:])}"
    elif (root / "rgb_anon").is_dir() and (root / "gt").is_dir():
        layout, class_count = "ACDC", len(CITYSCAPES_IDS)
        pairs = _find_acdc_pairs(root)
        class_mapping = _make_identity_mapping(class_count, VOID)
    elif (root / "JPEGImages").is_dir() and (root / "SegmentationClass").is_dir():
        layout = "Pascal VOC"
        images = find_listed_images(root / "JPEGImages", [root / "ImageSets/Segmentation/val.txt"])
        pairs = match_stems(images, root / "JPEGImages", root / "SegmentationClass", MAP_SUFFIXES)
        class_mapping = _make_identity_mapping(21, VOID)
        if classes.count != 21:  # custom datasets also use this layout
            class_mapping, note = _infer_class_mapping(
                root / "SegmentationClass", pairs.values(), classes, ignore_label
            )
    elif (image_root := root / "images/validation").is_dir() and (root / "annotations/validation").is_dir():
        layout, class_count = "ADE20K", 150
        pairs = match_stems(find_dataset_images(image_root), image_root, root / "annotations/validation", MAP_SUFFIXES)
        class_mapping = {value: value - 1 for value in range(151)}
    elif (root / "labels").is_dir():
        layout, pairs = find_generic_pairs(root, MAP_SUFFIXES)
        class_mapping, note = _infer_class_mapping(root / "labels", pairs.values(), classes, ignore_label)
    else:
        return None
    validate_class_count(f"{root} ({layout})", class_count, classes)
    read = partial(_read_label, class_mapping)
    samples = [make_clean_sample(root, image, make_map_label(path, read)) for image, path in pairs.items()]
    return Dataset(layout, samples, note=note)


def _find_cityscapes_pairs(root: Path, directory: Path) -> dict[Path, Path]:
    names = {
        image: re.sub("leftImg8bit.*", "gtFine_labelIds.png", image.name) for image in find_dataset_images(directory)
    }
    return {
        image: require_label_file(root / "gtFine/val" / image.parent.name / name, image)
        for image, name in names.items()
    }


def _find_acdc_pairs(root: Path) -> dict[Path, Path]:
    """Pair the images and labels of ACDC or Dark Zurich, excluding the clear-weather references in `val_ref`."""
    pairs = {}
    for image in find_dataset_images(root / "rgb_anon"):
        if "val" in (directory := image.parent.relative_to(root / "rgb_anon")).parts and "_rgb_anon" in image.name:
            name = image.stem.replace("_rgb_anon", "_gt_labelTrainIds.png")
            pairs[image] = require_label_file(root / "gt" / directory / name, image)
    return pairs


def _make_identity_mapping(class_count: int, ignore_label: int) -> dict[int, int]:
    return {value: value for value in range(class_count)} | {ignore_label: IGNORED}


def _infer_class_mapping(
    directory: Path, labels: Collection[Path], classes: Classes, ignore_label: int | None
) -> tuple[dict[int, int], str]:
    """Return the class index of each label value, and a note if the mapping is not the identity."""
    class_count = classes.count or 0
    ignored = VOID if ignore_label is None else ignore_label

    def is_covered(values: set[int]) -> bool:
        """A small dataset may lack the last few classes. One that lacks a third has a different class set."""
        return classes.is_confirmed or 3 * (max(values - set(WHITE_LEVELS), default=0) + 1) > 2 * class_count

    observed: set[int] = set()
    for path in labels:
        values = set(np.unique(_read_integer_map(path)).tolist()) - {ignore_label}
        observed |= values
        # With two classes, only a map that contains both 1 and 255 shows that 255 is not the foreground.
        is_unambiguous = class_count != 2 or ignore_label is not None or values >= {1, VOID}
        if is_unambiguous and observed - {0, *WHITE_LEVELS} and is_covered(observed):
            return _make_identity_mapping(class_count, ignored), ""
    if (white_levels := sorted(observed.intersection(WHITE_LEVELS))) and observed <= {0, *WHITE_LEVELS}:
        if class_count != 2:
            raise DataError(
                f"{directory} has 0/{white_levels[0]} masks, of 2 classes, and the model predicts {class_count}"
            )
        class_mapping = _make_identity_mapping(1, ignored) | dict.fromkeys(white_levels, 1)
        return class_mapping, f"the masks contain only 0 and {white_levels[0]}, so {white_levels[0]} is class 1"
    if ignore_label in WHITE_LEVELS and observed == {0}:
        raise DataError(
            f"{directory} has one class once {ignore_label} is ignored; for 0/255 masks, drop --ignore-label"
        )
    if class_count == 2 and observed | {0} == {0, 1, VOID}:
        raise DataError(
            f"{directory} has both 0/1 and 0/255 masks; use one encoding, or pass --ignore-label 255 if 255 marks "
            "unlabeled pixels"
        )
    if labels and not is_covered(observed):
        observed_count = max(observed - set(WHITE_LEVELS), default=0) + 1
        raise DataError(
            f"{directory} has {observed_count} classes, and the model predicts {class_count}; use a model trained on "
            f"them, or pass --classes {class_count} if the other classes do not occur in these labels"
        )
    return _make_identity_mapping(class_count, ignored), ""


def _read_integer_map(path: Path, size: tuple[int, int] | None = None) -> Array:
    values = read_map(path, size)
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise DataError(f"{path} contains non-integer values, which cannot be class indices")
    if values.min() < 0 or values.max() > 65535:
        raise DataError(f"{path} has values from {values.min()} to {values.max()}; class indices are 0 to 65535")
    return values.astype(np.uint16)


def _read_label(class_mapping: Mapping[int, int], path: Path, size: tuple[int, int]) -> Array:
    values = _read_integer_map(path, size)
    present = np.flatnonzero(np.bincount(values.ravel())).tolist()
    if unknown := [value for value in present if value not in class_mapping]:
        class_count = max(class_mapping.values()) + 1
        raise DataError(
            f"{path} contains the label {unknown[0]}, which is none of the {class_count} classes that the "
            "model predicts; if it marks unlabeled pixels, pass it as --ignore-label"
        )
    return np.array([class_mapping.get(value, IGNORED) for value in range(present[-1] + 1)])[values]
