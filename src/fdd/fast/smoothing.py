"""The state that smooths a stream's decisions and tone over time."""

import torch
from torch import Tensor
from torch.nn import functional

from fdd.ops.bands import compute_rms

EMA_DECAY = 0.8
FADE_FRAMES = 15
THRESHOLD_HYSTERESIS = 0.08  # how far below the threshold the degradation score must fall before restoring stops
CUT_SIMILARITY = 0.5  # consecutive thumbnails that correlate less than this are different scenes
MIN_LAYOUT_STD = 0.6  # below this, a normalized thumbnail has no structure to compare


class MovingAverage:
    """An exponential moving average."""

    def __init__(self) -> None:
        self.value: Tensor | None = None

    def __call__(self, latest: Tensor) -> Tensor:
        self.value = latest if self.value is None else torch.lerp(latest, self.value, EMA_DECAY)
        return self.value


class CutDetector:
    """Compares each (1, 3, S, S) thumbnail with the one before it."""

    def __init__(self) -> None:
        self.layout: Tensor | None = None

    def is_cut(self, thumbnail: Tensor) -> bool:
        """Return whether `thumbnail` shows a different scene than the previous one."""
        centered = thumbnail - thumbnail.mean((2, 3), keepdim=True)
        layout = functional.adaptive_avg_pool2d(centered / (compute_rms(centered) + 0.002), 16).flatten().cpu()
        previous, self.layout = self.layout, layout
        # A featureless frame has only noise, so its correlation is low even without a cut.
        if previous is None or max(previous.std(), layout.std()) <= MIN_LAYOUT_STD:
            return False
        return bool(functional.cosine_similarity(previous, layout, 0) < CUT_SIMILARITY)
