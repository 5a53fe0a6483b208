"""Spatially invariant filters: those of the paper's Table 1, and DDA's. All take and return (B, C, H, W)."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from fdd.ops.bands import compute_frequency_radius

# The paper gives no cutoff. This one, in cycles per pixel, passes the same band as DDA's 4x downsampling.
CUTOFF = 0.125


def apply_hann_low_pass(image: Tensor, cutoff: float = CUTOFF) -> Tensor:
    """Weight the spectrum by a radial Hann window: 1 at zero frequency, 1/2 at `cutoff`, 0 from twice that."""
    height, width = image.shape[-2:]
    window = _make_hann_window(height, width, cutoff, image.device)
    return torch.fft.irfft2(torch.fft.rfft2(image) * window, s=(height, width))


def apply_hann_high_pass(image: Tensor, cutoff: float = CUTOFF) -> Tensor:
    """Return `image` minus its Hann low-pass band."""
    return image - apply_hann_low_pass(image, cutoff)


def apply_resize_low_pass(image: Tensor, factor: int = 4) -> Tensor:
    """Apply ILVR's and DDA's low-pass: antialiased bicubic resizing down by `factor` and back, with zero padding."""
    row_down, row_up = _make_resize_matrices(image.shape[-2], factor, image.device)
    column_down, column_up = _make_resize_matrices(image.shape[-1], factor, image.device)
    return row_up @ (row_down @ image @ column_down.T) @ column_up.T


# Cached, since every step uses them. Built outside inference mode, since gradients may later pass through them.
@lru_cache(4)
@torch.inference_mode(False)
def _make_hann_window(height: int, width: int, cutoff: float, device: torch.device) -> Tensor:
    radius = compute_frequency_radius(height, width, device)
    return torch.cos(math.pi / 2 * (radius / (2 * cutoff)).clamp(max=1)).square()


@lru_cache(4)
@torch.inference_mode(False)
def _make_resize_matrices(size: int, factor: int, device: torch.device) -> tuple[Tensor, Tensor]:
    reduced_size = math.ceil(size / factor)
    return _make_bicubic_matrix(size, reduced_size, device), _make_bicubic_matrix(reduced_size, size, device)


def _make_bicubic_matrix(input_size: int, output_size: int, device: torch.device) -> Tensor:
    """Return the (output_size, input_size) matrix of Keys' cubic kernel, stretched when downsampling.

    Taps beyond an edge multiply zeros.
    """
    stretch = max(input_size / output_size, 1)
    margin = math.ceil(2 * stretch)
    centers = (torch.arange(output_size, device=device).float() + 0.5) * input_size / output_size - 0.5
    distance = (torch.arange(-margin, input_size + margin, device=device) - centers[:, None]).abs() / stretch
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    taps = torch.where(distance <= 1, near, far * (distance < 2))
    return (taps / taps.sum(1, keepdim=True))[:, margin:-margin]
