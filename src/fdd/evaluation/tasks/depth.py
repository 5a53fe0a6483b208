"""Monocular depth. A prediction is an (h, w) map in the model's own convention."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from fdd.errors import DataError, SettingError
from fdd.evaluation.tasks.task import compute_weighted_means
from fdd.media.image import Array
from fdd.ops.similarity import compute_ssim

DEPTH_OUTPUTS = ("depth", "metric", "disparity", "relative", "monodepth2")
MIN_DEPTH = 1e-3


class DepthMap(NamedTuple):
    """(H, W) target depths, 0 where a pixel is not scored, and the depth to which predictions are clamped."""

    depths: Array
    max_depth: float = float("inf")


class Depth:
    """AbsRel, delta-1 in percent, and the SSIM of the depth maps, each averaged over images.

    `output` is what the model outputs: "depth" up to a scale, "metric" depth in meters, "disparity" up to a scale,
    "relative" disparity up to a scale and a shift, or the sigmoid of "monodepth2".
    """

    name = "depth"
    primary_metric = "delta1"
    image_metric = "delta-1"

    def __init__(self, output: str = "depth") -> None:
        if output not in DEPTH_OUTPUTS:
            raise SettingError(f"unknown depth output '{output}'; choose from {', '.join(DEPTH_OUTPUTS)}")
        self.output = output

    def compute_statistics(self, prediction: Tensor, label: DepthMap) -> list[float]:
        target = torch.from_numpy(label.depths).float()
        if not (is_valid := target > 0).any():
            raise DataError("the label has no measured depth within the crop")
        output = _resize_prediction(prediction, target.shape)
        depths = self._align_to_target(output, target, is_valid).clamp(MIN_DEPTH, label.max_depth)
        ratios = depths[is_valid] / target[is_valid]
        normalized_maps = ((depth_map / target.max()).clamp(max=1)[None, None] for depth_map in (depths, target))
        return [
            100 * float((torch.maximum(ratios, 1 / ratios) < 1.25).float().mean()),
            float((ratios - 1).abs().mean()),
            float(compute_ssim(*normalized_maps, valid=is_valid[None, None])),  # type: ignore[misc]
        ]

    def compute_metrics(self, statistics: Sequence[list[float]], weights: Array) -> dict[str, Array]:
        return compute_weighted_means(["delta1", "absrel", "depth_ssim"], statistics, weights)

    def compute_image_score(self, statistics: list[float]) -> float:
        return statistics[0]

    def convert_to_label(self, prediction: Tensor, size: tuple[int, int]) -> DepthMap:
        return DepthMap(self._convert_to_depth(_resize_prediction(prediction, size)).numpy())

    def draw_prediction(self, prediction: Tensor, image: Image.Image, names: Sequence[str]) -> Image.Image:
        log_depths = np.log(self.convert_to_label(prediction, (image.height, image.width)).depths)
        gray_levels = np.interp(log_depths, np.percentile(log_depths, (2, 98)), (255, 0)).astype(np.uint8)
        return ImageOps.colorize(Image.fromarray(gray_levels), black="#0d0887", mid="#cc4778", white="#f0f921")

    def _convert_to_depth(self, output: Tensor) -> Tensor:
        if self.output == "monodepth2":
            return 1 / (0.01 + 9.99 * output.clamp(min=0))
        positive = output.clamp(min=1e-4 * float(output.abs().max()) + 1e-12)
        return positive if self.output in ("depth", "metric") else 1 / positive

    def _align_to_target(self, output: Tensor, target: Tensor, is_valid: Tensor) -> Tensor:
        """Return (H, W) depths: by a least-squares fit in disparity if "relative", else by median scaling."""
        if self.output == "relative":
            predicted, disparities = output[is_valid], 1 / target[is_valid]
            slope = ((predicted - predicted.mean()) * disparities).mean() / (predicted.var(correction=0) + 1e-12)
            return 1 / (slope * (output - predicted.mean()) + disparities.mean()).clamp(min=disparities.min())
        depths = self._convert_to_depth(output)
        return depths if self.output == "metric" else depths * target[is_valid].median() / depths[is_valid].median()


def _resize_prediction(prediction: Tensor, size: Sequence[int]) -> Tensor:
    return functional.interpolate(prediction[None, None].float().cpu(), tuple(size), mode="bilinear")[0, 0]
