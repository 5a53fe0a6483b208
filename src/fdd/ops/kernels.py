"""Filtering with a different 3x3 kernel at every pixel (Eq. 5)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# A saturated softmax has no gradient, so the filter would stay at the identity permanently.
LOGIT_BOUND = 5.0


def normalize_kernels(logits: Tensor) -> Tensor:
    """Convert (B, C * 9, H, W) logits to (B, C, 9, H, W) positive kernels that sum to one (Zou et al.)."""
    # The logits are bounded, so the softmax needs no guard against overflow, which would double its time.
    weights = (logits / LOGIT_BOUND).tanh_().mul(LOGIT_BOUND).exp_().unflatten(1, (-1, 9))
    return weights / weights.sum(2, keepdim=True)


def apply_kernels(image: Tensor, kernels: Tensor) -> Tensor:
    """Filter (B, C, H, W) with (B, C or 1, 9, H, W) kernels, whose taps are in row-major order. Edges reflect.

    >>> box = torch.full((1, 1, 9, 2, 2), 1 / 9)
    >>> apply_kernels(torch.tensor([[[[9.0, 0.0], [0.0, 0.0]]]]), box).round().flatten().tolist()
    [1.0, 2.0, 2.0, 4.0]
    """
    return _PerPixelFilter.apply(functional.pad(image, (1, 1, 1, 1), mode="reflect"), kernels)


class _PerPixelFilter(torch.autograd.Function):
    """A custom backward pass: autograd would allocate and add a full-size gradient for each of the nine taps."""

    @staticmethod
    def forward(context: Any, padded: Tensor, kernels: Tensor) -> Tensor:
        context.save_for_backward(padded, kernels)
        first, *remaining = zip(_get_neighbor_views(padded), kernels.unbind(2), strict=True)
        total = torch.mul(*first)
        for neighbor, tap in remaining:
            total.addcmul_(neighbor, tap)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        padded, kernels = context.saved_tensors
        image_gradient = kernel_gradient = None
        if context.needs_input_grad[0]:
            image_gradient = torch.zeros_like(padded)
            for neighbor, tap in zip(_get_neighbor_views(image_gradient), kernels.unbind(2), strict=True):
                neighbor.addcmul_(gradient, tap)
        if context.needs_input_grad[1]:
            shape = kernels[:, :, 0].shape
            tap_gradients = [(gradient * neighbor).sum_to_size(shape) for neighbor in _get_neighbor_views(padded)]
            kernel_gradient = torch.stack(tap_gradients, 2)
        return image_gradient, kernel_gradient


def _get_neighbor_views(padded: Tensor) -> list[Tensor]:
    height, width = padded.shape[-2] - 2, padded.shape[-1] - 2
    return [padded[..., row : row + height, column : column + width] for row in range(3) for column in range(3)]


class KernelPair(NamedTuple):
    """The two kernel fields that a Y-FPN predicts for one batch (Eq. 6), each (B, C, 9, H, W)."""

    first: Tensor
    second: Tensor

    def apply_low_pass(self, image: Tensor) -> Tensor:
        """Return `K1(x)`."""
        return apply_kernels(image, self.first)

    def apply_high_pass(self, image: Tensor) -> Tensor:
        """Return `x - K2(x)`."""
        return image - apply_kernels(image, self.second)

    def filter(self, image: Tensor) -> Tensor:
        """Return the sum of both bands, whose training target is the clean image (Eq. 5)."""
        return image + apply_kernels(image, self.first - self.second)
