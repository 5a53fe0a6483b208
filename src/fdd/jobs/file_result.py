"""The result of processing one file."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self


class FileStatus(StrEnum):
    """The state of a processed file. The values are printed in the summary."""

    RESTORED = "restored"
    CORRUPTED = "corrupted"
    UNCHANGED = "unchanged"
    FAILED = "failed"
    COPIED = "copied as data"
    UP_TO_DATE = "up to date"


class ConditionSpan(NamedTuple):
    """An interval in which a video shows a condition, in seconds since its first frame."""

    start_seconds: float
    end_seconds: float
    condition: str


@dataclass
class FileResult:
    """`detail` is the reason that the file failed or is unchanged or, if `plan` is empty, what was restored."""

    input_path: Path
    status: FileStatus
    detail: str = ""
    degradation_score: float | None = None  # the maximum over the frames; None without a gate
    plan: tuple[tuple[str, float], ...] = ()  # the family and strength of each expert that ran
    is_map: bool = False
    assumed_bit_depth: int | None = None  # estimated from 16-bit samples, if the file declares none
    omitted_features: tuple[str, ...] = ()  # present in the input and absent from the output
    spans: tuple[ConditionSpan, ...] = ()
    is_unrestorable: bool = False  # degraded but unchanged, because no expert is expected to help

    @classmethod
    def from_error(cls, input_path: Path, error: Exception) -> Self:
        """Return the result for a file whose processing raised `error`."""
        return cls(input_path, FileStatus.FAILED, format_error(error).removeprefix(f"{input_path}: "))


def format_error(error: Exception) -> str:
    """Format `error` as one line. For an `OSError`, that is the file name and the cause.

    >>> format_error(OSError(28, "No space left on device", "out/0.png"))
    'out/0.png: No space left on device'
    """
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
