"""One sampled frame, and the reduced grayscale copies of it that the rules read."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np
from PIL import Image

from fdd.media.image import Array

MAX_SUBSAMPLED_SIZE = 512
THUMBNAIL_WIDTH, THUMBNAIL_HEIGHT = 96, 56


class Coding(Enum):
    """How a sample was encoded relative to the previous sample, which decides what equal pixels prove."""

    IMAGE = auto()  # a file of its own
    KEYFRAME = auto()  # a video frame with a keyframe since the previous sample
    PREDICTED_FINE = auto()  # predicted, with a quantizer fine enough to encode sensor noise
    PREDICTED_COARSE = auto()  # predicted, with a coarse or unknown quantizer


@dataclass(frozen=True)
class Sample:
    """A frame at `seconds` from the source's first frame. `pixels` is uint8 (H, W, 3), or None if decoding failed.

    `error` describes a decoding error since the previous sample. `progress` is the fraction of the source read.
    """

    seconds: float
    pixels: Array | None
    coding: Coding = Coding.IMAGE
    error: str = ""
    file_name: str = ""
    progress: float = 0.0

    @cached_property
    def luma(self) -> Array:
        """Uint8 luma of every n-th row and column. Subsampling preserves the sensor noise, unlike averaging."""
        assert self.pixels is not None
        stride = math.ceil(max(self.pixels.shape[:2]) / MAX_SUBSAMPLED_SIZE)
        red, green, blue = (self.pixels[::stride, ::stride, channel].astype(np.uint16) for channel in range(3))
        return ((77 * red + 150 * green + 29 * blue + 128) >> 8).astype(np.uint8)

    @cached_property
    def thumbnail(self) -> Array:
        """Float32 (THUMBNAIL_HEIGHT, THUMBNAIL_WIDTH) luma in [0, 255], low-pass filtered to remove sensor noise."""
        image = Image.fromarray(self.luma.astype(np.float32))
        return np.asarray(image.resize((THUMBNAIL_WIDTH, THUMBNAIL_HEIGHT), Image.Resampling.BILINEAR))
