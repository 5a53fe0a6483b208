"""Semantic segmentation. A prediction is (classes, h, w) logits, and a label (H, W) indices with -1 ignored."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from fdd.evaluation.tasks.per_class import ClassScores, compute_percentage
from fdd.evaluation.tasks.task import get_class_color
from fdd.media.image import Array

IGNORED = -1


class Segmentation:
    """mIoU and mAcc in percent, from pixel counts summed over the dataset, averaged over the classes that occur."""

    name = "segmentation"
    primary_metric = "miou"
    image_metric = "pixel accuracy"
    class_indices: frozenset[int] | None = None

    def compute_statistics(self, prediction: Tensor, label: Array) -> list[list[int]]:
        """Count the correctly predicted, the predicted and the labeled pixels of each class."""
        is_scored = label != IGNORED
        predicted, labeled = self.convert_to_label(prediction, label.shape)[is_scored], label[is_scored]
        correct = labeled[predicted == labeled]
        return [np.bincount(classes, minlength=len(prediction)).tolist() for classes in (correct, predicted, labeled)]

    def compute_metrics(self, statistics: Sequence[list[list[int]]], weights: Array) -> dict[str, Array]:
        correct, predicted, labeled = np.tensordot(weights, self._select_counts(statistics), 1).transpose(1, 0, 2)
        return {
            "miou": _compute_class_mean(correct, predicted + labeled - correct),
            "macc": _compute_class_mean(correct, labeled),
        }

    def compute_class_scores(self, statistics: Sequence[list[list[int]]]) -> dict[int, ClassScores]:
        counts = self._select_counts(statistics)
        correct, predicted, labeled = counts.sum(0)
        unions = predicted + labeled - correct
        image_counts = (counts[:, 2] > 0).sum(0)
        ious, accuracies = (compute_percentage(correct, total).tolist() for total in (unions, labeled))
        return {
            index: ClassScores(
                int(labeled[index]),
                int(image_counts[index]),
                {"iou": ious[index], "accuracy": accuracies[index]} if labeled[index] else {"iou": ious[index]},
            )
            for index in np.flatnonzero(unions).tolist()
        }

    def compute_image_score(self, statistics: list[list[int]]) -> float:
        correct, _, labeled = self._select_counts([statistics])[0].sum(1).tolist()
        return 100 * correct / labeled if labeled else 100.0

    def convert_to_label(self, prediction: Tensor, size: tuple[int, ...]) -> Array:
        """Upsample the logits to `size` and then take the argmax, as the published benchmarks do."""
        logits = prediction[None].float().contiguous(memory_format=torch.channels_last)
        return functional.interpolate(logits, size, mode="bilinear")[0].permute(1, 2, 0).argmax(2).cpu().numpy()

    def draw_prediction(self, prediction: Tensor, image: Image.Image, names: Sequence[str]) -> Image.Image:
        palette = np.array([get_class_color(index) for index in range(len(prediction))], np.uint8)
        return Image.blend(image, Image.fromarray(palette[self.convert_to_label(prediction, image.size[::-1])]), 0.7)

    def _select_counts(self, statistics: Sequence[list[list[int]]]) -> Array:
        """Return (images, 3, classes) counts, with 0 for the classes that are not selected."""
        counts = np.array(statistics, np.float64)
        if self.class_indices is None:
            return counts
        return counts * np.isin(np.arange(counts.shape[2]), list(self.class_indices))


def _compute_class_mean(counts: Array, totals: Array) -> Array:
    return compute_percentage(counts, totals).sum(1) / np.maximum((totals > 0).sum(1), 1)
