"""The significant bits of 16-bit samples. Cameras store 10, 12 or 14 bits in 16, often without declaring it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fdd.errors import MediaError

Samples = np.ndarray[Any, Any]

CAMERA_BIT_DEPTHS = (10, 12, 14, 16)
MAX_UINT16 = 65535
MAX_OUTLIER_FRACTION = 0.001  # hot pixels, of any value
MAX_SATURATED_FRACTION = 0.05  # defective columns, markers and overlays, at exactly MAX_UINT16


def find_peak(samples: Samples) -> int:
    """Return the maximum of (H, W, C) uint16 `samples`, excluding hot pixels.

    >>> find_peak(np.array([7, 3000, 20, 65535] + [0] * 60, np.uint16).reshape(8, 8, 1))
    3000
    """
    pixel_maxima = np.maximum.reduce(list(np.moveaxis(samples, 2, 0))).ravel()
    is_saturated = pixel_maxima == MAX_UINT16
    outlier_count = max(1, int(MAX_OUTLIER_FRACTION * len(pixel_maxima))) if len(pixel_maxima) >= 64 else 0
    if 0 < np.count_nonzero(is_saturated) <= MAX_SATURATED_FRACTION * len(pixel_maxima):
        pixel_maxima = pixel_maxima[~is_saturated]
        outlier_count -= 1
    peak_index = len(pixel_maxima) - 1 - outlier_count
    return int(np.partition(pixel_maxima, peak_index)[peak_index]) if len(pixel_maxima) else 0


def estimate_bit_depth(samples: Samples) -> int:
    """Return the first of `CAMERA_BIT_DEPTHS` that holds (H, W, C) uint16 `samples`, excluding hot pixels."""
    rows = samples[:: max(1, len(samples) // 16)]
    levels = rows[(rows > 0) & (rows < MAX_UINT16)]
    if levels.size >= 0.01 * rows.size > 0 and (levels % 257 == 0).mean() > 0.9:
        return 16  # 8-bit samples, scaled to the full range
    peak = find_peak(samples)
    return next(bit_depth for bit_depth in CAMERA_BIT_DEPTHS if peak < 2**bit_depth)


def resolve_bit_depth(frames: Iterable[Samples], bit_depth: int | None) -> int:
    """Return one bit depth for all the `frames` of a file: `bit_depth`, or if it is None the highest estimate.

    Raises `MediaError` if the samples exceed `bit_depth`.
    """
    if bit_depth is None:
        return max(map(estimate_bit_depth, frames), default=16)
    if (peak := max(map(find_peak, frames), default=0)) >= 2**bit_depth:
        raise MediaError(f"the peak sample is {peak}, but --bit-depth {bit_depth} allows at most {2**bit_depth - 1}")
    return bit_depth
