"""report.html: a single file, with no scripts and no external resources."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path

from fdd.errors import import_optional
from fdd.evaluation.corruptions import Condition
from fdd.evaluation.report.class_tables import build_class_tables
from fdd.evaluation.report.examples import Gallery
from fdd.evaluation.report.previews import HIGH_BAND_GAIN
from fdd.evaluation.report.summary import METRIC_NAMES, format_change_rows, format_condition, format_summary
from fdd.evaluation.results import MEAN, RESAMPLE_COUNT, Results


def render_report(
    results: Results, load_previews: Callable[[str, Condition], Mapping[str, str]], galleries: Sequence[Gallery]
) -> str:
    """Render the template. `load_previews(method, condition)` returns the first image's previews by name."""
    jinja = import_optional("jinja2", "evaluate")
    environment = jinja.Environment(autoescape=True, undefined=jinja.StrictUndefined, trim_blocks=True)
    chart_conditions = [*results.conditions, MEAN] if len(results.conditions) > 2 else results.conditions
    if results.primary_metric == "psnr" and results.means:
        # The PSNR of a clean image is the maximum, so its bar would dominate the chart's scale.
        chart_conditions = chart_conditions[1:]
    gains = {
        method: [(condition, results.row(method, *condition)) for condition in chart_conditions]
        for method in results.methods[1:]
    }
    values = [value for rows in gains.values() for _, row in rows for value in (row.gain, row.gain_low, row.gain_high)]
    axis_min, axis_max = min([*values, 0]) - 0.5, max([*values, 0]) + 0.5
    overall_rows = results.means or results.rows
    # Each corruption is shown at its highest severity only.
    preview_conditions = {condition.corruption: condition for condition in results.conditions}.values()
    first_image_previews = [
        (condition, {method: load_previews(method, condition) for method in results.methods})
        for condition in preview_conditions
    ]
    return environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        results=results,
        metadata=results.metadata,
        summary=format_summary(results),
        gains=gains,
        scale_to_axis=lambda gain: round(100 * (gain - axis_min) / (axis_max - axis_min), 2),
        overall_rows=overall_rows,
        metrics=list(dict.fromkeys(row.metric for row in overall_rows)),
        first_image_previews=first_image_previews,
        metric_names=METRIC_NAMES,
        format_condition=partial(format_condition, is_input_degraded=results.is_input_degraded),
        changes=format_change_rows(results),
        comparisons=[(other, results.compare(method, other)) for method, other in combinations(results.ranking, 2)],
        class_tables=build_class_tables(results),
        galleries=galleries,
        resample_count=RESAMPLE_COUNT,
        high_band_gain=HIGH_BAND_GAIN,
    )
