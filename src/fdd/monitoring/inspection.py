"""Inspecting one recorded source from its first frame to its last."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fdd.media.image import Array
from fdd.monitoring.conditions import Status, get_status, sort_conditions
from fdd.monitoring.detection import ConditionDetector
from fdd.monitoring.events import ConditionTracker, Event
from fdd.monitoring.samples import Sample


@dataclass(frozen=True)
class FrameRecord:
    """One sample's findings, before debouncing. `degradation_score` is None if it could not be decoded."""

    seconds: float
    file_name: str
    degradation_score: float | None
    conditions: tuple[str, ...]
    error: str


@dataclass(frozen=True)
class Preview:
    """A source's worst frame as JPEG data URLs. `after` is None if restoring left the frame unchanged."""

    frame: FrameRecord
    before: str
    after: str | None


@dataclass
class SourceResult:
    """The findings of `fdd inspect` for one source."""

    name: str
    frames: list[FrameRecord] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    preview: Preview | None = None

    @property
    def conditions(self) -> tuple[str, ...]:
        """Every condition that started, including those that later ended."""
        return sort_conditions(event.condition for event in self.events)

    @property
    def status(self) -> Status:
        """The worst status that the source had."""
        return get_status(self.conditions)

    @property
    def frame_count(self) -> int:
        """The number of frames analyzed."""
        return sum(frame.degradation_score is not None for frame in self.frames)

    @property
    def mean_degradation_score(self) -> float | None:
        """The mean over the analyzed frames, or None if there are none."""
        scores = [frame.degradation_score for frame in self.frames if frame.degradation_score is not None]
        return statistics.fmean(scores) if scores else None

    def format_errors(self) -> list[str]:
        """Return a message for each unreadable image, or for a video's first decoding error."""
        failed = [frame for frame in self.frames if frame.error]
        if failed and not failed[0].file_name:
            position = f" (by {failed[0].seconds:.1f} s)" if self.frame_count else ""
            return [f"{self.name}: {failed[0].error}{position}"]
        return [f"{self.name}: {frame.file_name}: {frame.error}" for frame in failed]


def inspect_samples(
    name: str,
    samples: Iterable[Sample],
    detector: ConditionDetector,
    create_preview: Callable[[FrameRecord, Array], Preview] | None = None,
    report_progress: Callable[[float], None] | None = None,
) -> SourceResult:
    """Return the findings for a source's `samples`. `report_progress` receives the fraction of it that was read."""
    result = SourceResult(name)
    tracker = ConditionTracker(name)
    worst: tuple[tuple[Status, Status, float], FrameRecord, Array] | None = None
    for sample in samples:
        observation = detector.observe(sample)
        record = FrameRecord(
            seconds=sample.seconds,
            file_name=sample.file_name,
            degradation_score=observation.degradation_score,
            conditions=observation.conditions,
            error=sample.error,
        )
        result.frames.append(record)
        result.events += tracker.update(sample.seconds, observation.detections)
        if sample.pixels is not None:
            # A frame that shows a reported condition ranks above a transient, such as a passing truck.
            confirmed = tracker.active.intersection(record.conditions)
            rank = get_status(confirmed), get_status(record.conditions), record.degradation_score or 0.0
            if worst is None or rank > worst[0]:
                worst = rank, record, sample.pixels
        if report_progress is not None:
            report_progress(sample.progress)
    result.events += tracker.flush()
    result.events.sort(key=lambda event: event.seconds)
    if create_preview is not None and worst is not None:
        _, record, pixels = worst
        result.preview = create_preview(record, pixels)
    return result


def sort_results(results: Iterable[SourceResult]) -> list[SourceResult]:
    """Return `results` worst first: by status, then by degradation score, with unreadable sources first."""

    def get_sort_key(result: SourceResult) -> tuple[int, float, str]:
        score = result.mean_degradation_score
        return -result.status, -math.inf if score is None else -score, result.name

    return sorted(results, key=get_sort_key)
