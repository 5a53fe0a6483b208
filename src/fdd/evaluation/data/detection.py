"""Boxes: Pascal VOC's XML, in its own tree or in `labels/`, and COCO's JSON."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from fdd.errors import DataError
from fdd.evaluation.data.samples import (
    Classes,
    Dataset,
    Label,
    find_generic_pairs,
    find_listed_images,
    make_clean_sample,
    match_stems,
)
from fdd.evaluation.data.text import ClassNames, parse_flag, parse_number, parse_portable_path, read_text
from fdd.evaluation.tasks.detection import COUNTED, CROWD, DIFFICULT
from fdd.media.orientation import Header
from fdd.task_models.boxes import Boxes


class Annotation(NamedTuple):
    """One image's boxes in pixels, on a canvas whose `size` is (height, width), or (0, 0) if the file omits it."""

    path: Path
    size: tuple[int, int]
    boxes: list[tuple[float, float, float, float, int, int]]  # left, top, right, bottom, class index, status

    def get_canvas(self) -> Header:
        """Return the header of the image that was annotated."""
        return Header(self.size)

    def read(self, size: tuple[int, int]) -> Boxes:
        """Return the normalized boxes. The image's `size` may differ from the canvas's, but not its aspect ratio."""
        height, width = self.size if all(self.size) else size
        if abs(width * size[0] / height - size[1]) > 2:
            raise DataError(f"{self.path} is for a {width}x{height} image, and the image is {size[1]}x{size[0]}")
        table = np.array(self.boxes, np.float64).reshape(-1, 6)
        corners = table[:, :4] / (width, height, width, height)
        if (is_invalid := (corners[:, 2:] < corners[:, :2]) | (corners[:, :2] > 1) | (corners[:, 2:] < 0)).any():
            box = table[is_invalid.any(1).argmax(), :4].tolist()
            raise DataError(
                f"{self.path} has a box, with corners {box}, that has a negative size or is outside its image"
            )
        if len(table) and 0 < table[:, :4].max() <= 2 and (table[:, :4] % 1).any():
            raise DataError(f"{self.path} has boxes in fractions of the image, and this format's are in pixels")
        return Boxes(corners, table[:, 4].astype(int), table[:, 5])


def read_detection_dataset(root: Path, classes: Classes) -> Dataset | None:
    """Return the dataset at `root`, or None if it has no labels."""
    if (root / "JPEGImages").is_dir() and (root / "Annotations").is_dir():
        images = find_listed_images(
            root / "JPEGImages", [root / f"ImageSets/Main/{name}.txt" for name in ("test", "val")]
        )
        pairs = match_stems(images, root / "JPEGImages", root / "Annotations", (".xml",))
    elif files := _find_coco_files(root):
        return _read_coco(root, files, classes)
    elif any(root.glob("labels/**/*.txt")) and not any(root.glob("labels/**/*.xml")):
        raise DataError(f"{root / 'labels'} looks like YOLO labels; pass the data.yaml that names its classes")
    elif (root / "labels").is_dir():
        pairs = find_generic_pairs(root, (".xml",))[1]
    else:
        return None
    names = ClassNames(classes.names)
    samples = [make_clean_sample(root, image, _make_label(_read_voc(path, names))) for image, path in pairs.items()]
    return Dataset("Pascal VOC", samples)


def _make_label(annotation: Annotation) -> Label:
    return Label(annotation.path, annotation.read, annotation.get_canvas)


def _read_voc(path: Path, names: ClassNames) -> Annotation:
    try:
        tree = ElementTree.fromstring(read_text(path).strip())
        if tree.tag.rpartition("}")[2] != "annotation":
            raise ValueError(f"its root is <{tree.tag}>, not <annotation>")
        height, width = (
            _parse_dimension(tree.findtext(f"{{*}}size/{{*}}{dimension}"), dimension)
            for dimension in ("height", "width")
        )
        boxes = []
        for item in tree.findall("{*}object"):
            left, top, right, bottom = (
                parse_number(item.findtext(f"{{*}}bndbox/{{*}}{edge}"), edge)
                for edge in ("xmin", "ymin", "xmax", "ymax")
            )
            status = DIFFICULT if parse_flag(item.findtext("{*}difficult"), "difficult") else COUNTED
            class_index = names.get_index(item.findtext("{*}name", ""), path)
            # VOC coordinates are 1-based and inclusive.
            boxes.append((left - 1, top - 1, right, bottom, class_index, status))
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f"{path} is not a Pascal VOC annotation: {error}") from error
    return Annotation(path, (height, width), boxes)


def _find_coco_files(root: Path) -> list[Path]:
    patterns = ("annotations/instances_val*.json", "annotations/*.json", "labels/*.json", "*.json")
    matches = ([path for path in sorted(root.glob(pattern)) if not path.name.startswith(".")] for pattern in patterns)
    return next(filter(None, matches), [])


def _read_coco(root: Path, files: Sequence[Path], classes: Classes) -> Dataset:
    if len(files) > 1:
        raise DataError(f"{files[0]} and {files[1]} could both be the COCO annotations; keep one")
    path = files[0]
    names = ClassNames(classes.names)
    find_image = partial(_find_image, path, [root / path.stem.removeprefix("instances_"), root / "images", root])
    try:
        content = json.loads(read_text(path))
        images, categories = _index_by_id(content, "images"), _index_by_id(content, "categories")
        unmatched_categories = {} if classes.names else categories
        class_names = {
            int(parse_number(key, "a category's id")): str(category.get("name", key))
            for key, category in unmatched_categories.items()
        }
        annotations = {
            key: Annotation(
                path,
                (_parse_dimension(image.get("height"), "height"), _parse_dimension(image.get("width"), "width")),
                [],
            )
            for key, image in images.items()
        }
        for item in _get_entries(content, "annotations"):
            image = _resolve_reference(item, "image_id", images)
            category = _resolve_reference(item, "category_id", categories)
            if not isinstance(item["bbox"], list) or len(item["bbox"]) != 4:
                raise ValueError(f"bbox must be [left, top, width, height], not {item['bbox']!r}")
            left, top, width, height = (parse_number(value, "bbox") for value in item["bbox"])
            index = names.get_index(str(categories[category]["name"]), path) if classes.names else int(category)
            status = CROWD if parse_flag(item.get("iscrowd"), "iscrowd") else COUNTED
            annotations[image].boxes.append((left, top, left + width, top + height, index, status))
        samples = [
            make_clean_sample(root, find_image(images[key]["file_name"]), _make_label(annotation))
            for key, annotation in annotations.items()
        ]
    except KeyError as error:
        raise DataError(f"{path} is not a COCO annotation file: an entry has no {error}") from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not a COCO annotation file: {error}") from error
    if not class_names:
        return Dataset("COCO", samples)
    note = "the model has no class names, so its labels were interpreted as category ids"
    # Roboflow's category 0 is a supercategory without annotations.
    uses_zero = any(box[4] == 0 for annotation in annotations.values() for box in annotation.boxes)
    is_zero_based = uses_zero and sorted(class_names) == list(range(len(class_names)))
    return Dataset("COCO", samples, note=note, class_names=class_names, has_ambiguous_ids=not is_zero_based)


def _get_entries(content: Any, section: str) -> list[dict[str, Any]]:
    entries = content.get(section) if isinstance(content, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(f"it has no list of '{section}'")
    return entries


def _index_by_id(content: Any, section: str) -> dict[str, dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = {}
    for entry in _get_entries(content, section):
        if entries.setdefault(_normalize_id(entry["id"]), entry) != entry:
            raise ValueError(f"two of its {section} have the id {entry['id']!r}")
    return entries


def _resolve_reference(item: Mapping[str, Any], field: str, table: Mapping[str, Any]) -> str:
    if (key := _normalize_id(item[field])) not in table:
        raise ValueError(f"an annotation has the {field} {item[field]!r}, which is not listed")
    return key


def _normalize_id(value: object) -> str:
    """Return the same key for 7, 7.0 and "007". Non-numeric ids, which some datasets use, are kept."""
    text = str(value).strip().removesuffix(".0")
    return str(int(text)) if text.isdecimal() else text


def _parse_dimension(value: object, field: str) -> int:
    return max(0, round(parse_number(str(value or "").strip() or 0, field)))


def _find_image(path: Path, directories: Sequence[Path], name: object) -> Path:
    for directory in directories:
        if (image := directory / parse_portable_path(str(name))).is_file():
            return image
    raise DataError(f"{path} lists {name}, which is in none of {', '.join(map(str, directories))}")
