"""The rules for `no_signal` and `frozen`."""

import math

import numpy as np

from fdd.media.image import Array
from fdd.monitoring.samples import Coding, Sample

FLAT_TOLERANCE = 2.0  # luma levels, in addition to three standard deviations of the noise
MAX_OVERLAY_ROW_FRACTION = 0.3  # a clock and a camera name, each a line of text
MIN_DEVIATING_PIXELS_PER_ROW = 3

MOTION_DIFFERENCE = 48  # luma levels; requantization stays below it, and a clock's digits exceed it
MIN_TEXTURE_GRADIENT = 2
MIN_TEXTURED_PIXELS = 100
# Fractions of the textured pixels that differ between two samples. Faint sensor noise changes a third of them in
# JPEGs, most of them across an H.264 keyframe, 1.5% under a fine quantizer, and possibly none under a coarse one.
MAX_REPEAT_FRACTIONS = {
    Coding.IMAGE: 0.01,
    Coding.KEYFRAME: 0.06,
    Coding.PREDICTED_FINE: 0.01,
    Coding.PREDICTED_COARSE: 0.0,
}
MIN_LIVE_FRACTION = 0.15
MAX_REQUANTIZED_KEYFRAMES = 2  # rate control changes the quantizer of a repeated frame now and then


def is_flat(sample: Sample) -> bool:
    """Return whether the frame has a single level, apart from sensor noise and a few rows of overlaid text."""
    luma, thumbnail = sample.luma.astype(np.int16), sample.thumbnail
    differences = np.abs(np.diff(luma[::4], axis=1))
    # For Gaussian noise, the median absolute difference of two pixels is about one standard deviation.
    noise_std = float(np.median(differences)) if differences.size else 0.0
    tolerance = FLAT_TOLERANCE + 3 * noise_std / math.sqrt(2 * max(1, luma.size / thumbnail.size))
    deviating_counts = (np.abs(thumbnail - np.median(thumbnail)) > tolerance).sum(1)
    return bool((deviating_counts >= MIN_DEVIATING_PIXELS_PER_ROW).mean() <= MAX_OVERLAY_ROW_FRACTION)


class FreezeDetector:
    """Distinguishes a repeated frame from a still scene by the absence of sensor noise.

    An encoder skips the unchanged blocks of a still scene, so equal predicted frames count only under a fine quantizer.
    """

    def __init__(self) -> None:
        self._previous = np.empty((0, 0), np.int16)
        self._tolerated_keyframe_count = 0

    def update(self, sample: Sample) -> bool | None:
        """Return whether `sample` repeats the previous sample, or None if its coding hides the answer."""
        previous, self._previous = self._previous, sample.luma.astype(np.int16)
        if previous.shape != self._previous.shape or np.abs(self._previous - previous).max() > MOTION_DIFFERENCE:
            self._tolerated_keyframe_count = 0
            return False
        changed_fraction = _compute_changed_fraction(previous, self._previous)
        if changed_fraction < MAX_REPEAT_FRACTIONS[sample.coding]:
            self._tolerated_keyframe_count = MAX_REQUANTIZED_KEYFRAMES
            return True
        if sample.coding is Coding.KEYFRAME and self._tolerated_keyframe_count:
            self._tolerated_keyframe_count -= 1
            return None
        return None if sample.coding is Coding.PREDICTED_COARSE and changed_fraction < MIN_LIVE_FRACTION else False


def _compute_changed_fraction(previous: Array, current: Array) -> float:
    """Return the fraction of textured pixels that differ. Clipped and letterboxed regions never have noise."""
    is_changed = previous != current
    is_textured = np.abs(np.diff(previous, axis=1)) >= MIN_TEXTURE_GRADIENT
    if is_textured.sum() < MIN_TEXTURED_PIXELS:
        return float(is_changed.any())
    return float(is_changed[:, 1:][is_textured].mean())
