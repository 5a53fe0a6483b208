"""report.html of `fdd inspect`: one file, with no scripts and no external resources."""

import base64
import io
import math
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fdd.errors import import_optional
from fdd.media.image import Array
from fdd.monitoring.conditions import Status, get_status
from fdd.monitoring.inspection import FrameRecord, Preview, SourceResult
from fdd.monitoring.tables import format_score

PREVIEW_SIZE = 640
MAX_TIMELINE_BARS = 300


class Span(NamedTuple):
    """A time range on a timeline, in seconds."""

    start: float
    end: float


def create_preview(restore: Callable[[Array], Array], frame: FrameRecord, pixels: Array) -> Preview:
    """Restore the uint8 (H, W, 3) `pixels` at full resolution, and encode both versions for the report."""
    restored = restore(pixels)
    restored_url = None if np.array_equal(restored, pixels) else _encode_data_url(restored)
    return Preview(frame, before=_encode_data_url(pixels), after=restored_url)


def render_report(results: Sequence[SourceResult]) -> str:
    """Return the page for `results`, in their order."""
    jinja = import_optional("jinja2", "monitor")
    environment = jinja.Environment(autoescape=True, undefined=jinja.StrictUndefined, trim_blocks=True)
    counts = Counter(result.status for result in results)
    return environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8")).render(
        results=results,
        status_counts=[(status, counts[status]) for status in reversed(Status)],
        compute_duration=_compute_duration,
        compute_score_bars=_compute_score_bars,
        compute_spans=_compute_spans,
        format_score=format_score,
        format_time=lambda seconds: str(timedelta(seconds=round(seconds))),
        get_status=get_status,
    )


def _compute_duration(result: SourceResult) -> float:
    """Return the last sample's time plus the mean interval, so that the last sample has a width."""
    last_seconds, count = result.frames[-1].seconds, len(result.frames)
    return last_seconds * count / (count - 1) if last_seconds else 1.0


def _compute_score_bars(result: SourceResult) -> list[tuple[Span, float]]:
    """Return up to MAX_TIMELINE_BARS consecutive ranges, each with the maximum degradation score in it."""
    frames = result.frames
    group_size = math.ceil(len(frames) / MAX_TIMELINE_BARS)
    groups = [frames[index : index + group_size] for index in range(0, len(frames), group_size)]
    ends = [*(group[0].seconds for group in groups[1:]), _compute_duration(result)]
    return [
        (Span(group[0].seconds, end), max(frame.degradation_score or 0.0 for frame in group))
        for group, end in zip(groups, ends, strict=True)
    ]


def _compute_spans(result: SourceResult, condition: str) -> list[Span]:
    """Return the ranges in which `condition` was active. Its events alternate between start and end."""
    times = [*(event.seconds for event in result.events if event.condition == condition), _compute_duration(result)]
    return [Span(*pair) for pair in zip(times[::2], times[1::2], strict=False)]


def _encode_data_url(pixels: Array) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail((PREVIEW_SIZE, PREVIEW_SIZE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
