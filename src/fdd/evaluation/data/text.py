"""Parsing of text files, and of the numbers and class names in them."""

import json
import math
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fdd.errors import DataError

VOC_TO_COCO = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


def read_text(path: Path) -> str:
    """Read a UTF-8, UTF-16 or UTF-32 text file."""
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise DataError(f"{path} is not Unicode text; save it as UTF-8") from error


def read_lines(path: Path) -> list[str]:
    """Return the non-blank lines of a text file, stripped of surrounding whitespace."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def parse_portable_path(text: str) -> Path:
    """Parse a path that may have Windows separators."""
    return Path(text.strip().replace("\\", "/"))


def parse_number(value: object, field: str) -> float:
    """Parse a finite number or its text. Raises `ValueError`, which names the `field`."""
    try:
        if math.isfinite(number := float(str(value))):
            return number
    except ValueError:
        pass
    raise ValueError(f"{field} must be a number such as 12 or 0.5, not {value!r}")


def parse_flag(value: object, field: str) -> bool:
    """Parse 0, 1, true or false; an empty value is false. Raises `ValueError`, which names the `field`."""
    text = str(value or 0).strip().lower().removesuffix(".0")
    if text not in ("", "0", "false", "1", "true"):
        raise ValueError(f"{field} must be 0 or 1, not {value!r}")
    return text in ("1", "true")


class ClassNames:
    """A lookup from a dataset's class name to the model's class index, which ignores case, spaces and underscores.

    >>> names = ClassNames(["tench, Tinca tinca", "dining table"])
    >>> names.get_index("Dining_Table", "labels"), "tench" in names, "cat" in names
    (1, True, False)
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.indices: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            self.indices[_normalize_class_name(name)].append(index)
        # ImageNet's names list their synonyms.
        full_names = set(self.indices)
        for index, name in enumerate(names):
            if (first_synonym := _normalize_class_name(name.partition(",")[0])) not in full_names:
                self.indices[first_synonym].append(index)

    def __contains__(self, name: str) -> bool:
        return _normalize_class_name(name) in self.indices

    def get_index(self, name: str, source: str | Path) -> int:
        """Return the index of the class `name`, read from `source`. Raises `DataError` unless exactly one matches."""
        matches = self.indices.get(_normalize_class_name(name), [])
        if len(matches) == 1:
            return matches[0]
        if not self.indices:
            cause = "and the model has no class names"
        elif matches:
            cause = f"which matches {len(matches)} of the model's classes"
        else:
            cause = "which the model does not predict"
        raise DataError(
            f"{source} contains the class {name!r}, {cause}; pass --classes a file with the dataset's name for each of "
            "the model's classes, in the model's order"
        )


def _normalize_class_name(name: str) -> str:
    key = "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
    return VOC_TO_COCO.get(key, key)
