"""Temporal fusion as a wrapper around any backend's stream: which frames to fuse, and when to reset."""

from collections.abc import Callable

from torch import Tensor

from fdd.backend import Analysis, StreamStep
from fdd.fast.conditions import CONDITIONS
from fdd.fast.flow import import_opencv
from fdd.fast.fusion import History, fuse_frame, start_history
from fdd.fast.smoothing import CutDetector
from fdd.ops.borders import find_borders
from fdd.ops.color import preserve_grayscale
from fdd.ops.resizing import resize_antialiased

# Noise, and the conditions whose restoration amplifies it.
FUSED_CONDITIONS = ("noise", "low_light", "fog")
MIN_PROBABILITY = 0.5
MIN_FRAME_SIZE = 32  # a smaller frame has too few pixels to estimate noise from
THUMBNAIL_SIZE = 32


class TemporalStream:
    """Called with each (1, 3, H, W) frame in turn. It calls `restore_frame` once, on the unmodified frame.

    `analyze` supplies the analysis of a step that has none.
    """

    def __init__(self, restore_frame: Callable[[Tensor], StreamStep], analyze: Callable[[Tensor], Analysis]) -> None:
        import_opencv()
        self.restore_frame, self.analyze = restore_frame, analyze
        self.cut_detector = CutDetector()
        self.history: History | None = None

    def __call__(self, frame: Tensor) -> StreamStep:
        step = self.restore_frame(frame)
        if step.is_restored and min(frame.shape[-2:]) >= MIN_FRAME_SIZE:
            analysis = step.analysis or self.analyze(frame)
            step = step._replace(analysis=analysis)
            if _has_fused_condition(analysis):
                return step._replace(frame=self._fuse(frame, step.frame))
        self.history = None
        return step

    def _fuse(self, frame: Tensor, restored: Tensor) -> Tensor:
        # Letterbox padding has no noise, and would lower the noise estimates.
        borders = find_borders(frame)
        images = (frame, restored) if borders is None else (borders.fill(frame), borders.fill(restored))
        is_cut = self.cut_detector.is_cut(resize_antialiased(images[0], THUMBNAIL_SIZE))
        history = self.history
        if is_cut or history is None or not _is_compatible(history, frame):
            self.history = start_history(*images)
            return restored
        fused, self.history = fuse_frame(history, *images)
        fused = preserve_grayscale(frame, fused)
        return fused if borders is None else borders.copy_borders(fused, restored)


def _has_fused_condition(analysis: Analysis) -> bool:
    indices = [CONDITIONS.index(condition) for condition in FUSED_CONDITIONS]
    return bool(analysis.probabilities[0, indices].max() >= MIN_PROBABILITY)


def _is_compatible(history: History, frame: Tensor) -> bool:
    return (history.input_mean.shape, history.input_mean.device) == (frame.shape, frame.device)
