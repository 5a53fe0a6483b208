"""Aggregation of per-image scores into metrics, with a paired bootstrap interval for every gain."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, fields
from typing import Any

import numpy as np

from fdd.evaluation.class_results import ClassResults
from fdd.evaluation.corruptions import CLEAN, Condition
from fdd.evaluation.spreadsheet import format_csv
from fdd.evaluation.store import STATISTICS_FIELD
from fdd.evaluation.tasks.task import Task, compute_weighted_means
from fdd.media.image import Array

RESAMPLE_COUNT = 400
MEAN = Condition("mean", 0)
LOWER_IS_BETTER = ("absrel", "seconds")


@dataclass(frozen=True)
class Row:
    """One line of results.csv. `gain` is `value` minus that of `none`, with its 95% interval over the images."""

    method: str
    corruption: str
    severity: int
    metric: str
    value: float
    gain: float
    gain_low: float
    gain_high: float
    images: int

    @property
    def is_loss(self) -> bool:
        """Whether the method is worse than `none` by a margin that is visible at one decimal."""
        return (-self.gain if self.metric in LOWER_IS_BETTER else self.gain) <= -0.05


@dataclass(frozen=True)
class ChangeMetrics:
    """The effect of a method on images that have neither labels nor clean references."""

    altered_percent: float  # of the images
    prediction_change_percent: float | None  # the mean disagreement with the prediction on the input
    distance: float | None  # of the model's feature statistics from those of its training data


@dataclass(frozen=True)
class Results:
    """All metrics of a run. `means` are over its degraded conditions, and `facts` is the run's metadata.

    If `is_input_degraded`, the condition "clean" is the unmodified input. If that also has no labels, the scores only
    measure how much a method changes, not whether it helps, and `changes` is set.
    """

    rows: Sequence[Row]
    means: Sequence[Row]
    primary_metric: str
    resampled: Mapping[tuple[str, Condition], Mapping[str, Array]] = field(repr=False, compare=False)
    metadata: Mapping[str, str] = field(default_factory=dict)
    method_descriptions: Mapping[str, str] = field(default_factory=dict)  # by method name
    is_input_degraded: bool = False
    changes: Mapping[str, ChangeMetrics] = field(default_factory=dict)
    classes: ClassResults | None = field(default=None, repr=False)  # for detection and segmentation

    @property
    def methods(self) -> list[str]:
        """The method names, `none` first."""
        return list(dict.fromkeys(row.method for row in self.rows))

    @property
    def conditions(self) -> list[Condition]:
        """The scored conditions, the clean one first."""
        return list(dict.fromkeys(Condition(row.corruption, row.severity) for row in self.rows))

    @property
    def overall(self) -> Condition:
        """The condition that ranks methods: the mean over the degraded conditions, or else the unmodified input."""
        return MEAN if self.means else CLEAN

    @property
    def overall_conditions(self) -> list[Condition]:
        """The conditions that `overall` averages."""
        return [condition for condition in self.conditions if condition != CLEAN] or [CLEAN]

    @property
    def ranking(self) -> list[str]:
        """The methods other than `none`, in descending order of overall gain."""
        return sorted(self.methods[1:], key=lambda method: -self.row(method, *self.overall).gain)

    def row(self, method: str, corruption: str = "mean", severity: int | None = None, metric: str | None = None) -> Row:
        """Return one row: by default the primary metric, averaged over the degraded conditions."""
        key = (method, corruption, metric or self.primary_metric)
        for row in (*self.rows, *self.means):
            if (row.method, row.corruption, row.metric) == key and severity in (None, row.severity):
                return row
        raise KeyError(key)

    def compare(
        self,
        method: str,
        other: str,
        corruption: str | None = None,
        severity: int | None = None,
        metric: str | None = None,
    ) -> Row:
        """Return the row of `method` with its gain over `other` and the paired interval. By default, overall."""
        row = self.row(method, corruption or self.overall.corruption, severity, metric)
        condition = Condition(row.corruption, row.severity)
        values, baseline = (self.resampled[name, condition][row.metric] for name in (method, other))
        return _make_row(method, condition, row.metric, values, baseline, row.images)

    def won_back(self, method: str) -> float | None:
        """Return the recovery ratio, (restored - degraded) / (clean - degraded), or None if it is undefined."""
        if not self.means or CLEAN not in self.conditions or self.primary_metric == "psnr":
            return None
        clean_drop = self.row("none", "clean").value - self.row("none").value
        return self.row(method).gain / clean_drop if clean_drop > 0 else None

    def to_csv(self) -> str:
        """Return the text of results.csv."""
        return format_csv((column.name for column in fields(Row)), map(astuple, self.rows))


def aggregate_results(
    get_records: Callable[[str, Condition], Sequence[Mapping[str, Any]]],
    methods: Sequence[str],
    conditions: Sequence[Condition],
    image_count: int,
    task: Task | None,
) -> Results:
    """Compute every metric on the same bootstrap resamples. `get_records` returns one record per image."""
    resamples = np.random.default_rng(0).multinomial(image_count, np.full(image_count, 1 / image_count), RESAMPLE_COUNT)
    weights = np.vstack([np.ones(image_count), resamples])
    resampled = {
        (method, condition): _compute_metrics(get_records(method, condition), weights, task)
        for method in methods
        for condition in conditions
    }
    if degraded_conditions := [condition for condition in conditions if condition != CLEAN]:
        for method in methods:
            cells = [resampled[method, condition] for condition in degraded_conditions]
            resampled[method, MEAN] = {metric: np.mean([cell[metric] for cell in cells], 0) for metric in cells[0]}
    rows = [
        _make_row(method, condition, metric, values, resampled["none", condition][metric], image_count)
        for (method, condition), metrics in resampled.items()
        for metric, values in metrics.items()
    ]
    return Results(
        rows=[row for row in rows if row.corruption != MEAN.corruption],
        means=[row for row in rows if row.corruption == MEAN.corruption],
        primary_metric=task.primary_metric if task else "psnr",
        resampled=resampled,
    )


def _make_row(method: str, condition: Condition, metric: str, values: Array, baseline: Array, image_count: int) -> Row:
    """Index 0 of `values` and `baseline` is the metric on the dataset, and the rest are on its bootstrap resamples."""
    gains = values - baseline
    gain_low, gain_high = np.percentile(gains[1:], (2.5, 97.5)).tolist()
    return Row(
        method=method,
        corruption=condition.corruption,
        severity=condition.severity,
        metric=metric,
        value=float(values[0]),
        gain=float(gains[0]),
        gain_low=gain_low,
        gain_high=gain_high,
        images=image_count,
    )


def _compute_metrics(records: Sequence[Mapping[str, Any]], weights: Array, task: Task | None) -> dict[str, Array]:
    names = [name for name in ("psnr", "ssim", "seconds") if name in records[0]]
    image_metrics = compute_weighted_means(names, [[record[name] for name in names] for record in records], weights)
    task_metrics = task.compute_metrics([record[STATISTICS_FIELD] for record in records], weights) if task else {}
    return task_metrics | image_metrics
