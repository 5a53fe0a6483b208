"""Frequency bands of (B, C, H, W) images, and their magnitude."""

import torch
from torch import Tensor
from torch.nn import functional


def compute_frequency_radius(height: int, width: int, device: torch.device) -> Tensor:
    """Return each `rfft2` bin's distance from zero frequency, in cycles per pixel: (H, W // 2 + 1)."""
    rows, columns = (torch.arange(count, device=device).float() for count in (height, width // 2 + 1))
    return ((torch.minimum(rows, height - rows)[:, None] / height).square() + (columns / width).square()).sqrt()


def extract_fine_band(image: Tensor) -> Tensor:
    """Return `image` minus its 3x3 binomial blur. Summing slices keeps it in float32 under mixed precision."""
    padded = functional.pad(image, (1, 1, 1, 1), mode="replicate")
    rows = (padded[..., :-2, :] + padded[..., 2:, :]).add_(padded[..., 1:-1, :], alpha=2)
    return torch.add(image, (rows[..., :-2] + rows[..., 2:]).add_(rows[..., 1:-1], alpha=2), alpha=-1 / 16)


def extract_coarse_band(image: Tensor) -> Tensor:
    """Return the amplified luminance and chroma of (B, 3, H, W) minus its 16x16 block means.

    Chroma has the higher gain, to expose a camera's low-frequency chroma noise.
    """
    band = image - functional.interpolate(functional.avg_pool2d(image, 16), scale_factor=16, mode="bilinear")
    red, green, blue = band[:, :, None].unbind(1)
    return torch.cat([4 * (red + green + blue), 30 * (red - green), 30 * (blue - green)], 1).tanh_()


def compute_rms(images: Tensor) -> Tensor:
    """Return the (B, 1, 1, 1) root mean square of each of the (B, C, H, W) `images`."""
    return images.square().mean((1, 2, 3), keepdim=True).sqrt()
