"""Gaussian and Laplacian pyramids of (B, C, H, W), for any H and W."""

from itertools import pairwise

from torch import Tensor
from torch.nn import functional

from fdd.ops.bands import extract_fine_band


def blur_image(image: Tensor) -> Tensor:
    """Apply the 3x3 binomial filter."""
    return image - extract_fine_band(image)


def downsample(image: Tensor) -> Tensor:
    """Halve H and W, rounding up, with the filter [1, 3, 3, 1] / 8 along each axis."""
    height, width = image.shape[-2:]
    padded = functional.pad(image, (1, 1 + width % 2, 1, 1 + height % 2), mode="replicate")
    return _downsample_rows(_downsample_rows(padded).mT).mT.contiguous().div_(64)


def _downsample_rows(padded: Tensor) -> Tensor:
    outer = padded[..., :-3:2, :] + padded[..., 3::2, :]
    return outer.add_(padded[..., 1:-2:2, :] + padded[..., 2:-1:2, :], alpha=3)


def resize_like(image: Tensor, reference: Tensor) -> Tensor:
    """Interpolate `image` bilinearly to the H and W of `reference`."""
    return functional.interpolate(image, reference.shape[-2:], mode="bilinear")


def build_gaussian_pyramid(image: Tensor, depth: int) -> list[Tensor]:
    """Return `image` and `depth` successive downsamplings of it."""
    levels = [image]
    for _ in range(depth):
        levels.append(downsample(levels[-1]))
    return levels


def build_laplacian_pyramid(image: Tensor, depth: int) -> list[Tensor]:
    """Return `depth` band-pass levels, finest first, without the low-pass remainder."""
    return [fine - resize_like(coarse, fine) for fine, coarse in pairwise(build_gaussian_pyramid(image, depth))]


def collapse_pyramid(levels: list[Tensor]) -> Tensor:
    """Sum `levels`, finest first, at the size of the finest.

    >>> import torch
    >>> image = torch.rand(1, 3, 13, 20)
    >>> levels = [*build_laplacian_pyramid(image, 2), build_gaussian_pyramid(image, 2)[-1]]
    >>> torch.allclose(collapse_pyramid(levels), image, atol=1e-6)
    True
    """
    finest, *coarser = levels
    return finest + resize_like(collapse_pyramid(coarser), finest) if coarser else finest


def compute_local_mean(image: Tensor, depth: int) -> Tensor:
    """Average over a smooth window about 2 ** (`depth` + 1) pixels wide."""
    return resize_like(blur_image(functional.avg_pool2d(image, 2**depth, ceil_mode=True)), image)
