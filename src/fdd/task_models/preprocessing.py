"""Resizing and normalization for a model that has no preprocessing of its own."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from fdd.errors import SettingError
from fdd.ops.color import IMAGENET_MEAN, IMAGENET_STD
from fdd.task_models.model import normalize_images

NORMALIZATIONS = {
    "imagenet": (IMAGENET_MEAN, IMAGENET_STD),
    "signed": ((0.5,) * 3, (0.5,) * 3),
    "255": ((0.0,) * 3, (1 / 255,) * 3),
}


@dataclass(frozen=True)
class Preprocessing:
    """For ONNX files and Python models: a "WIDTHxHEIGHT" to resize to, and a key of `NORMALIZATIONS`.

    Checkpoints store its `repr`, so the class and field names are fixed.
    """

    size: str | None = None
    normalise: str | None = None

    def __post_init__(self) -> None:
        if self.normalise is not None and self.normalise not in NORMALIZATIONS:
            raise SettingError(f"unknown normalization '{self.normalise}'; choose from {', '.join(NORMALIZATIONS)}")
        if self.size is not None:
            parse_size(self.size)

    def __call__(self, images: Tensor) -> Tensor:
        if self.size is not None:
            images = functional.interpolate(images, parse_size(self.size), mode="bilinear", antialias=True)
        return self.normalize_images(images)

    def normalize_images(self, images: Tensor) -> Tensor:
        """Apply the normalization without the resizing."""
        return images if self.normalise is None else normalize_images(images, *NORMALIZATIONS[self.normalise])


def parse_size(text: str) -> tuple[int, int]:
    """Parse "WIDTHxHEIGHT" to (height, width).

    >>> parse_size("640x192")
    (192, 640)
    """
    lengths = [length.strip() for length in text.lower().split("x")]
    if len(lengths) != 2 or not all(length.isdecimal() and int(length) for length in lengths):
        raise SettingError(f"size must be WIDTHxHEIGHT, such as 640x192, got '{text}'")
    return int(lengths[1]), int(lengths[0])
