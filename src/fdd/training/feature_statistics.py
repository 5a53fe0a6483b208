"""The distance of a set of images from clean ones, in the feature statistics of a frozen network.

The statistics are each channel's mean and standard deviation at the input of every normalization layer. Batch
normalization stores those of its training data; for other layers, measure them on clean images.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fdd.ops.moments import compute_moments

EPSILON = 1e-8


class Moments(NamedTuple):
    """The (C,) mean and variance of `size` values per channel."""

    mean: Tensor
    variance: Tensor
    size: int = 1

    def merge_moments(self, other: "Moments") -> "Moments":
        """Return the moments of the union of both sets of values."""
        fraction = other.size / (self.size + other.size)
        mean_difference = other.mean - self.mean
        variance = self.variance.lerp(other.variance, fraction) + fraction * (1 - fraction) * mean_difference.square()
        return Moments(self.mean + fraction * mean_difference, variance, self.size + other.size)


Statistics = dict[str, Moments]  # by the layer's name


def find_normalization_layers(module: nn.Module) -> dict[str, nn.Module]:
    """Return the batch, group and layer normalization layers of `module`, by name."""
    return {
        name: layer
        for name, layer in module.named_modules()
        if _has_running_statistics(layer) or isinstance(layer, nn.GroupNorm | nn.LayerNorm)
    }


def get_running_statistics(module: nn.Module) -> Statistics:
    """Return the running statistics of the batch normalization layers of `module`, including frozen ones."""
    return {
        name: Moments(layer.get_buffer("running_mean"), layer.get_buffer("running_var"))
        for name, layer in module.named_modules()
        if _has_running_statistics(layer)
    }


def measure_statistics(
    module: nn.Module, batches: Iterable[Tensor], run: Callable[[Tensor], object] | None = None
) -> Statistics:
    """Return the statistics over all `batches`, differentiably.

    `run` replaces the call of `module`, for example to add preprocessing.

    >>> measure_statistics(nn.BatchNorm1d(1).eval(), [torch.tensor([[1.0]]), torch.tensor([[5.0]])])[""]
    Moments(mean=tensor([3.]), variance=tensor([4.]), size=2)
    """
    with record_statistics(module) as statistics:
        for batch in batches:
            (module if run is None else run)(batch)
    return statistics


@contextmanager
def record_statistics(
    module: nn.Module, callback: Callable[[nn.Module, Moments], None] | None = None
) -> Iterator[Statistics]:
    """Accumulate the input statistics of each normalization layer of `module` while the context is open.

    `callback` receives each layer and its accumulated moments just before the layer runs.
    """
    statistics: Statistics = {}

    def record_input(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        values = inputs[0].movedim(_find_channel_axis(layer, inputs[0]), -1).flatten(0, -2)
        moments = Moments(*compute_moments(values), len(values))
        statistics[name] = statistics[name].merge_moments(moments) if name in statistics else moments
        if callback is not None:
            callback(layer, statistics[name])

    with ExitStack() as hooks:
        for name, layer in find_normalization_layers(module).items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record_input, name)))
        yield statistics


def compute_statistics_distance(measured: Mapping[str, Moments], reference: Mapping[str, Moments]) -> Tensor:
    """Return the squared differences in mean and in standard deviation, averaged over the layers in both mappings.

    Each layer's term is divided by its total variance in `reference`. With per-channel variances, a dead channel would
    dominate.

    >>> measured, reference = Moments(torch.ones(2), torch.ones(2)), Moments(torch.zeros(2), 4 * torch.ones(2))
    >>> float(compute_statistics_distance({"": measured}, {"": reference}))
    0.5
    """
    terms = []
    for name, actual in measured.items():
        if name not in reference:
            continue
        expected = reference[name]
        std_difference = (actual.variance + EPSILON).sqrt() - (expected.variance + EPSILON).sqrt()
        squares = (actual.mean - expected.mean).square() + std_difference.square()
        terms.append(squares.sum() / (expected.variance.sum() + EPSILON))
    return torch.stack(terms).mean()


def _has_running_statistics(layer: nn.Module) -> bool:
    return "running_var" in dict(layer.named_buffers(recurse=False))


def _find_channel_axis(layer: nn.Module, values: Tensor) -> int:
    if not isinstance(layer, nn.LayerNorm):
        return 1
    # ConvNeXt and similar models subclass LayerNorm for channels-first input.
    is_subclass = type(layer) is not nn.LayerNorm and getattr(layer, "data_format", "") != "channels_last"
    return 1 if is_subclass and values.ndim == 4 and values.shape[1] == layer.normalized_shape[0] else -1
