"""Detecting label, mask and depth maps. They resemble dark or low-contrast images, and restoration would corrupt them.

A map needs positive evidence, in its content, its name or a sibling file. Smoothness is not evidence, since blur and
fog cause it too. The texture of a natural image overrides the name and the sibling.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath

import numpy as np
from PIL import Image

from fdd.media import map_evidence as evidence
from fdd.media.headers import IMAGE_FORMATS
from fdd.media.image import Array, DecodedImage
from fdd.media.map_names import is_named_as_map

LOSSY_FORMATS = ("JPEG", "AVIF", "H264")
MAX_DEPTH_TEXTURE = 0.04  # of indoor depth maps without noise
MAX_POOLED_DEPTH_TEXTURE = 0.15  # of those with a sensor's noise, after `pool_pixels`
MIN_NATURAL_CORRELATION = 0.55


def is_map(image: DecodedImage, name: PurePath, siblings: Sequence[Path] = ()) -> bool:
    """Return whether `image` is a label, mask or depth map rather than a natural image.

    `name` is its path within the data set, and `siblings` are other image files with the same stem.

    >>> classes = np.arange(4, dtype=np.uint8).reshape(2, 2, 1).repeat(16, 0).repeat(16, 1)
    >>> is_map(DecodedImage(classes), PurePath("images/0.png"))
    True
    """
    pixels = image.get_visible_colors()
    is_map_name = is_named_as_map(name)
    rows = pixels[:: max(1, len(pixels) // evidence.SAMPLED_ROW_COUNT)]
    if min(rows.shape[:2]) < 4:
        return is_map_name
    if np.ptp(rows, axis=2).max() <= (2 if pixels.itemsize == 1 else 0):  # a codec's chroma shifts gray slightly
        pixels, rows = pixels[..., :1], rows[..., :1]
    codes = evidence.encode_colors(rows)
    is_lossless = image.info.get("format") not in LOSSY_FORMATS
    if rows.shape[2] == 1 or is_map_name or (codes[:, 1:] != codes[:, :-1]).mean() < 0.7:
        texture = evidence.measure_texture(pixels)
        if evidence.has_class_regions(rows, codes, texture, is_map_name):
            return True
        if is_lossless and evidence.has_class_values(codes, texture, is_map_name):
            return True
    if rows.shape[2] == 3:
        has_evidence = is_map_name or evidence.has_unit_vectors(rows, image.white_level)
        return has_evidence and evidence.measure_channel_correlation(pixels) < MIN_NATURAL_CORRELATION
    return evidence.is_sparse(codes) or _is_depth_map(pixels, codes, is_lossless, is_map_name, siblings)


def _is_depth_map(pixels: Array, rows: Array, is_lossless: bool, is_map_name: bool, siblings: Sequence[Path]) -> bool:
    """Return whether (H, W, 1) `pixels`, of which `rows` is a sample, are a dense map of measurements."""
    texture = evidence.measure_texture(pixels)
    is_high_bit_depth = pixels.itemsize > 1
    if is_lossless and texture < MAX_DEPTH_TEXTURE and evidence.has_occlusion_edges(pixels[..., 0]):
        return True
    has_evidence = is_map_name or pixels.dtype.kind == "f" or (is_high_bit_depth and evidence.has_sensor_holes(rows))
    if has_evidence and texture < evidence.MIN_NATURAL_TEXTURE:
        return True
    if not (has_evidence or (is_high_bit_depth and siblings)):
        return False
    max_texture = MAX_POOLED_DEPTH_TEXTURE * (1.4 if is_high_bit_depth and has_evidence else 1)
    if evidence.measure_texture(evidence.pool_pixels(pixels)) > max_texture:
        return False
    return has_evidence or any(_is_color_counterpart(sibling, pixels) for sibling in siblings)


def _is_color_counterpart(path: Path, pixels: Array) -> bool:
    """Return whether the image at `path` is in color, with about the aspect ratio of `pixels`."""
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path, formats=IMAGE_FORMATS) as image:
        aspect_ratio = image.width * pixels.shape[0] / (image.height * pixels.shape[1])
        return image.mode in ("RGB", "RGBA") and 2 / 3 < aspect_ratio < 3 / 2
    return False
