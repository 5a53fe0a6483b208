"""The YOLO layout: a `data.yaml`, and for each image a text file of boxes normalized to the upright image."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from fdd.errors import DataError, import_optional
from fdd.evaluation.data.samples import (
    VALIDATION_NAMES,
    Classes,
    Dataset,
    Label,
    find_dataset_images,
    join_notes,
    make_clean_sample,
    validate_class_count,
)
from fdd.evaluation.data.text import ClassNames, parse_number, parse_portable_path, read_lines, read_text
from fdd.evaluation.data.yolo_labels import match_labels
from fdd.evaluation.tasks.detection import COUNTED
from fdd.task_models.boxes import Boxes

YAML_SUFFIXES = (".yaml", ".yml")
COORDINATE_TOLERANCE = 0.01  # the fraction by which a converted box may exceed its image


def read_yolo_dataset(path: Path, classes: Classes | None) -> Dataset:
    """Return the `val` split of the data.yaml at `path`, with labels unless the model's `classes` is None."""
    config = _read_config(path)
    images = _find_validation_images(path, config)
    if classes is None:
        return Dataset("YOLO, without its labels", [make_clean_sample(path.parent, image) for image in images])
    names = _parse_class_names(path, config)
    note = ""
    if not classes.names:
        validate_class_count(path, max(names) + 1, classes)
        note = "the model has no class names, so it was assumed to have the dataset's classes, in the same order"
    get_index = partial(_get_model_index, path, names, ClassNames(classes.names) if classes.names else None)
    read = partial(_read_boxes, get_index=get_index, has_keypoints="kpt_shape" in config)
    labels, orphan_note = match_labels(images)
    samples = [
        make_clean_sample(path.parent, image, Label(file, partial(read, file))) for image, file in labels.items()
    ]
    return Dataset("YOLO", samples, note=join_notes(note, orphan_note), class_names={} if classes.names else names)


def _read_config(path: Path) -> dict[str, Any]:
    yaml = import_optional("yaml", "evaluate")
    try:
        # This loader builds only strings, lists and mappings, so a class called "no" or "007" keeps its name.
        config = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict) or not (key := next(filter(config.get, VALIDATION_NAMES), None)):
        raise DataError(f"{path} has no 'val' entry, which locates the images to score")
    return config | {"val": config[key]}


def _parse_class_names(path: Path, config: Mapping[str, Any]) -> dict[int, str]:
    names = config.get("names")
    count = str(config.get("nc", ""))
    if not names and count.isdecimal():
        names = list(map(str, range(int(count))))
    entries = {str(index): name for index, name in enumerate(names)} if isinstance(names, list) else names
    if not isinstance(entries, dict) or not entries or not all(map(str.isdecimal, entries)):
        raise DataError(f"{path} needs 'names': a list of the classes, or a mapping from their indices")
    if count and count != str(len(entries)):
        raise DataError(f"{path} has 'nc: {count}', and {len(entries)} names")
    return {int(index): str(name) for index, name in entries.items()}


def _find_validation_images(path: Path, config: Mapping[str, Any]) -> list[Path]:
    declared_root = parse_portable_path(str(config.get("path", "")))
    images = []
    for entry in config["val"] if isinstance(config["val"], list) else [config["val"]]:
        root, location = _resolve_entry(path, declared_root, parse_portable_path(str(entry)))
        if location.is_dir():
            images += find_dataset_images(location)
        else:
            images += [_resolve_listed_image(line, location, root) for line in read_lines(location)]
    return list(dict.fromkeys(images))


def _resolve_entry(path: Path, declared_root: Path, entry: Path) -> tuple[Path, Path]:
    """Return the root and the location of a `val` entry of the file at `path`, unless it has none or several."""
    # Roboflow writes "../valid/images" for a directory that is beside the file.
    forms = [entry, Path(entry.as_posix().removeprefix("../"))]
    roots = [path.parent / declared_root]
    if declared_root.is_absolute() or not any((roots[0] / form).exists() for form in forms):
        # `path` is often relative to the working directory, or left over from before the dataset was copied.
        roots += [declared_root, path.parent] if declared_root.parts else []
    candidates: dict[Path, tuple[Path, Path]] = {}
    for root, form in product(roots, forms):
        if (location := root / form).exists():
            candidates.setdefault(location.resolve(), (root, location))
    if not candidates:
        raise DataError(f"{path} has its images at {roots[0] / entry}, which does not exist; fdd downloads nothing")
    if len(candidates) > 1:
        locations = " or ".join(map(str, candidates))
        raise DataError(f"'val: {entry}' in {path} could mean {locations}; write the absolute path of the one to score")
    return next(iter(candidates.values()))


def _resolve_listed_image(line: str, list_path: Path, root: Path) -> Path:
    for directory in (list_path.parent, root, Path()):
        if (image := directory / parse_portable_path(line)).is_file():
            return image
    raise DataError(f"{list_path} lists {line}, which does not exist")


def _get_model_index(path: Path, names: Mapping[int, str], model_names: ClassNames | None, class_id: float) -> int:
    if class_id not in names:
        raise ValueError(f"the class {class_id:g} is not among the {len(names)} names in {path}")
    return int(class_id) if model_names is None else model_names.get_index(names[int(class_id)], path)


def _read_boxes(path: Path, size: tuple[int, int], get_index: Callable[[float], int], has_keypoints: bool) -> Boxes:
    boxes = []
    lines = read_text(path).splitlines() if path.exists() else []
    for line_number, line in enumerate(lines, 1):
        try:
            if values := [parse_number(field, "each field") for field in line.split()]:
                coordinates = values[1:5] if has_keypoints else values[1:]
                boxes.append((*_parse_corners(coordinates), get_index(values[0])))
        except ValueError as error:
            raise DataError(f"{path}, line {line_number}: {error}") from error
    table = np.array(list(dict.fromkeys(boxes)), np.float64).reshape(-1, 5)
    return Boxes(table[:, :4], table[:, 4].astype(int), np.full(len(table), COUNTED))


def _parse_corners(values: list[float]) -> tuple[float, float, float, float]:
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"it has {len(values) + 1} fields; a line is 'class cx cy w h', or a class and a polygon")
    if min(values) < -COORDINATE_TOLERANCE or max(values) > 1 + COORDINATE_TOLERANCE:
        raise ValueError("its coordinates must be fractions of the image, from 0 to 1")
    if len(values) > 4:
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
