"""Criteria for the distance of restored frames from clean ones: feature statistics, or paired clean targets."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fdd.ops.tiling import reflect_pad_to_multiple
from fdd.runtime.devices import enable_mixed_precision
from fdd.training.adapting.frames import CameraFrames
from fdd.training.feature_statistics import (
    Moments,
    Statistics,
    compute_statistics_distance,
    get_running_statistics,
    measure_statistics,
)
from fdd.training.losses import compute_band_loss
from fdd.training.tuning import AGREEMENT_WEIGHT, Disagreement


class Criterion(Protocol):
    """Maps each frame to a feature vector. The distance of a set of frames is a function of their mean vector."""

    max_clean_distance: float  # the largest distance of clean frames, which is due to scene content
    resizes_input: bool  # the model resizes to a fixed size, so a small crop would appear blurred

    def __call__(self, restored: Tensor, clean: Tensor | None) -> Tensor:
        """Return the (D,) features of one (1, 3, H, W) frame, differentiably."""

    def compute_distance(self, mean_features: Tensor) -> Tensor:
        """Return the positive scalar distance between the (D,) `mean_features` and the clean reference."""


@torch.no_grad()
def measure_distance(
    criterion: Criterion, frames: CameraFrames, indices: Sequence[int], restore: Callable[[Tensor, int], Tensor]
) -> float:
    """Return the distance of the frames at `indices`, after `restore(frame, index)`."""
    features = []
    for index in indices:
        image, target = frames.crop_frame(index)
        features.append(criterion(restore(image, index), target))
    return float(criterion.compute_distance(torch.stack(features).mean(0)))


class StatisticsCriterion:
    """The distance of a frozen module's statistics from those on `clean`, or from its running statistics if None.

    `run` passes a batch through `module`. `example` is any frame.
    """

    def __init__(
        self, module: nn.Module, run: Callable[[Tensor], Any], example: Tensor, clean: Iterable[Tensor] | None
    ) -> None:
        self.module, self.run = module, run
        self.max_clean_distance = 0.14 if clean is None else 0.07
        with torch.no_grad(), enable_mixed_precision(example.device):
            if clean is None:
                clean_statistics = get_running_statistics(module)
            else:
                clean_statistics = measure_statistics(module, clean, run)
            statistics = measure_statistics(module, [example], run)
            self.resizes_input = _has_fixed_input_size(module, run, example, statistics)
        self.reference = {name: clean_statistics[name] for name in statistics if name in clean_statistics}
        self.scales = [moments.variance.sum().add(1e-8).sqrt() for moments in self.reference.values()]

    def __call__(self, restored: Tensor, clean: Tensor | None) -> Tensor:
        with enable_mixed_precision(restored.device):
            batch = restored.contiguous(memory_format=torch.channels_last)
            measured = measure_statistics(self.module, [batch], self.run)
        parts = []
        for name, scale in zip(self.reference, self.scales, strict=True):
            mean, variance, _ = measured[name]
            parts += [mean / scale, (variance + mean.square()) / scale.square()]
        return torch.cat(parts)

    def compute_distance(self, mean_features: Tensor) -> Tensor:
        layers = mean_features.split([2 * len(moments.mean) for moments in self.reference.values()])
        measured = {}
        for name, scale, layer in zip(self.reference, self.scales, layers, strict=True):
            mean, mean_square = layer.chunk(2)
            measured[name] = Moments(scale * mean, scale.square() * (mean_square - mean.square()).clamp(min=0))
        return compute_statistics_distance(measured, self.reference) + 1e-6


class PairedCriterion:
    """The error in the pixels and in the output of `model`, against each frame's clean target."""

    max_clean_distance = 0.0
    resizes_input = False  # a crop and its target are resized alike

    def __init__(self, model: Callable[[Tensor], Any]) -> None:
        self.disagreement = Disagreement(model)

    def __call__(self, restored: Tensor, clean: Tensor | None) -> Tensor:
        assert clean is not None
        pixel_loss = compute_band_loss(reflect_pad_to_multiple(restored, 16), reflect_pad_to_multiple(clean, 16))
        return torch.stack([pixel_loss, self.disagreement(restored, clean)])

    def compute_distance(self, mean_features: Tensor) -> Tensor:
        return (mean_features.sum() / (1 + AGREEMENT_WEIGHT)).exp()


def _has_fixed_input_size(
    module: nn.Module, run: Callable[[Tensor], Any], example: Tensor, statistics: Statistics
) -> bool:
    """Return whether the first layer's input size stays about the same when `example` is downsampled by two.

    A model that rejects the smaller input also counts as having a fixed size.
    """
    first_layer = next(iter(statistics))
    try:
        downsampled = measure_statistics(module, [example[..., ::2, ::2]], run)
    except (RuntimeError, AssertionError, ValueError):
        return True
    return 2 * downsampled[first_layer].size > statistics[first_layer].size
