"""Similarity metrics between two batches of (B, C, H, W) images in [0, 1]. Each returns (B,)."""

import torch
from torch import Tensor
from torch.nn import functional


def compute_psnr(first: Tensor, second: Tensor) -> Tensor:
    """Return the peak signal-to-noise ratio in decibels, capped at 100 for equal images.

    >>> compute_psnr(torch.zeros(1, 3, 4, 4), torch.full((1, 3, 4, 4), 0.1)).round().tolist()
    [20.0]
    """
    return -10 * (first - second).square().mean((1, 2, 3)).clamp(min=1e-10).log10()


def compute_ssim(first: Tensor, second: Tensor, valid: Tensor | None = None) -> Tensor:
    """Return the structural similarity (Wang et al. 2004), with an 11x11 Gaussian window and no padding.

    With a (B, 1, H, W) mask, a window includes only `valid` pixels, and is weighted by its fraction of them.
    """
    moments = torch.cat([first, second, first * first + second * second, first * second], 1)
    if valid is None:
        valid_fractions = first.new_ones(1, 1, 1, 1)
        moments = _apply_gaussian_window(moments)
    else:
        valid_fractions = _apply_gaussian_window(valid.float())
        moments = _apply_gaussian_window(moments * valid) / valid_fractions.clamp(min=1e-12)
    mean_first, mean_second, squares, product = moments.chunk(4, 1)
    mean_squares, mean_product = mean_first**2 + mean_second**2, mean_first * mean_second
    luminance = (2 * mean_product + 0.01**2) / (mean_squares + 0.01**2)
    structure = (2 * (product - mean_product) + 0.03**2) / (squares - mean_squares + 0.03**2)
    return (luminance * structure * valid_fractions).mean((1, 2, 3)) / valid_fractions.mean((1, 2, 3))


def _apply_gaussian_window(maps: Tensor) -> Tensor:
    maps = maps.contiguous(memory_format=torch.channels_last)
    channel_count = maps.shape[1]
    for axis in (2, 3):
        tap_count = min(11, maps.shape[axis])
        offsets = torch.arange(tap_count, device=maps.device) - (tap_count - 1) / 2
        gaussian = functional.softmax(-(offsets**2) / (2 * 1.5**2), 0)
        kernel = gaussian.expand(channel_count, 1, 1, tap_count).transpose(axis, 3)
        maps = functional.conv2d(maps, kernel, groups=channel_count)
    return maps
