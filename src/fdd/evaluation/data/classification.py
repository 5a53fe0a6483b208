"""Class labels: one directory per class, ImageNet-C, CIFAR-10-C and CIFAR-100-C, and `images/` beside `labels/`."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fdd.errors import DataError, import_optional
from fdd.evaluation.corruptions import CLEAN, SETS, Condition, parse_conditions
from fdd.evaluation.data.samples import (
    VALIDATION_NAMES,
    Classes,
    Dataset,
    ImageSource,
    Label,
    Sample,
    find_dataset_images,
    find_generic_pairs,
    make_clean_sample,
    validate_class_count,
)
from fdd.evaluation.data.text import ClassNames, read_text

ALL_CONDITIONS = parse_conditions(["all"], range(1, 6))
CLASS_ORDERS = ("numeric", "text")
SPLIT_NAME = re.compile(
    r"(.*[\W_])?(train(ing|val)?|val(id(ation)?)?|test(ing)?|eval|dev)([\W_]?set|[\W_]?\d+|[\W_].*)?"
)


def read_classification_dataset(root: Path, classes: Classes, conditions: Sequence[Condition]) -> Dataset | None:
    """Return the dataset at `root`, or None if it has no labels. Stored corruptions are limited to `conditions`."""
    if (root / "labels.npy").is_file():
        return _read_cifar_c(root, classes, conditions)
    if any((root / name / str(severity)).is_dir() for name, severity in (*ALL_CONDITIONS, *conditions)):
        return _read_imagenet_c(root, classes, conditions)
    if (root / "labels").is_dir():
        return _read_label_files(root, classes)
    return _read_class_directories(root, classes)


def _read_label_files(root: Path, classes: Classes) -> Dataset:
    layout, files = find_generic_pairs(root, (".txt",))
    names = {image: read_text(path).strip() for image, path in files.items()}
    indices, note = _map_class_names({name: files[image] for image, name in names.items()}, classes, root / "labels")
    labels = {image: _make_label(files[image], indices[name]) for image, name in names.items()}
    return Dataset(layout, [make_clean_sample(root, image, label) for image, label in labels.items()], note=note)


def _read_class_directories(root: Path, classes: Classes) -> Dataset | None:
    parents = {image: image.parts[len(root.parts) : -1] for image in find_dataset_images(root)}
    if all(parts[:1] in ((), ("images",)) for parts in parents.values()):
        return None
    if top_level_images := [image for image, parts in parents.items() if not parts]:
        raise DataError(f"{top_level_images[0]} is not in a class directory")
    _validate_not_splits(root, set(parents.values()), ClassNames(classes.names))
    directories = {parts[0]: root / parts[0] for parts in dict.fromkeys(parents.values())}
    indices, note = _map_class_directories(directories, classes, root)
    samples = [
        make_clean_sample(root, image, _make_label(image, indices[parts[0]])) for image, parts in parents.items()
    ]
    return Dataset("class directories", samples, note=note)


def _validate_not_splits(root: Path, directories: set[tuple[str, ...]], model_names: ClassNames) -> None:
    """Raise `DataError` if the top-level `directories` look like splits, which would otherwise be read as classes."""
    names = sorted({parts[0] for parts in directories})
    if all(name in model_names for name in names):
        return
    splits = [name for name in names if SPLIT_NAME.fullmatch(name.lower())]
    subdirectory_counts = Counter(name for _, name in {parts[:2] for parts in directories if parts[1:]})
    # "train" is also a class name, so one such name among others is not sufficient.
    are_splits = 2 * len(splits) > len(names) or any(parts[0] in splits and parts[1:] for parts in directories)
    if are_splits or sum(count > 1 for count in subdirectory_counts.values()) > 1:
        held_out = (name for keyword in (*VALIDATION_NAMES, "test") for name in names if keyword in name.lower())
        raise DataError(
            f"{root} contains {', '.join(names[:5])}, which look like dataset splits and not classes; pass one, such "
            f"as {root / next(held_out, names[-1])}, or if they are classes, list them in a file for --classes"
        )


def _read_imagenet_c(root: Path, classes: Classes, conditions: Sequence[Condition]) -> Dataset:
    candidates = {CLEAN: root / "clean"}
    candidates |= {condition: root / condition.corruption / str(condition.severity) for condition in conditions}
    directories = {condition: directory for condition, directory in candidates.items() if directory.is_dir()}
    images_by_stem: dict[Path, dict[Condition, ImageSource]] = defaultdict(dict)
    for condition, directory in directories.items():
        for image in find_dataset_images(directory):
            images_by_stem[image.relative_to(directory).with_suffix("")][condition] = ImageSource(image)
    parents = {stem: next(iter(images.values())).path.parent for stem, images in images_by_stem.items()}
    indices, note = _map_class_directories({stem.parts[0]: parent for stem, parent in parents.items()}, classes, root)
    samples = []
    for stem, images in images_by_stem.items():
        if missing := [directory for condition, directory in directories.items() if condition not in images]:
            raise DataError(f"{missing[0] / stem} is missing, and the other corruptions have it")
        samples.append(Sample(stem.as_posix(), images, _make_label(parents[stem], indices[stem.parts[0]])))
    stored_conditions = [condition for condition in directories if condition != CLEAN]
    return Dataset("ImageNet-C", samples, stored_conditions=stored_conditions, note=note)


def _read_cifar_c(root: Path, classes: Classes, conditions: Sequence[Condition]) -> Dataset:
    label_path = root / "labels.npy"
    labels = read_array(label_path)
    sample_count = len(labels) // 5 if labels.ndim == 1 and labels.dtype.kind in "iu" else 0
    if not sample_count or not np.array_equal(labels, np.tile(labels[:sample_count], 5)):
        raise DataError(f"{label_path} must contain the same integers for each of five severities")
    if labels.min() < 0 or (classes.count is not None and labels.max() >= classes.count):
        raise DataError(f"{label_path} has labels from {labels.min()} to {labels.max()}, for {classes.count} classes")
    if not classes.is_confirmed:
        validate_class_count(label_path, 10 if labels.max() < 10 else 100, classes)
    files = {name: root / f"{name}.npy" for name in ("clean", *SETS["all"]) if (root / f"{name}.npy").is_file()}
    sizes = {}
    for name, path in files.items():
        images = read_array(path)
        row_count = sample_count if name == "clean" else len(labels)
        if images.dtype != np.uint8 or images.ndim != 4 or (len(images), images.shape[3]) != (row_count, 3):
            raise DataError(
                f"{path} is {images.dtype} {images.shape}; expected uint8 ({row_count}, H, W, 3), with "
                f"{sample_count} rows per severity"
            )
        sizes[name] = images.shape[1:3]

    def make_source(condition: Condition, index: int) -> ImageSource:
        row = max(condition.severity - 1, 0) * sample_count + index
        return ImageSource(files[condition.corruption], row, sizes[condition.corruption])

    available = [condition for condition in (CLEAN, *conditions) if condition.corruption in files]
    samples = [
        Sample(
            name=str(index),
            images={condition: make_source(condition, index) for condition in available},
            label=_make_label(label_path, int(labels[index])),
        )
        for index in range(sample_count)
    ]
    return Dataset("CIFAR-C", samples, stored_conditions=[condition for condition in available if condition != CLEAN])


def read_array(path: Path) -> np.ndarray:
    """Memory-map a `.npy` file."""
    try:
        return np.load(path, "r")
    except (ValueError, EOFError) as error:
        raise DataError(f"{path} is not a NumPy array: {error}") from error


def _map_class_names(sources: Mapping[str, Path], classes: Classes, root: Path) -> tuple[dict[str, int], str]:
    """Return the model's index of each class name in `sources`, whose values are the paths for errors, and a note.

    A class is matched by name, ImageNet synset or index. Otherwise the classes are sorted, which the note reports.
    """
    model_names = ClassNames(classes.names)
    if not all(name in model_names for name in sources):
        if all(re.fullmatch(r"n\d{8}", name) for name in sources) and classes.count == 1000:
            model_names = ClassNames(import_optional("timm.data", "models").ImageNetInfo().label_names())
        elif all(name.isdecimal() for name in sources):
            if invalid := [name for name in sources if classes.count is not None and int(name) >= classes.count]:
                raise DataError(
                    f"{sources[invalid[0]]}: '{invalid[0]}' is not a 0-based index of the model's {classes.count} "
                    "classes; pass --classes a file with the dataset's classes, in the model's order"
                )
            return {name: int(name) for name in sources}, ""
        elif not classes.names:
            validate_class_count(root, len(sources), classes)
            note = "the model has no class names, so the classes were indexed in sorted order, as ImageFolder does"
            return {name: index for index, name in enumerate(sorted(sources))}, note
    return {name: model_names.get_index(name, source) for name, source in sources.items()}, ""


def _map_class_directories(directories: Mapping[str, Path], classes: Classes, root: Path) -> tuple[dict[str, int], str]:
    """Extend `_map_class_names` to class directories: those named 0 to 10 sort differently as numbers and as text."""
    indices, note = _map_class_names(directories, classes, root)
    model_names = ClassNames(classes.names)
    if not classes.count or any(name != str(index) or name in model_names for name, index in indices.items()):
        return indices, note
    text_order = {name: index for index, name in enumerate(sorted(map(str, range(classes.count))))}
    text_indices = {name: text_order[name] for name in indices}
    if classes.order == "text":
        return text_indices, note
    if classes.order is not None or text_indices == indices:
        return indices, note
    advice = "pass --class-order text if the model was trained with ImageFolder (0, 1, 10, 2, ...)"
    if classes.names:
        # A model that was trained on these directories would have their numbers as class names.
        return indices, f"the directories were read as numbers of the model's named classes; {advice}"
    raise DataError(
        f"the class directories in {root} sort differently as numbers and as text, and the model has no class names; "
        f"{advice}, or --class-order numeric if directory N is its output N"
    )


def _make_label(path: Path, class_index: int) -> Label:
    return Label(path, partial(_get_class_index, class_index))


def _get_class_index(class_index: int, size: tuple[int, int]) -> int:
    """Serve as `Label.read`. Unlike a lambda, it can be pickled."""
    return class_index
