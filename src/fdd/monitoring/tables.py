"""The terminal table, the CSV files and the event log of `fdd inspect`."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from rich import box
from rich.table import Column, Table
from rich.text import Text

from fdd.evaluation.spreadsheet import format_csv
from fdd.monitoring.conditions import Status
from fdd.monitoring.inspection import SourceResult

SOURCE_COLUMNS = ("source", "frames", "status", "conditions", "damage")
FRAME_COLUMNS = ("source", "seconds", "file", "conditions", "damage", "error")
STATUS_STYLES = {Status.OK: "green", Status.DEGRADED: "yellow", Status.FAILED: "red"}


def build_source_table(results: Sequence[SourceResult]) -> Table:
    """Return the terminal table, with one row for each source."""
    columns = (
        Column(name, justify="right" if name in ("frames", "damage") else "left", overflow="fold")
        for name in SOURCE_COLUMNS
    )
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for result in results:
        status = Text(str(result.status), STATUS_STYLES[result.status])
        conditions = ", ".join(result.conditions)
        score = format_score(result.mean_degradation_score, 2)
        table.add_row(Text(result.name), str(result.frame_count), status, conditions, score)
    return table


def format_sources_csv(results: Sequence[SourceResult]) -> str:
    """Return the content of sources.csv."""
    rows = (
        (
            result.name,
            str(result.frame_count),
            str(result.status),
            ";".join(result.conditions),
            format_score(result.mean_degradation_score),
        )
        for result in results
    )
    return format_csv(SOURCE_COLUMNS, rows)


def format_frames_csv(results: Sequence[SourceResult]) -> str:
    """Return the content of frames.csv."""
    rows = (
        (
            result.name,
            f"{frame.seconds:.3f}",
            frame.file_name,
            ";".join(frame.conditions),
            format_score(frame.degradation_score),
            frame.error,
        )
        for result in results
        for frame in result.frames
    )
    return format_csv(FRAME_COLUMNS, rows)


def format_events(results: Sequence[SourceResult]) -> str:
    """Return the content of events.jsonl."""
    return "".join(f"{json.dumps(asdict(event))}\n" for result in results for event in result.events)


def format_score(score: float | None, decimals: int = 3) -> str:
    """Return a degradation `score` with a fixed number of decimals, or an empty string for None."""
    return "" if score is None else f"{score:.{decimals}f}"
