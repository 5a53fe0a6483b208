"""AdaBN (Li et al. 2016): replace the running statistics of batch normalization with those of the test images."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fdd.errors import SettingError
from fdd.task_models.model import TaskModel
from fdd.training.feature_statistics import Moments, Statistics, get_running_statistics, record_statistics


def require_batch_norm_module(model: TaskModel | None) -> nn.Module:
    """Return the model's `nn.Module`. Raises `SettingError` unless it has batch normalization layers."""
    if model is None or model.module is None or not get_running_statistics(model.module):
        raise SettingError("adabn needs a PyTorch model with batch normalization")
    return model.module


@torch.no_grad()
def adapt_statistics(model: TaskModel, batches: Sequence[Tensor]) -> Statistics:
    """Measure each layer's statistics on `batches`, with all earlier layers adapted. The model is not modified.

    For one batch the result is exact. With several, each is normalized with the statistics accumulated so far, and a
    second pass reduces the bias of the early batches, whose statistics came from few images.
    """
    module = require_batch_norm_module(model)
    with override_statistics(module, {}), record_statistics(module, _update_layer):
        pass_count = 2 if len(batches) > 1 else 1
        for _ in range(pass_count):
            for batch in batches:
                model(batch)
        return get_running_statistics(module)


@contextmanager
def override_statistics(module: nn.Module, statistics: Mapping[str, Moments]) -> Iterator[None]:
    """Set the running statistics of `module` to `statistics`, and restore the original ones on exit."""
    original = get_running_statistics(module)
    try:
        for name, moments in statistics.items():
            _set_buffers(module.get_submodule(name), moments)
        yield
    finally:
        for name, moments in original.items():
            _set_buffers(module.get_submodule(name), moments)


def _update_layer(layer: nn.Module, moments: Moments) -> None:
    # A globally pooled branch has one value per image, and a single value has no variance.
    if getattr(layer, "running_var", None) is not None and moments.size > 1:
        _set_buffers(layer, moments)


def _set_buffers(layer: nn.Module, moments: Moments) -> None:
    dtype = layer.get_buffer("running_var").dtype
    layer.running_mean, layer.running_var = moments.mean.to(dtype), moments.variance.to(dtype)
