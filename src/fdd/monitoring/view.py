"""A model of a fixed camera's own view, which detects that the camera was moved or covered."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from itertools import product

import numpy as np

from fdd.media.image import Array

CELL_SIZE = 8  # thumbnail pixels
TEXTURE_GRADIENT = 0.3  # the RMS gradient, in luma levels per pixel, at which a cell has half of the full weight
MIN_CELL_CORRELATION = 0.7
MIN_MATCH_FRACTION = 0.3
ALIGNED_MATCH_FRACTION = 0.6
MAX_SWAY = 2  # thumbnail pixels: about 2% of the width, as a pole sways in the wind
SWAY_RANGE = range(-MAX_SWAY, MAX_SWAY + 1)
SWAY_OFFSETS = sorted(product(SWAY_RANGE, SWAY_RANGE), key=lambda offset: math.hypot(*offset))
MIN_STABLE_SAMPLES = 3
TRUSTED_STABLE_SAMPLES = 8
MIN_LEARNING_RATE = 0.05
MAX_RESET_COUNT = 20
MAX_COVERED_DETAIL_RATIO = 0.2
MAX_DARK_LUMA = 30
MAX_DARK_LUMA_RATIO = 0.4


class ViewState(Enum):
    """The result of comparing a frame with the reference view."""

    SAME = auto()
    MOVED = auto()
    COVERED = auto()
    UNKNOWN = auto()


class ViewModel:
    """Compares the gradients of a grid of cells with those of a running average of the frames that matched.

    Correlation ignores exposure, and its magnitude ignores the contrast reversals of infrared. A cell's weight grows
    with its texture and with how often it matched, so regions with traffic count little.
    """

    def __init__(self) -> None:
        self._reference = self._previous = self._stability = np.empty(0)
        self._mean_luma = 0.0
        self._stable_count = 0  # frames that matched the reference
        self._reset_count = 0  # frames that showed the source not to be a fixed camera

    def update(self, thumbnail: Array) -> ViewState:
        """Classify a `Sample.thumbnail`, and learn from it if it shows the reference view."""
        gradients = np.array(np.gradient(thumbnail))
        cells = _split_into_cells(gradients)
        mean_luma = float(thumbnail.mean())
        previous, self._previous = self._previous, cells
        is_fixed_camera = self._stable_count >= max(MIN_STABLE_SAMPLES, 2 * self._reset_count)
        offsets = SWAY_OFFSETS if is_fixed_camera else [(0, 0)]
        if self._stable_count and self._learn_if_matching(gradients, mean_luma, offsets):
            return ViewState.SAME
        if is_fixed_camera and not _is_dark(self._mean_luma, mean_luma):
            if _is_dark(mean_luma, self._mean_luma):
                return ViewState.UNKNOWN
            if _compute_rms(cells).mean() < MAX_COVERED_DETAIL_RATIO * _compute_rms(self._reference).mean():
                return ViewState.COVERED
            steady_fraction = _compute_weighted_mean(_match_cells(previous, cells), _compute_texture_weights(previous))
            if self._stable_count >= TRUSTED_STABLE_SAMPLES or steady_fraction >= MIN_MATCH_FRACTION:
                return ViewState.MOVED
        else:
            self._reference = cells.copy()
            self._stability = np.ones(len(cells))
            self._mean_luma = mean_luma
            self._stable_count = 1
        self._reset_count = min(self._reset_count + 1, MAX_RESET_COUNT)
        return ViewState.SAME

    def _learn_if_matching(self, gradients: Array, mean_luma: float, offsets: Sequence[tuple[int, int]]) -> bool:
        weights = _compute_texture_weights(self._reference) * self._stability**2
        cells, is_match = _align_cells(self._reference, weights, gradients, offsets)
        if _compute_weighted_mean(is_match, weights) < MIN_MATCH_FRACTION:
            return False
        self._stable_count += 1
        rate = max(MIN_LEARNING_RATE, 1 / self._stable_count)
        self._reference += rate * (cells - self._reference)
        self._stability += rate * (is_match - self._stability)
        self._mean_luma += rate * (mean_luma - self._mean_luma)
        return True


def _is_dark(mean_luma: float, other_mean_luma: float) -> bool:
    """Return whether a view is too dark to compare with the other, as when the lights are switched off."""
    return mean_luma < min(MAX_DARK_LUMA, MAX_DARK_LUMA_RATIO * other_mean_luma)


def _align_cells(
    reference: Array, weights: Array, gradients: Array, offsets: Sequence[tuple[int, int]]
) -> tuple[Array, Array]:
    """Return the cell gradients and their matches at the (row, column) offset that best matches `reference`."""
    height, width = gradients.shape[1:]
    padded = np.pad(gradients, [(0, 0), (MAX_SWAY, MAX_SWAY), (MAX_SWAY, MAX_SWAY)], mode="edge")
    candidates = []
    for row, column in offsets:
        cells = _split_into_cells(padded[:, MAX_SWAY + row :, MAX_SWAY + column :][:, :height, :width])
        is_match = _match_cells(reference, cells)
        candidates.append((cells, is_match))
        if _compute_weighted_mean(is_match, weights) >= ALIGNED_MATCH_FRACTION:
            break
    return max(candidates, key=lambda candidate: _compute_weighted_mean(candidate[1], weights))


def _split_into_cells(gradients: Array) -> Array:
    """Rearrange (2, H, W) vertical and horizontal gradients as (cell count, 2 * CELL_SIZE**2)."""
    row_count, column_count = (size // CELL_SIZE for size in gradients.shape[1:])
    cells = gradients.reshape(2, row_count, CELL_SIZE, column_count, CELL_SIZE)
    return cells.transpose(1, 3, 0, 2, 4).reshape(row_count * column_count, -1)


def _compute_rms(cells: Array) -> Array:
    return np.sqrt(np.vecdot(cells, cells) / cells.shape[1])


def _compute_texture_weights(cells: Array) -> Array:
    energy = _compute_rms(cells) ** 2
    return energy / (energy + TEXTURE_GRADIENT**2)


def _match_cells(first: Array, second: Array) -> Array:
    mean_products = np.vecdot(first, second) / first.shape[1]
    return np.abs(mean_products) > MIN_CELL_CORRELATION * _compute_rms(first) * _compute_rms(second)


def _compute_weighted_mean(values: Array, weights: Array) -> float:
    return float(values @ weights / max(weights.sum(), 1e-6))
