"""The names of the conditions, and the status that they imply."""

from collections.abc import Collection, Iterable
from enum import IntEnum

from fdd.errors import SettingError
from fdd.fast.conditions import CONDITIONS as LEARNED_CONDITIONS

ALL_CONDITIONS = (*LEARNED_CONDITIONS, "no_signal", "frozen", "moved", "corrupt", "disconnected")
FAILURE_CONDITIONS = frozenset({"no_signal", "frozen", "moved", "lens_obstruction", "disconnected"})


class Status(IntEnum):
    """A source's health, in order of severity. The value is that of the `fdd_camera_status` metric."""

    OK = 0
    DEGRADED = 1
    FAILED = 2

    def __str__(self) -> str:
        return self.name.lower()


def get_status(conditions: Collection[str]) -> Status:
    """Return the status of a source with these conditions.

    >>> str(get_status(["fog"])), str(get_status(["fog", "frozen"]))
    ('degraded', 'failed')
    """
    if FAILURE_CONDITIONS.intersection(conditions):
        return Status.FAILED
    return Status.DEGRADED if conditions else Status.OK


def sort_conditions(conditions: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct conditions, those that fail a source first."""
    return tuple(sorted(set(conditions), key=lambda name: (name not in FAILURE_CONDITIONS, ALL_CONDITIONS.index(name))))


def parse_conditions(names: Iterable[str]) -> frozenset[str]:
    """Return `names` as a set. Raises `SettingError` for a name that is not a condition."""
    conditions = frozenset(names)
    if unknown := sorted(conditions.difference(ALL_CONDITIONS)):
        raise SettingError(f"unknown condition {unknown[0]!r}; expected one of {', '.join(ALL_CONDITIONS)}")
    return conditions
