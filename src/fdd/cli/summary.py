"""The progress output and the final summary of `fdd restore` and `fdd corrupt`."""

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import typer

from fdd.jobs.file_result import ConditionSpan, FileResult, FileStatus
from fdd.runtime.progress import make_progress_bar

MAX_LISTED_FILES = 20


def report_results(
    results: Iterable[FileResult], file_count: int, expected_statuses: Sequence[FileStatus], verbose: bool = False
) -> None:
    """Print progress and failures as `results` arrive, and then a summary. Exit with status 1 if a file failed.

    The summary counts the failures and the `expected_statuses` even if they did not occur.
    """
    start_time = time.perf_counter()
    summary = _Summary(expected_statuses)
    with make_progress_bar() as bar:
        for result in bar.track(results, file_count, description=f"{file_count} files"):
            name = typer.format_filename(result.input_path)
            summary.add_result(name, result)
            if result.status is FileStatus.FAILED:
                bar.console.print(f"failed: {name}: {result.detail}")
            elif verbose:
                print(f"{name}: {_format_result(result)}", *map(_format_span, result.spans), sep="\n  ")
            if result.omitted_features:
                bar.console.print(f"omitted: {name}: {', '.join(result.omitted_features)}")
    summary.print_totals(time.perf_counter() - start_time)
    summary.print_file_lists()
    if summary.status_counts[FileStatus.FAILED]:
        raise typer.Exit(1)


class _Summary:
    """Accumulates the counts of a run, and the names of the files that need the user's attention."""

    def __init__(self, expected_statuses: Sequence[FileStatus]) -> None:
        self.status_counts = Counter(dict.fromkeys([*expected_statuses, FileStatus.FAILED], 0))
        self._plan_counts: Counter[str] = Counter()
        self._scores: list[float] = []
        self._map_names: list[str] = []
        self._unrestorable_names: list[str] = []
        self._names_by_bit_depth: dict[int, list[str]] = defaultdict(list)

    def add_result(self, name: str, result: FileResult) -> None:
        self.status_counts[result.status] += 1
        if result.degradation_score is not None:
            self._scores.append(result.degradation_score)
        if result.is_map:
            self._map_names.append(name)
        if result.is_unrestorable:
            self._unrestorable_names.append(name)
        if result.assumed_bit_depth:
            self._names_by_bit_depth[result.assumed_bit_depth].append(name)
        if result.status is FileStatus.RESTORED and (result.plan or result.detail):
            self._plan_counts[" + ".join(family for family, _ in result.plan) or result.detail] += 1

    def print_totals(self, seconds: float) -> None:
        print(", ".join(f"{count} {status}" for status, count in self.status_counts.items()), f"in {seconds:.1f} s")
        parts = []
        if self._scores:
            median, highest = _format_score(statistics.median(self._scores)), _format_score(max(self._scores))
            parts.append(f"damage: median {median}, highest {highest}")
        parts += [f"{count} {plan}" for plan, count in self._plan_counts.most_common()]
        if parts:
            print("; ".join(parts))

    def print_file_lists(self) -> None:
        _print_file_list(
            "degraded, but unchanged (--family NAME forces an expert, and `fdd adapt` fits one to your camera):",
            self._unrestorable_names,
        )
        _print_file_list("copied as label or depth maps (--force processes them as images):", self._map_names)
        for bit_depth, names in sorted(self._names_by_bit_depth.items()):
            _print_file_list(f"assumed to be {bit_depth}-bit, from their values (--bit-depth overrides that):", names)


def _print_file_list(heading: str, names: Sequence[str]) -> None:
    if not names:
        return
    print(heading, *names[:MAX_LISTED_FILES], sep="\n  ")
    if len(names) > MAX_LISTED_FILES:
        print(f"  and {len(names) - MAX_LISTED_FILES} more")


def _format_score(score: float) -> str:
    """Round down, so that a score below the threshold is never printed as equal to it."""
    return f"{math.floor(100 * score) / 100:.2f}"


def _format_span(span: ConditionSpan) -> str:
    return f"{span.start_seconds:.2f} s to {span.end_seconds:.2f} s: {span.condition}"


def _format_result(result: FileResult) -> str:
    text = str(result.status)
    if result.degradation_score is not None:
        text += f", damage {_format_score(result.degradation_score)}"
    if result.plan:
        return f"{text}: " + ", then ".join(f"{family} at {strength:.0%}" for family, strength in result.plan)
    if result.detail:
        return f"{text}: {result.detail}"
    return f"{text}: a label or depth map" if result.is_map else text
