"""The progress bar of every long-running command."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


def make_progress_bar() -> Progress:
    """Return a transient progress bar on standard error. Its console prints plain text, and never parses markup."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def make_tracker(bar: Progress) -> Callable[[Iterable[Any], int], Iterator[Any]]:
    """Return a function that shows a loop over `total` items as a task of `bar`, and removes the task at the end."""

    def track(items: Iterable[Any], total: int) -> Iterator[Any]:
        task = bar.add_task("working", total=total)
        yield from bar.track(items, total, task_id=task)
        bar.remove_task(task)

    return track
