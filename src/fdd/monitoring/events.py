"""Debouncing per-sample detections into start and end events."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

HOLD_SAMPLES = 3
# A decoder or a connection reports these itself, so they are not debounced. Keys are (condition, is_present).
IMMEDIATE_TRANSITIONS = {("corrupt", True), ("disconnected", True), ("disconnected", False)}


@dataclass(frozen=True)
class Event:
    """A condition started or ended. `seconds` is the time of the first sample that showed the change."""

    source: str
    seconds: float
    condition: str
    state: Literal["start", "end"]


class ConditionTracker:
    """The `active` conditions of one source. A change takes effect once HOLD_SAMPLES consecutive samples show it."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.active: set[str] = set()
        self._pending_seconds: dict[str, list[float]] = {}
        self._sample_count = 0

    def update(self, seconds: float, detections: Mapping[str, bool]) -> list[Event]:
        """Return the events that a sample causes. A condition absent from `detections` keeps its pending count."""
        self._sample_count += 1
        events = []
        for condition, is_present in detections.items():
            if is_present == (condition in self.active):
                self._pending_seconds.pop(condition, None)
                continue
            pending = self._pending_seconds.setdefault(condition, [])
            pending.append(seconds)
            if len(pending) >= HOLD_SAMPLES or (condition, is_present) in IMMEDIATE_TRANSITIONS:
                events.append(self._toggle_condition(condition))
        return events

    def flush(self) -> list[Event]:
        """Start the conditions that every sample showed, for a source with fewer than HOLD_SAMPLES samples."""
        held = [name for name, pending in self._pending_seconds.items() if len(pending) == self._sample_count]
        return [self._toggle_condition(condition) for condition in held]

    def _toggle_condition(self, condition: str) -> Event:
        self.active ^= {condition}
        seconds = self._pending_seconds.pop(condition)[0]
        return Event(self.source, round(seconds, 3), condition, "start" if condition in self.active else "end")
