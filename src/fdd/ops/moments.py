"""The mean and variance of feature maps. `torch.var_mean` and its gradient are slower than the adjacent layers."""

from typing import Any

import torch
from torch import Tensor


def compute_moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the differentiable float32 (..., C) mean and variance of each channel of (..., N, C).

    >>> compute_moments(torch.tensor([[1.0], [5.0]]))
    (tensor([3.]), tensor([4.]))
    """
    return _MeanAndVariance.apply(values.float() if values.dtype == torch.float16 else values)  # float16 sums overflow


class _MeanAndVariance(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> tuple[Tensor, Tensor]:
        count = values.shape[-2]
        mean = values.sum(-2).float() / count
        centered = values - mean.to(values.dtype)[..., None, :]
        context.save_for_backward(centered)
        return mean, (centered * centered).sum(-2).float() / count

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        (centered,) = context.saved_tensors
        mean_gradient, variance_gradient = (
            (gradient[..., None, :] / centered.shape[-2]).to(centered.dtype) for gradient in gradients
        )
        return torch.addcmul(mean_gradient, centered, 2 * variance_gradient)
