"""Object detection, scored as COCO does. Predictions and labels are both `Boxes`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from fdd.evaluation.tasks.per_class import ClassScores, compute_percentage
from fdd.evaluation.tasks.task import get_class_color, get_class_name
from fdd.media.image import Array
from fdd.task_models.boxes import Boxes, compute_iou

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
MAX_DETECTIONS_PER_CLASS = 100
DEFAULT_CONFIDENCE = 0.5
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = 0, 1, -1
# The `scores` of a label hold each object's status: scored, marked as difficult in VOC, or a COCO crowd region.
COUNTED, DIFFICULT, CROWD = 1, 0, -1


class _ClassStatistics(NamedTuple):
    """One class under R weightings of the images. Each array is (R,), and `average_precisions` is (R, thresholds)."""

    image_count: int
    object_count: Array
    average_precisions: Array
    true_positives: Array  # at the confidence threshold and an IoU of 0.5
    false_positives: Array


class Detection:
    """AP50, AP over IoUs from 0.5 to 0.95, precision and recall, in percent, over the classes that the labels have.

    Precision and recall count the detections that score `confidence` or more, at an IoU of 0.5.
    """

    name = "detection"
    primary_metric = "ap50"
    image_metric = "F1"
    class_indices: frozenset[int] | None = None

    def __init__(self, confidence: float = DEFAULT_CONFIDENCE) -> None:
        self.confidence = confidence

    def compute_statistics(self, prediction: Boxes, label: Boxes) -> list[list[Any]]:
        """Return a row for each class: its index, its object count, the detection scores, and their outcomes by IoU."""
        ranked = prediction.select(np.argsort(-prediction.scores, kind="stable"))
        rows = []
        for index in np.union1d(ranked.classes, label.classes).astype(int).tolist():
            detections = ranked.select(np.flatnonzero(ranked.classes == index)[:MAX_DETECTIONS_PER_CLASS])
            objects = label.select(label.classes == index)
            object_count = int((objects.scores == COUNTED).sum())
            outcomes = _match_detections(detections, objects)
            rows.append([index, object_count, detections.scores.tolist(), outcomes.tolist()])
        return rows

    def compute_metrics(self, statistics: Sequence[list[list[Any]]], weights: Array) -> dict[str, Array]:
        return _combine_classes(list(self._aggregate_by_class(statistics, weights).values()), len(weights))

    def compute_class_scores(self, statistics: Sequence[list[list[Any]]]) -> dict[int, ClassScores]:
        return {
            index: ClassScores(
                int(aggregate.object_count[0]),
                aggregate.image_count,
                {metric: float(values[0]) for metric, values in _combine_classes([aggregate], 1).items()},
            )
            for index, aggregate in self._aggregate_by_class(statistics, np.ones((1, len(statistics)))).items()
        }

    def compute_image_score(self, statistics: list[list[Any]]) -> float:
        """Compute the F1 score of the detections that reach `confidence`, at an IoU of 0.5."""
        rows = self._select_rows(statistics)
        confident = [
            outcome[0]
            for _, _, scores, outcomes in rows
            for score, outcome in zip(scores, outcomes, strict=True)
            if self._is_confident(score) and outcome[0] != IGNORED
        ]
        total = len(confident) + sum(object_count for _, object_count, _, _ in rows)
        return 200 * confident.count(TRUE_POSITIVE) / total if total else 100.0

    def convert_to_label(self, prediction: Boxes, size: tuple[int, int]) -> Boxes:
        confident = prediction.select(self._is_confident(prediction.scores))
        return confident._replace(scores=np.full(len(confident.scores), COUNTED))

    def draw_prediction(self, prediction: Boxes, image: Image.Image, names: Sequence[str]) -> Image.Image:
        canvas = ImageDraw.Draw(image)
        for corners, index, _ in zip(*prediction.select(self._is_confident(prediction.scores)), strict=True):
            left, top, right, bottom = corners * np.tile(image.size, 2)
            canvas.rectangle((left, top, max(left, right), max(top, bottom)), outline=get_class_color(index), width=2)
            canvas.text((left + 3, top + 1), get_class_name(index, names), "white", stroke_width=1, stroke_fill="black")
        return image

    def _is_confident(self, scores: Array | float) -> Array:
        """Compare in float32, in which a model's score of 0.9 equals `--confidence 0.9`."""
        return np.asarray(scores, np.float32) >= np.float32(self.confidence)

    def _select_rows(self, rows: list[list[Any]]) -> list[list[Any]]:
        return [row for row in rows if self.class_indices is None or row[0] in self.class_indices]

    def _aggregate_by_class(self, statistics: Sequence[list[list[Any]]], weights: Array) -> dict[int, _ClassStatistics]:
        """Return the statistics of each selected class that has a labeled object, by class index."""
        by_class = defaultdict(list)
        for image_index, rows in enumerate(statistics):
            for class_index, *fields in self._select_rows(rows):
                by_class[class_index].append((image_index, *fields))
        aggregates = {}
        for class_index, entries in by_class.items():
            image_indices, object_counts, scores, outcomes = zip(*entries, strict=True)
            if not any(object_counts):
                continue
            object_count = weights[:, image_indices] @ np.array(object_counts)
            all_scores = np.concatenate(scores)
            order = np.argsort(-all_scores, kind="stable")
            detection_images = np.repeat(image_indices, list(map(len, scores)))[order]
            ranked = np.array(list(chain.from_iterable(outcomes))).reshape(-1, len(IOU_THRESHOLDS))[order]
            average_precisions = np.zeros((len(weights), len(IOU_THRESHOLDS)))
            for row in np.flatnonzero(object_count):
                average_precisions[row] = _compute_average_precisions(
                    ranked, weights[row, detection_images], object_count[row]
                )
            is_confident = self._is_confident(all_scores[order])
            true_positives, false_positives = (
                weights @ np.bincount(detection_images[is_confident & (ranked[:, 0] == outcome)], None, len(statistics))
                for outcome in (TRUE_POSITIVE, FALSE_POSITIVE)
            )
            aggregates[class_index] = _ClassStatistics(
                image_count=int(np.count_nonzero(object_counts)),
                object_count=object_count,
                average_precisions=average_precisions,
                true_positives=true_positives,
                false_positives=false_positives,
            )
        return aggregates


def _combine_classes(classes: Sequence[_ClassStatistics], weighting_count: int) -> dict[str, Array]:
    """Average AP over the `classes` that have objects, and pool their detections for precision and recall."""
    zeros = np.zeros(weighting_count)
    class_count = sum((statistics.object_count > 0 for statistics in classes), zeros)
    object_count = sum((statistics.object_count for statistics in classes), zeros)
    true_positives = sum((statistics.true_positives for statistics in classes), zeros)
    false_positives = sum((statistics.false_positives for statistics in classes), zeros)
    average_precisions = sum((statistics.average_precisions for statistics in classes), zeros[:, None])
    return {
        "ap50": compute_percentage(average_precisions[:, 0], class_count),
        "ap": compute_percentage(average_precisions.mean(1), class_count),
        "precision": compute_percentage(true_positives, true_positives + false_positives),
        "recall": compute_percentage(true_positives, object_count),
    }


def _match_detections(detections: Boxes, objects: Boxes) -> Array:
    """Return the (detections, thresholds) outcomes of greedy matching.

    Each detection is matched to the unmatched object with the highest IoU. `COUNTED` objects take precedence.
    """
    ious = compute_iou(detections.corners, objects.corners, objects.scores == CROWD)
    outcomes = np.full((len(detections.scores), len(IOU_THRESHOLDS)), FALSE_POSITIVE)
    for column, threshold in enumerate(IOU_THRESHOLDS):
        is_unmatched = np.ones(len(objects.scores), bool)
        for row in np.flatnonzero((ious >= threshold).any(1)):
            if (candidates := is_unmatched & (ious[row] >= threshold)).any():
                best = (candidates * (ious[row] + (objects.scores == COUNTED))).argmax()
                outcomes[row, column] = TRUE_POSITIVE if objects.scores[best] == COUNTED else IGNORED
                is_unmatched[best] = objects.scores[best] == CROWD
    return outcomes


def _compute_average_precisions(outcomes: Array, weights: Array, object_count: float) -> Array:
    true_positives, false_positives = (
        ((outcomes == outcome) * weights[:, None]).cumsum(0, dtype=np.float64)
        for outcome in (TRUE_POSITIVE, FALSE_POSITIVE)
    )
    precisions = np.pad(true_positives / np.maximum(true_positives + false_positives, 1), ((0, 1), (0, 0)))
    envelopes = np.maximum.accumulate(precisions[::-1])[::-1]
    return np.array(
        [
            envelope[np.searchsorted(counts / object_count, RECALL_THRESHOLDS)].mean()
            for counts, envelope in zip(true_positives.T, envelopes.T, strict=True)
        ]
    )
