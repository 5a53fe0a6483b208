"""Selection of the report's example images: those with the largest gains and losses under the best method."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fdd.evaluation.corruptions import CLEAN, Condition
from fdd.evaluation.records import Records
from fdd.evaluation.results import Results
from fdd.evaluation.store import STATISTICS_FIELD
from fdd.media.image import Array

EXAMPLES_PER_GALLERY = 3
MIN_SCORE_CHANGE = 0.05  # the smallest that is visible at one decimal


class Example(NamedTuple):
    """One image. `scores` and `previews` are pairs: without restoration, and with the method."""

    name: str
    condition: Condition
    scores: tuple[float, float]
    previews: tuple[Mapping[str, str], Mapping[str, str]]


class Gallery(NamedTuple):
    """The examples of one method. `metric` is the name of their scores."""

    title: str
    method: str
    metric: str
    examples: Sequence[Example]


def build_galleries(results: Results, records: Records) -> list[Gallery]:
    """Return the best method's galleries. Without ground truth, each method gets one of its most changed images."""
    task = records.scorer.loaded.task
    metric = task.image_metric if task else "PSNR"
    if results.changes:
        methods = results.methods[1:]
        conditions = [CLEAN]
        signs_by_title = {"Most changed": -1}
        metric = f"agreement ({metric})"
    else:
        methods = results.ranking[:1]
        # The PSNR of a clean image is always the maximum.
        conditions = [condition for condition in results.conditions if task or condition != CLEAN]
        signs_by_title = {"Most helped": 1, "Most harmed": -1}
    scores = {method: _compute_image_scores(records, method, conditions) for method in methods}
    return [
        Gallery(title, method, metric, _select_examples(records, method, conditions, scores[method], sign))
        for method in methods
        for title, sign in signs_by_title.items()
    ]


def _compute_image_scores(records: Records, method: str, conditions: Sequence[Condition]) -> Array:
    """Return (2, conditions, images) scores: without `method`, and with it."""
    task = records.scorer.loaded.task

    def compute_score(record: Mapping[str, Any]) -> float:
        return task.compute_image_score(record[STATISTICS_FIELD]) if task else record["psnr"]

    return np.array(
        [
            [list(map(compute_score, records.get_records(name, condition))) for condition in conditions]
            for name in ("none", method)
        ]
    )


def _select_examples(
    records: Records, method: str, conditions: Sequence[Condition], scores: Array, sign: int
) -> list[Example]:
    """Return the images with the largest score change of this `sign`, each under the condition of that change."""
    changes = sign * (scores[1] - scores[0])
    examples = []
    for index in np.argsort(-changes.max(0), kind="stable")[:EXAMPLES_PER_GALLERY].tolist():
        row = int(changes[:, index].argmax())
        if changes[row, index] >= MIN_SCORE_CHANGE:
            condition = conditions[row]
            before, after = scores[:, row, index].tolist()
            previews = records.load_previews("none", condition, index), records.load_previews(method, condition, index)
            examples.append(Example(records.samples[index].name, condition, (before, after), previews))
    return examples
