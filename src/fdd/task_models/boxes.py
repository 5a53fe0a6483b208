"""Bounding boxes and their intersection over union."""

from typing import NamedTuple

import numpy as np

from fdd.media.image import Array


class Boxes(NamedTuple):
    """(N, 4) left, top, right and bottom as fractions of the image size, with (N,) classes and scores."""

    corners: Array
    classes: Array
    scores: Array

    def select(self, indices: Array) -> "Boxes":
        """Return the boxes that `indices`, an index array or a Boolean mask, selects."""
        return Boxes(self.corners[indices], self.classes[indices], self.scores[indices])


def compute_iou(predictions: Array, targets: Array, is_crowd: Array | bool = False) -> Array:
    """Return the (N, M) intersection over union of (N, 4) `predictions` and (M, 4) `targets`.

    Where the (M,) mask `is_crowd` is set, the denominator is the area of the prediction, as in COCO.
    """
    predictions, targets = predictions[:, None], targets[None]
    top_left = np.maximum(predictions[..., :2], targets[..., :2])
    bottom_right = np.minimum(predictions[..., 2:], targets[..., 2:])
    intersection = (bottom_right - top_left).clip(0).prod(2)
    prediction_area, target_area = ((boxes[..., 2:] - boxes[..., :2]).prod(2) for boxes in (predictions, targets))
    return intersection / (np.where(is_crowd, prediction_area, prediction_area + target_area - intersection) + 1e-18)
