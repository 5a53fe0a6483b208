"""Full-resolution sampling of an image of any size, at a bounded cost."""

from typing import Any

import torch
from torch import Tensor

from fdd.ops.tiling import reflect_indices

MAX_PATCHES_PER_AXIS = 4
DEFAULT_SPACING = 64


def extract_patches(image: Tensor, size: int, spacing: int = DEFAULT_SPACING) -> Tensor:
    """Return (B, N, C, size, size): up to 4x4 evenly spaced patches of (B, C, H, W), at least `spacing` apart.

    An image smaller than `size` is padded by reflection.
    """
    rows, columns = (_make_patch_indices(length, size, spacing, image.device) for length in image.shape[-2:])
    grid = image.index_select(2, rows.flatten()).index_select(3, columns.flatten())
    return grid.unflatten(3, columns.shape).unflatten(2, rows.shape).permute(0, 2, 4, 1, 3, 5).flatten(1, 2)


def _make_patch_indices(length: int, size: int, spacing: int, device: torch.device) -> Tensor:
    count: Any = torch.sym_max(1, torch.sym_min(MAX_PATCHES_PER_AXIS, length // spacing))
    centers = (2 * torch.arange(count, device=device) + 1) * length // (2 * count)
    # Starting on multiples of eight keeps JPEG's block grid at the same offset in every patch.
    starts = (centers - size // 2).clamp(min=0, max=torch.sym_max(length - size, 0)) // 8 * 8
    return reflect_indices(starts[:, None] + torch.arange(size, device=device), length)
