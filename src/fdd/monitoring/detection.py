"""Combining the classifier, the rules and the decoder's errors into the conditions of each sample."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from fdd.backend import Analysis
from fdd.fast.conditions import CONDITIONS as LEARNED_CONDITIONS
from fdd.media.image import Array
from fdd.monitoring.conditions import sort_conditions
from fdd.monitoring.rules import FreezeDetector, is_flat
from fdd.monitoring.samples import Sample
from fdd.monitoring.view import ViewModel, ViewState

Analyzer = Callable[[Array], Analysis]


@dataclass(frozen=True)
class Observation:
    """Whether a sample shows each condition that it has evidence about. Without pixels, it has no score."""

    degradation_score: float | None
    detections: dict[str, bool]

    @property
    def conditions(self) -> tuple[str, ...]:
        """The conditions that are present."""
        return sort_conditions(name for name, is_present in self.detections.items() if is_present)


class ConditionDetector:
    """Detects the conditions in one source's samples, which it must receive in order. It never reports `ignored`."""

    def __init__(self, analyze: Analyzer, ignored: Collection[str] = ()) -> None:
        self._analyze = analyze
        self._ignored = ignored
        self._freeze_detector = FreezeDetector()
        self._view_model = ViewModel()

    def observe(self, sample: Sample) -> Observation:
        """Analyze the next sample."""
        detections: dict[str, bool | None] = {"corrupt": bool(sample.error), "disconnected": False}
        score = None
        if sample.pixels is not None:
            analysis = self._analyze(sample.pixels)
            score = float(analysis.damage[0])
            detections |= self._detect_image_conditions(sample, analysis.conditions[0])
        reported = {
            name: value for name, value in detections.items() if value is not None and name not in self._ignored
        }
        return Observation(score, reported)

    def _detect_image_conditions(self, sample: Sample, learned: Collection[str]) -> dict[str, bool | None]:
        is_frozen = self._freeze_detector.update(sample)
        if is_flat(sample):
            # A flat frame is also dark, blurred and repeated, none of which is its cause.
            return {name: name == "no_signal" for name in (*LEARNED_CONDITIONS, "no_signal", "frozen")}
        view = self._view_model.update(sample.thumbnail)
        is_obstructed = "lens_obstruction" in learned or view is ViewState.COVERED
        is_view_hidden = is_obstructed or view is ViewState.UNKNOWN
        return {name: name in learned for name in LEARNED_CONDITIONS} | {
            "lens_obstruction": is_obstructed,
            "no_signal": False,
            "frozen": is_frozen,
            "moved": None if is_view_hidden else view is ViewState.MOVED,
        }
