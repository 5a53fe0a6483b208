"""The interface of the tasks whose metrics are means over classes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from fdd.evaluation.tasks.task import Task
from fdd.media.image import Array


class ClassScores(NamedTuple):
    """One class's labeled boxes or pixels, the number of images that have them, and its value of each metric."""

    instance_count: int
    image_count: int
    metric_values: Mapping[str, float]


@runtime_checkable
class PerClassTask(Task, Protocol):
    """Detection and segmentation."""

    class_indices: frozenset[int] | None  # the classes that the metrics cover; None for all

    def compute_class_scores(self, statistics: Sequence[Any]) -> dict[int, ClassScores]:
        """Return the scores, by class index, of the classes in the primary metric's mean. That metric is first."""


def compute_percentage(numerator: Array, denominator: Array) -> Array:
    """Return the ratio of two counts in percent, and 0 where both are 0."""
    return 100 * numerator / denominator.clip(min=1)
