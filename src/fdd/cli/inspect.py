"""`fdd inspect`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from rich.console import Console
from typer import Argument, Exit, Option

from fdd.cli import options
from fdd.runtime.progress import make_progress_bar

PIPED_TABLE_WIDTH = 10_000  # keeps each source on one line


def inspect(
    inputs: Annotated[list[Path], Argument(help="Images, videos, or directories, which are searched recursively.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A directory to write sources.csv, frames.csv, events.jsonl and report.html to."),
    ] = None,
    interval: options.Interval = 1.0,
    keyframes: Annotated[
        bool, Option("--keyframes", help="Decode only keyframes: faster, but misses errors in other frames.")
    ] = False,
    ignore: options.IgnoredConditions = None,
    fail_on: Annotated[
        Literal["degraded", "failed"] | None,
        Option(help="Exit with status 1 if a source has this status or a worse one."),
    ] = None,
    weights: options.Weights = None,
    device: options.Device = "auto",
    overwrite: options.OverwriteReports = False,
    ray: options.Ray = None,
) -> None:
    """Report which camera recordings are degraded or failed, and their conditions.

    Each video, and each directory of images, is one source.
    """
    from fdd.jobs.inspect import InspectOptions, inspect_sources
    from fdd.monitoring.conditions import Status, parse_conditions
    from fdd.monitoring.sources import find_sources
    from fdd.monitoring.tables import build_source_table
    from fdd.restorer import Settings

    inspect_options = InspectOptions(
        interval=interval,
        keyframes_only=keyframes,
        ignored=parse_conditions(ignore or ()),
        output_directory=output,
        overwrite=overwrite,
    )
    sources, input_errors = find_sources(inputs)
    with make_progress_bar() as bar:
        for message in input_errors:
            bar.console.print(f"error: {message}")
        if not sources:
            raise Exit(1)
        task = bar.add_task(f"{len(sources)} sources", total=len(sources))
        settings = Settings(weights=weights, device=device)
        results = inspect_sources(
            sources,
            settings,
            inspect_options,
            ray_address=ray,
            report_progress=lambda source_count: bar.update(task, completed=source_count),
        )
        for result in results:
            for message in result.format_errors():
                bar.console.print(f"corrupt: {message}")
    console = Console()
    if not console.is_terminal:
        console.width = PIPED_TABLE_WIDTH
    console.print(build_source_table(results))
    counts = Counter(result.status for result in results)
    print(", ".join(f"{counts[status]} {status}" for status in reversed(Status)))
    if output is not None:
        print(f"report: {output / 'report.html'}")
    if input_errors or (fail_on is not None and results[0].status >= Status[fail_on.upper()]):
        raise Exit(1)
