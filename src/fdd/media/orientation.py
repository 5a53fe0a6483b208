"""EXIF orientation: the tag that maps pixels stored in sensor order to their display order."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from fdd.media.headers import get_stored_size, open_image_header
from fdd.media.image import Array

IDENTITY_ORIENTATION = 1
# By orientation, the matrix (a, b, c, d) that displays the stored pixel (x, y) at (a x + c y, b x + d y).
ORIENTATION_MATRICES = {
    1: (1, 0, 0, 1),
    2: (-1, 0, 0, 1),
    3: (-1, 0, 0, -1),
    4: (1, 0, 0, -1),
    5: (0, 1, 1, 0),
    6: (0, 1, -1, 0),
    7: (0, -1, -1, 0),
    8: (0, -1, 1, 0),
}


class Header(NamedTuple):
    """An image's (height, width) as stored, and its orientation from 1 to 8."""

    size: tuple[int, int]
    orientation: int = IDENTITY_ORIENTATION

    @property
    def display_size(self) -> tuple[int, int]:
        """The (height, width) after the orientation is applied."""
        return self.size[::-1] if _is_transposed(self.orientation) else self.size


def read_header(path: Path) -> Header:
    """Read an image's size and orientation without decoding it. Raises `MediaError`, which names the file."""
    with open_image_header(path) as image:
        size = get_stored_size(image)
        # A PNG's own `getexif` decodes the entire image, because the EXIF chunk may follow the pixel data.
        exif = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
        return Header(size, parse_orientation(exif.get(ExifTags.Base.Orientation)))


def parse_orientation(tag_value: object) -> int:
    """Return the orientation in an EXIF `tag_value`. A missing or invalid value means no transform."""
    return next((orientation for orientation in ORIENTATION_MATRICES if orientation == tag_value), IDENTITY_ORIENTATION)


def parse_display_matrix(matrix: bytes) -> int:
    """Return the orientation equivalent to FFmpeg's 3x3 display `matrix`. Any other rotation means no transform."""
    signs = tuple(np.sign(struct.unpack("2i4x2i16x", matrix)).tolist())
    return next(
        (orientation for orientation, values in ORIENTATION_MATRICES.items() if values == signs), IDENTITY_ORIENTATION
    )


def apply_exif_orientation(pixels: Array, orientation: int) -> Array:
    """Return stored (H, W, ...) `pixels` in display order.

    >>> apply_exif_orientation(np.array([[1, 2], [3, 4]]), 6).tolist()
    [[3, 1], [4, 2]]
    """
    if _is_transposed(orientation):
        pixels = pixels.swapaxes(0, 1)
    return np.flip(pixels, _get_flipped_axes(orientation))


def undo_exif_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return an `image` that is in display order in its stored order.

    >>> np.asarray(undo_exif_orientation(Image.fromarray(np.uint8([[3, 1], [4, 2]])), 6)).tolist()
    [[1, 2], [3, 4]]
    """
    for axis in _get_flipped_axes(orientation):
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM if axis == 0 else Image.Transpose.FLIP_LEFT_RIGHT)
    return image.transpose(Image.Transpose.TRANSPOSE) if _is_transposed(orientation) else image


def _is_transposed(orientation: int) -> bool:
    return ORIENTATION_MATRICES[orientation][0] == 0


def _get_flipped_axes(orientation: int) -> tuple[int, ...]:
    """Return the axes of the displayed (H, W) array that `orientation` reverses."""
    a, b, c, d = ORIENTATION_MATRICES[orientation]
    return tuple(axis for axis, sign in enumerate((b + d, a + c)) if sign < 0)
