"""The implementation of `fdd inspect`, locally or on a Ray cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fdd.errors import import_optional
from fdd.evaluation.outputs import OutputDirectory
from fdd.monitoring.detection import ConditionDetector
from fdd.monitoring.inspection import SourceResult, inspect_samples, sort_results
from fdd.monitoring.report import create_preview, render_report
from fdd.monitoring.sources import Source, read_samples
from fdd.monitoring.tables import format_events, format_frames_csv, format_sources_csv
from fdd.restorer import Settings
from fdd.runtime.cluster import map_on_cluster

OUTPUT_FORMATTERS = {
    "sources.csv": format_sources_csv,
    "frames.csv": format_frames_csv,
    "events.jsonl": format_events,
    "report.html": render_report,
}


@dataclass(frozen=True, kw_only=True)
class InspectOptions:
    """How to sample the sources, which conditions not to report, and where to write the results."""

    interval: float = 1.0
    keyframes_only: bool = False
    ignored: frozenset[str] = frozenset()
    output_directory: Path | None = None
    overwrite: bool = False


def inspect_sources(
    sources: Sequence[Source],
    settings: Settings,
    options: InspectOptions,
    *,
    ray_address: str | None = None,
    report_progress: Callable[[float], None] = lambda source_count: None,
) -> list[SourceResult]:
    """Write the output files and return the results, worst first. `report_progress` receives the sources completed."""
    outputs = None
    if options.output_directory is not None:
        import_optional("jinja2", "monitor")
        outputs = OutputDirectory(options.output_directory, OUTPUT_FORMATTERS, options.overwrite)
        options.output_directory.mkdir(parents=True, exist_ok=True)
    results: list[SourceResult] = []
    # The local worker is built in any case, so that invalid settings raise before a cluster starts.
    worker = _create_worker(settings, options, lambda fraction: report_progress(len(results) + fraction))
    if ray_address is None:
        result_iterator = worker(sources)
    else:
        create_remote_worker = partial(_create_worker, settings, options)
        result_iterator = map_on_cluster(create_remote_worker, sources, ray_address, settings.device)
    for result in result_iterator:
        results.append(result)
        report_progress(len(results))
    results = sort_results(results)
    if outputs is not None:
        for name, format_output in OUTPUT_FORMATTERS.items():
            outputs.write(name, format_output(results).encode())
    return results


def _create_worker(
    settings: Settings, options: InspectOptions, report_progress: Callable[[float], None] | None = None
) -> Callable[[Iterable[Source]], Iterator[SourceResult]]:
    restorer = settings.restorer()
    preview = None if options.output_directory is None else partial(create_preview, restorer)

    def inspect_batch(sources: Iterable[Source]) -> Iterator[SourceResult]:
        for source in sources:
            samples = read_samples(source, options.interval, options.keyframes_only)
            detector = ConditionDetector(restorer.analyze, options.ignored)
            yield inspect_samples(source.name, samples, detector, preview, report_progress)

    return inspect_batch
