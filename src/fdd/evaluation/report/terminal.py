"""The table that `fdd evaluate` prints."""

from rich import box
from rich.table import Table
from rich.text import Text

from fdd.evaluation.corruptions import Condition
from fdd.evaluation.report.summary import METRIC_NAMES, format_change_rows, format_condition
from fdd.evaluation.results import MEAN, Results


def make_results_table(results: Results) -> Table:
    """Tabulate the primary metric under each condition, with each method's gain, and mark every loss.

    Detection also has AP under each condition, and overall precision and recall. For degraded images without labels,
    the table shows what each method changed.
    """
    is_detection = results.primary_metric == "ap50"
    table = Table("" if results.changes or is_detection else METRIC_NAMES[results.primary_metric], box=box.SIMPLE_HEAD)
    for method in results.methods:
        table.add_column(Text(method), justify="right")
    for name, cells in format_change_rows(results).items():
        table.add_row(name, *cells)
    conditions = [*results.conditions, MEAN] if len(results.conditions) > 2 else results.conditions
    if results.changes:
        conditions = []
    for condition in conditions:
        name = format_condition(condition, results.is_input_degraded)
        metrics = [results.primary_metric]
        if is_detection:
            metrics += ["ap", "precision", "recall"] if condition == conditions[-1] else ["ap"]
        for metric in metrics:
            title = f"{name}: {METRIC_NAMES[metric]}" if is_detection else name
            table.add_row(title, *_format_cells(results, condition, metric), style="bold" if condition == MEAN else "")
    seconds = (results.row(method, *results.overall, "seconds").value for method in results.methods)
    table.add_row(METRIC_NAMES["seconds"], *(f"{value:.3f}" for value in seconds))
    return table


def _format_cells(results: Results, condition: Condition, metric: str) -> list[Text]:
    cells = []
    for row in (results.row(method, *condition, metric) for method in results.methods):
        text = f"{row.value:.1f}" if row.method == "none" else f"{row.value:.1f} ({row.gain:+5.1f})"
        cells.append(Text(f"loss {text}", "red") if row.is_loss else Text(text))
    return cells
