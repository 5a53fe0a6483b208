"""Caching of tensors that depend only on sizes and a device."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import ParamSpec

import torch
from torch import Tensor

MAX_CACHED_TENSORS = 16  # for each function

Parameters = ParamSpec("Parameters")


def cache_tensor(function: Callable[Parameters, Tensor]) -> Callable[Parameters, Tensor]:
    """Cache the results of `function`, except while a graph is traced. Callers must not modify them."""
    # Autograd rejects a tensor that was created in inference mode.
    cached: Callable[..., Tensor] = lru_cache(MAX_CACHED_TENSORS)(torch.inference_mode(False)(function))

    @wraps(function)
    def get_tensor(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Tensor:
        return (function if torch.compiler.is_compiling() else cached)(*args, **kwargs)

    return get_tensor
