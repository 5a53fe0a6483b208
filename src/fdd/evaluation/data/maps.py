"""Label files with one value per pixel: class indices or depths."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from fdd.errors import DataError
from fdd.evaluation.data.samples import Label
from fdd.media.image import Array
from fdd.media.orientation import IDENTITY_ORIENTATION, Header, apply_exif_orientation, read_header
from fdd.media.reading import read_image

MAP_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".pgm")


def make_map_label(path: Path, read: Callable[[Path, tuple[int, int]], Any]) -> Label:
    """Return the label that `read(path, size)` decodes from the map at `path`."""
    return Label(path, partial(read, path), partial(_read_canvas, path))


def read_map(path: Path, size: tuple[int, int] | None = None) -> Array:
    """Read the upright (H, W) values of a one-channel image, or its palette indices. (H, W) must equal `size`."""
    try:
        values = np.load(path).squeeze() if path.suffix.lower() == ".npy" else _read_image(path)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} cannot be read: {error}") from error
    if values.ndim == 3:
        values = _reduce_channels(path, values)
    if values.ndim != 2 or values.dtype.kind not in "buif":
        raise DataError(f"{path} is {values.dtype} {values.shape}; a label must have one value per pixel")
    if size is not None and values.shape != size:
        raise DataError(f"{path} is {values.shape[1]}x{values.shape[0]}, and its image is {size[1]}x{size[0]}")
    return values


def _reduce_channels(path: Path, pixels: Array) -> Array:
    """Return the (H, W) values of gray (H, W, C) `pixels`, which may have an alpha channel."""
    color_count = 3 if pixels.shape[2] > 2 else 1
    colors, values = pixels[..., :color_count], pixels[..., 0]
    alpha = pixels[..., color_count] if pixels.shape[2] > color_count else np.ones_like(values)
    # A channel that is 0 everywhere was left unset by its writer, or belongs to an empty mask.
    is_visible = alpha > 0 if alpha.any() else np.ones(alpha.shape, bool)
    if ((colors != colors[..., :1]).any(2) & is_visible).any():
        raise DataError(f"{path} is in color; a label must have one value per pixel, as gray levels or a palette")
    if alpha.min() == alpha.max() > 0:
        return values
    if pixels.dtype.kind == "u" and (values[is_visible] == np.iinfo(pixels.dtype).max).all():
        return alpha
    if not alpha.any() or (values.min() < values.max() and not values[~is_visible].any()):
        return values
    raise _make_alpha_conflict_error(path)


def _make_alpha_conflict_error(path: Path) -> DataError:
    return DataError(
        f"{path} has an alpha channel that marks other pixels than its values do; save the label without transparency, "
        "or as white on a transparent background"
    )


def _read_image(path: Path) -> Array:
    with Image.open(path) as image:
        if image.mode not in ("RGB", "RGBA") and image.format != "PPM":
            values = np.asarray(image)
            if image.mode in ("P", "L") and image.has_transparency_data:
                is_transparent = np.asarray(image.convert("RGBA"))[..., 3] == 0
                # The transparent index is the background, or marks unlabeled pixels.
                if not np.isin(values[is_transparent], (0, 255)).all():
                    raise _make_alpha_conflict_error(path)
            # The tag is read after decoding, because Pillow applies a TIFF's orientation then and removes its tag.
            orientation = image.getexif().get(ExifTags.Base.Orientation, IDENTITY_ORIENTATION)
            return apply_exif_orientation(values, orientation if orientation in range(1, 9) else IDENTITY_ORIENTATION)
    # Pillow would truncate 16-bit channels to 8 bits, and rescale a PGM's values to the full range.
    return apply_exif_orientation(read_image(path).pixels, read_header(path).orientation)


def _read_canvas(path: Path) -> Header:
    if path.suffix.lower() != ".npy":
        return read_header(path)
    height, width = read_map(path).shape
    return Header((height, width))
