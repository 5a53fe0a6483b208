"""Comparing the raw outputs of two ONNX graphs that should compute the same function."""

from collections.abc import Mapping

import numpy as np

from fdd.media.image import Array
from fdd.task_models.boxes import Boxes
from fdd.task_models.yolo import convert_to_corners, has_normalized_boxes

# Substrings of the names of the box, score and class outputs of a detector that has one output for each.
OUTPUT_KEYWORDS = (("box",), ("score",), ("label", "class"))
MIN_SIMILARITY = 0.5
MIN_TOP_K = 10  # fewer rows than this are not taken to be the result of a TopK
SCORE_TOLERANCE = 1e-3


def compute_output_difference(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    """Return the largest relative difference between two graphs' outputs, by name, for one image. 0 means equal.

    Detections that the graph has sorted or selected (TopK, NMS, RT-DETR) are compared as matched sets, because a
    rounding error reorders them. Other float outputs are compared by their relative L2 distance, and integer outputs
    by the fraction of elements that differ. Different names or shapes, NaN and infinity give 1.

    >>> rows = np.array([[[0, 0, 8, 8, 0.9, 1], [4, 4, 20, 20, 0.9, 0]]])
    >>> compute_output_difference({"output0": rows}, {"output0": rows[:, ::-1]})
    0.0
    """
    if actual.keys() != expected.keys():
        return 1.0
    if not all(np.isfinite(output).all() for output in (*actual.values(), *expected.values())):
        return 1.0
    differences, dense_names = [], set(expected)
    for names in _group_detection_outputs(expected):
        actual_boxes, expected_boxes = (_parse_detections([run[name] for name in names]) for run in (actual, expected))
        if actual_boxes is not None and expected_boxes is not None:
            differences.append(_compare_detections(actual_boxes, expected_boxes))
            dense_names -= set(names)
    differences += [_compare_arrays(actual[name], expected[name]) for name in dense_names]
    return max(differences, default=0.0)


def _group_detection_outputs(outputs: Mapping[str, Array]) -> list[list[str]]:
    """Return the groups of output names that may each hold one set of detections."""
    matches = [[name for name in outputs if any(word in name.lower() for word in words)] for words in OUTPUT_KEYWORDS]
    if all(len(names) == 1 for names in matches):
        return [[names[0] for names in matches]]
    return [[name] for name in outputs]


def _parse_detections(outputs: list[Array]) -> Boxes | None:
    """Parse [boxes, scores, classes], or one (1, N, 6 or more) output. Return None for any other layout."""
    if len(outputs) == 3:
        corners, scores, classes = (output.astype(np.float64).ravel() for output in outputs)
        is_consistent = len(corners) / 4 == len(scores) == len(classes)
        return Boxes(corners.reshape(-1, 4), classes, scores) if is_consistent else None
    (output,) = outputs
    if output.ndim != 3 or len(output) != 1 or output.shape[2] < 5 or output.dtype.kind != "f":
        return None
    rows = output[0].astype(np.float64)
    if ((rows[:, 4] < 0) | (rows[:, 4] > 1)).any():
        return None
    if rows.shape[1] > 5 and (rows[:, 5] % 1 == 0).all():
        return Boxes(rows[:, :4], rows[:, 5], rows[:, 4])
    if len(rows) > rows.shape[1] and has_normalized_boxes(rows[:, :4]):
        return Boxes(convert_to_corners(rows[:, :4]), rows[:, 4:].argmax(1), rows[:, 4:].max(1))
    return None


def _compare_detections(actual: Boxes, expected: Boxes) -> float:
    """Return the fraction of the two sets' total score that greedy matching within each class leaves unmatched."""
    is_actual_unmatched, is_expected_unmatched = (np.ones(len(boxes.scores), bool) for boxes in (actual, expected))
    error = 0.0
    for index in np.argsort(-expected.scores, kind="stable"):
        corners, score = expected.corners[index], expected.scores[index]
        # Unlike IoU, this is defined for empty boxes too.
        box_size = max(np.abs(corners[2:] - corners[:2]).max(), 1e-6)
        similarities = 1 - np.abs(actual.corners - corners).max(1) / box_size
        is_candidate = is_actual_unmatched & (actual.classes == expected.classes[index])
        candidates = np.flatnonzero(is_candidate & (similarities >= MIN_SIMILARITY))
        if candidates.size:
            errors = (actual.scores + score - 2 * np.minimum(actual.scores, score) * similarities)[candidates]
            error += errors.min()
            is_actual_unmatched[candidates[errors.argmin()]] = is_expected_unmatched[index] = False
    unmatched_scores = np.concatenate([actual.scores[is_actual_unmatched], expected.scores[is_expected_unmatched]])
    if len(actual.scores) == len(expected.scores) >= MIN_TOP_K:
        # Which of the rows that tie for the last rank TopK keeps is arbitrary.
        cutoff = min(actual.scores.min(), expected.scores.min()) + SCORE_TOLERANCE
        unmatched_scores = unmatched_scores[unmatched_scores > cutoff]
    return float((error + unmatched_scores.sum()) / max(actual.scores.sum() + expected.scores.sum(), 1e-12))


def _compare_arrays(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return 1.0
    if expected.dtype.kind != "f":
        return float(np.count_nonzero(actual != expected) / max(expected.size, 1))
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-12))
