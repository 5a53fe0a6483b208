"""The classifier's findings for a file: the spans of a video's conditions, and the reason that it is unchanged."""

from collections.abc import Iterable, Iterator
from typing import Any

from fdd.fast.conditions import CONDITIONS
from fdd.jobs.file_result import ConditionSpan
from fdd.media.image import Array
from fdd.monitoring.events import ConditionTracker, Event
from fdd.monitoring.sources import VideoClock
from fdd.restorer import FrameStream, Restorer


class VideoAnalyzer:
    """Restores one video's frames, and records their maximum degradation score and their debounced conditions."""

    def __init__(self, stream: FrameStream) -> None:
        self.max_degradation_score: float | None = None
        self._stream = stream
        self._clock = VideoClock()
        self._tracker = ConditionTracker("")
        self._events: list[Event] = []
        self._end_seconds = 0.0

    def advance_clock(self, frame: Any, frame_rate: float) -> None:
        """Record the timestamp of the decoded `frame` whose pixels `restore_frames` receives next."""
        self._end_seconds = self._clock.advance(frame, frame_rate) + 1 / frame_rate

    def restore_frames(self, frames: Iterable[Array]) -> Iterator[Array]:
        """Yield the same pixels as `Restorer.stream`."""
        for result in map(self._stream.step, frames):
            self.max_degradation_score = max(self.max_degradation_score or 0, result.damage)
            detections = {condition: condition in result.conditions for condition in CONDITIONS}
            self._events += self._tracker.update(self._clock.seconds, detections)
            yield result.image

    def collect_spans(self) -> tuple[ConditionSpan, ...]:
        """Return the spans by start time. Call it once, after the last frame."""
        spans = []
        start_seconds = {}
        for event in (*self._events, *self._tracker.flush()):
            if event.state == "start":
                start_seconds[event.condition] = event.seconds
            else:
                spans.append(ConditionSpan(start_seconds.pop(event.condition), event.seconds, event.condition))
        spans += [ConditionSpan(start, self._end_seconds, condition) for condition, start in start_seconds.items()]
        return tuple(sorted(spans))


def has_gate(restorer: Restorer) -> bool:
    """Return whether `restorer` compares each image's degradation score with a threshold."""
    return restorer.threshold is not None and not restorer.families


def is_rejected_by_planner(restorer: Restorer, score: float | None) -> bool:
    """Return whether an unrestored image with this `score` reached the threshold, so that its plan was empty."""
    return restorer.method == "fast" and has_gate(restorer) and (score or 0) >= (restorer.threshold or 0)


def format_skip_reason(restorer: Restorer, score: float | None, conditions: Iterable[str]) -> str:
    """Return the reason that `restorer` did not change a file with this maximum `score` and these `conditions`."""
    if is_rejected_by_planner(restorer, score):
        names = ", ".join(dict.fromkeys(conditions)) or "no condition identified"
        return f"degraded ({names}), but no expert is expected to help"
    if has_gate(restorer) and (score or 0) < (restorer.threshold or 0):
        return f"below the threshold {restorer.threshold:g}"
    return f"the method '{restorer.method}' changed no pixel"
