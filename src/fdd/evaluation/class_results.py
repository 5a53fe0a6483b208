"""Results by class: the rows of classes.csv, `--class`, and finding a rare class that dominates a change."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from fdd.errors import SettingError
from fdd.evaluation.corruptions import Condition
from fdd.evaluation.data.text import ClassNames
from fdd.evaluation.spreadsheet import format_csv
from fdd.evaluation.store import STATISTICS_FIELD
from fdd.evaluation.tasks.per_class import ClassScores, PerClassTask

CSV_COLUMNS = ("method", "corruption", "severity", "class", "instances", "images", "metric", "before", "after", "gain")
# A class is rare with at most this fraction of the most frequent class's instances, or with fewer than this count.
RARE_FRACTION, RARE_INSTANCE_COUNT = 0.25, 10
MIN_REPORTED_GAIN = 0.5


class ClassRow(NamedTuple):
    """One class's value of a metric with the method `none` and with another. None where it is not in the mean."""

    name: str
    instance_count: int
    image_count: int
    metric: str
    before: float | None
    after: float | None

    @property
    def gain(self) -> float | None:
        """`after` minus `before`."""
        return None if self.before is None or self.after is None else self.after - self.before


class DominantClass(NamedTuple):
    """A rare class without which the primary metric's `gain` would be `remaining_gain`, less than half of it."""

    row: ClassRow
    gain: float
    remaining_gain: float


@dataclass(frozen=True)
class ClassResults:
    """`scores` is by method and condition, and then by class index. `unit` is what the instance counts count."""

    scores: Mapping[tuple[str, Condition], Mapping[int, ClassScores]]
    names: Mapping[int, str]
    unit: str

    def find_dominant_class(self, method: str, conditions: Sequence[Condition]) -> DominantClass | None:
        """Return the rare class that accounts for more than half of the change by `method`, if there is one."""
        rows = {index: rows[0] for index, rows in self.build_rows(method, conditions).items()}
        if len(rows) < 2 or abs(gain := self._compute_gain(method, conditions)) < MIN_REPORTED_GAIN:
            return None
        max_count = max(row.instance_count for row in rows.values())
        candidates = [
            DominantClass(row, gain, self._compute_gain(method, conditions, excluded_index=index))
            for index, row in rows.items()
            if row.instance_count <= RARE_FRACTION * max_count
            or row.instance_count < min(RARE_INSTANCE_COUNT, max_count)
        ]
        dominant = min(candidates, key=lambda candidate: candidate.remaining_gain / gain, default=None)
        return dominant if dominant and dominant.remaining_gain / gain < 0.5 else None

    def to_csv(self) -> str:
        """Return the text of classes.csv."""
        return format_csv(
            CSV_COLUMNS,
            (
                (method, *condition, *row, row.gain)
                for method, condition in self.scores
                for rows in self.build_rows(method, [condition]).values()
                for row in rows
            ),
        )

    def build_rows(self, method: str, conditions: Sequence[Condition]) -> dict[int, list[ClassRow]]:
        """Return, by class index, a row for each metric, averaged over `conditions`."""
        before, after = ([self.scores[name, condition] for condition in conditions] for name in ("none", method))
        classes = {index: scores for table in (*before, *after) for index, scores in table.items()}
        return {
            index: [
                ClassRow(
                    name=_get_name(index, self.names),
                    instance_count=scores.instance_count,
                    image_count=scores.image_count,
                    metric=metric,
                    before=_average_metric(before, index, metric),
                    after=_average_metric(after, index, metric),
                )
                for metric in scores.metric_values
            ]
            for index, scores in sorted(classes.items())
        }

    def _compute_gain(self, method: str, conditions: Sequence[Condition], excluded_index: int | None = None) -> float:
        def compute_mean(table: Mapping[int, ClassScores]) -> float:
            values = [
                next(iter(scores.metric_values.values())) for index, scores in table.items() if index != excluded_index
            ]
            return fmean(values or [0])

        return fmean(
            compute_mean(self.scores[method, condition]) - compute_mean(self.scores["none", condition])
            for condition in conditions
        )


def compute_class_results(
    get_records: Callable[[str, Condition], Sequence[Mapping[str, Any]]],
    methods: Sequence[str],
    conditions: Sequence[Condition],
    task: PerClassTask,
    names: Mapping[int, str],
) -> ClassResults:
    """Score each class. `get_records(method, condition)` returns the images' records; `names` is by class index."""
    scores = {
        (method, condition): task.compute_class_scores(
            [record[STATISTICS_FIELD] for record in get_records(method, condition)]
        )
        for method in methods
        for condition in conditions
    }
    return ClassResults(scores, names, "instance" if task.name == "detection" else "pixel")


def resolve_class_indices(
    requested_names: Sequence[str], names: Mapping[int, str], labeled_indices: frozenset[int] | None
) -> frozenset[int]:
    """Return the index of each of `requested_names`, which are names or indices of classes that occur in the labels."""
    lookup = ClassNames(list(names.values()))
    indices = set()
    for name in requested_names:
        if name in lookup:
            index = list(names)[lookup.get_index(name, "--class")]
        elif (digits := name.removeprefix("class").strip()).isdecimal():
            index = int(digits)
        else:
            choices = [_get_name(index, names) for index in sorted(labeled_indices or names)]
            raise SettingError(f"--class '{name}' is not a class name or index; choose from {', '.join(choices)}")
        if labeled_indices is not None and index not in labeled_indices:
            raise SettingError(f"--class '{name}' has no labeled instance in the scored images")
        indices.add(index)
    return frozenset(indices)


def _get_name(index: int, names: Mapping[int, str]) -> str:
    return names.get(index) or f"class {index}"


def _average_metric(tables: Sequence[Mapping[int, ClassScores]], index: int, metric: str) -> float | None:
    values = [
        table[index].metric_values[metric]
        for table in tables
        if index in table and metric in table[index].metric_values
    ]
    return fmean(values) if values else None
