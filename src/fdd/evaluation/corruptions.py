"""The ImageNet-C corruptions and chains of them, with deterministic seeding."""

import hashlib
import threading
import warnings
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fdd.errors import ImageError, MissingExtraError, SettingError, import_optional

GROUPS = {
    "noise": ("gaussian_noise", "shot_noise", "impulse_noise"),
    "blur": ("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    "weather": ("snow", "frost", "fog", "brightness"),
    "digital": ("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
}
COMMON = tuple(name for group in GROUPS.values() for name in group)
HELD_OUT = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
MIXED = (
    "gaussian_noise@2+jpeg_compression@1",
    "shot_noise@2+pixelate@2",
    "defocus_blur@2+gaussian_noise@1",
    "motion_blur@3+jpeg_compression@2",
    "fog@2+shot_noise@1",
    "fog@3+jpeg_compression@1",
    "contrast@2+impulse_noise@1",
    "snow@1+motion_blur@1",
    "brightness@3+defocus_blur@2",
    "frost@1+jpeg_compression@2",
)
SETS = {"common": COMMON, "held-out": HELD_OUT, "all": COMMON + HELD_OUT, "mixed": MIXED, **GROUPS}
SEVERITIES = range(1, 6)
MIN_IMAGE_SIZE = 32
ATTACK = "pgd"  # selected like a corruption, but computed from the task model's gradients

# The library draws from NumPy's global generator.
_GENERATOR_LOCK = threading.Lock()


class Condition(NamedTuple):
    """A corruption at a severity. A chain has its severities in its name, "fog@2+shot_noise@1", and 0 here."""

    corruption: str
    severity: int


CLEAN = Condition("clean", 0)
REAL = Condition("real", 0)


def parse_conditions(
    names: Iterable[str], severities: Sequence[int], extra_names: Sequence[str] = ()
) -> list[Condition]:
    """Expand corruption, chain and set `names` to conditions. A name without "@severity" gets all `severities`.

    `extra_names` are additional valid names, which cannot be part of a chain.

    >>> [tuple(condition) for condition in parse_conditions(["fog", "snow@3", "fog@2+pixelate"], [1])]
    [('fog', 1), ('snow', 3), ('fog@2+pixelate@1', 0)]
    """
    if invalid := [severity for severity in severities if severity not in SEVERITIES]:
        raise SettingError(f"severity must be from 1 to 5, got {invalid[0]}")
    members = [member for name in names for member in SETS.get(name, (name,))]
    chains = [_parse_chain(member, severity, extra_names) for member in members for severity in sorted(set(severities))]
    return list(dict.fromkeys(map(_join_chain, chains)))


def corrupt_image(image: np.ndarray[Any, Any], condition: Condition, seed: int = 0) -> np.ndarray[Any, Any]:
    """Corrupt a uint8 (H, W, 3) `image`. The result depends only on its pixels, `condition` and `seed`."""
    if min(image.shape[:2]) < MIN_IMAGE_SIZE:
        height, width = image.shape[:2]
        raise ImageError(
            f"the image is {width}x{height}, and corruptions require at least {MIN_IMAGE_SIZE}x{MIN_IMAGE_SIZE}"
        )
    for step in _parse_chain(*condition):
        image = _apply_corruption(np.ascontiguousarray(image), step, seed)
    return image


def _parse_chain(text: str, severity: int, extra_names: Sequence[str] = ()) -> list[Condition]:
    parts = text.split("+")
    steps = []
    for part in parts:
        name, separator, severity_text = (field.strip() for field in part.partition("@"))
        if name in (*SETS, *extra_names) and (len(parts) > 1 or name in SETS):
            raise SettingError(f"'{text}': {name} cannot be chained or take '@'; pass it alone, with --severity")
        if name not in (*SETS["all"], *extra_names):
            choices = ", ".join((*SETS["all"], *SETS, *extra_names))
            raise SettingError(f"unknown corruption '{name}'; choose from {choices}")
        if separator and severity_text not in map(str, SEVERITIES):
            raise SettingError(f"'{text}': severity must be from 1 to 5, got '{severity_text}'")
        steps.append(Condition(name, int(severity_text) if separator else severity))
    return steps


def _join_chain(steps: Sequence[Condition]) -> Condition:
    if len(steps) == 1:
        return steps[0]
    return Condition("+".join(f"{name}@{severity}" for name, severity in steps), 0)


def _apply_corruption(image: np.ndarray[Any, Any], condition: Condition, seed: int) -> np.ndarray[Any, Any]:
    key = hashlib.sha256(f"{seed} {condition.corruption} {condition.severity}".encode() + image.tobytes()).digest()
    step_seed = int.from_bytes(key[:4]) // 2
    # These two corruptions do not use the global generator.
    options = {"seed": step_seed} if condition.corruption in ("impulse_noise", "glass_blur") else {}
    with _GENERATOR_LOCK:
        state = np.random.get_state()
        np.random.seed(step_seed)
        try:
            return import_corruption_library().corrupt(image, condition.severity, condition.corruption, **options)
        finally:
            np.random.set_state(state)


def import_corruption_library() -> ModuleType:
    """Import `imagecorruptions`. Raises `MissingExtraError` with installation instructions."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return import_optional("imagecorruptions", "corruptions")
    except MissingExtraError:
        raise
    except ImportError as error:
        raise MissingExtraError(
            f"OpenCV's desktop build cannot be imported ({error}); replace it with the headless build: "
            "pip install --force-reinstall --no-deps opencv-contrib-python-headless"
        ) from error
