"""Point spread functions of defocus (disk), scattering (halo) and motion (streak), and an indexed catalog of them."""

import math

import torch
from torch import Tensor

KERNEL_RADIUS = 40

# Catalog order: the identity, the disks, the halos, then for each angle the uniform streaks and the fading ones.
DISK_COUNT = 43
MIN_DISK_RADIUS, DISK_RADIUS_STEP = 2.0, 0.25
HALO_COUNT = 14
MIN_HALO_WIDTH, HALO_WIDTH_RATIO = 5.5, 1.1
HALO_FALLOFF = 3.0
ISOTROPIC_COUNT = 1 + DISK_COUNT + HALO_COUNT
ANGLE_COUNT = 60
UNIFORM_STREAK_COUNT, FADING_STREAK_COUNT = 31, 11
MIN_STREAK_LENGTH, FADING_LENGTH_RATIO = 6.0, 1.25
STREAKS_PER_ANGLE = UNIFORM_STREAK_COUNT + FADING_STREAK_COUNT


def make_kernel_grid(device: torch.device, radius: int = KERNEL_RADIUS) -> tuple[Tensor, Tensor]:
    """Return the vertical (N, 1) and horizontal (1, N) offsets of a kernel's taps, with N = 2 * `radius` + 1."""
    offsets = torch.arange(-radius, radius + 1, device=device).float()
    return offsets[:, None], offsets[None]


def make_disk_kernel(radius: Tensor, edge_width: Tensor | float = 0.3, aspect: Tensor | float = 1) -> Tensor:
    """Return an unnormalized disk whose edge fades over about `edge_width` pixels. Arguments are (..., 1, 1)."""
    rows, columns = make_kernel_grid(radius.device)
    distance = ((rows * aspect).square() + (columns / aspect).square()).sqrt()
    return torch.sigmoid(((radius - distance) / edge_width).clamp(min=-30))


def make_halo_kernel(width: Tensor, falloff: Tensor | float = HALO_FALLOFF) -> Tensor:
    """Return Moffat's profile for scattered light: a soft core, with tails that lengthen as `falloff` decreases."""
    rows, columns = make_kernel_grid(width.device)
    return (1 + (rows.square() + columns.square()) / width.square()) ** -falloff


def make_streak_kernel(
    angle: Tensor, length: Tensor, fade: Tensor, curvature: Tensor | float = 0, jitter: Tensor | float = 0
) -> Tensor:
    """Return a path one pixel wide: uniform and centered if `fade` is 0, and otherwise decaying from the center."""
    rows, columns = make_kernel_grid(angle.device)
    along = columns * angle.cos() + rows * angle.sin()
    across = rows * angle.cos() - columns * angle.sin() - curvature * along**2 / length + jitter
    uniform = (length / 2 + 0.5 - along.abs()).clamp(0, 1)
    decay = ((2 * along.clamp(min=0) / length) ** fade.clamp(min=1)).clamp(max=30)
    fading = (along + 1).clamp(0, 1) * torch.exp(-decay)
    return (1 - across.abs()).clamp(min=0) * torch.where(fade > 0, fading, uniform)


def find_disk_index(radius: Tensor) -> Tensor:
    """Return the catalog index of the nearest disk."""
    return 1 + ((radius - MIN_DISK_RADIUS) / DISK_RADIUS_STEP).round().clamp(0, DISK_COUNT - 1).long()


def find_halo_index(width: Tensor) -> Tensor:
    """Return the catalog index of the nearest halo."""
    width_index = (width / MIN_HALO_WIDTH).log() / math.log(HALO_WIDTH_RATIO)
    return 1 + DISK_COUNT + width_index.round().clamp(0, HALO_COUNT - 1).long()


def find_streak_index(angle: Tensor, length: Tensor, fade: Tensor) -> Tensor:
    """Return the catalog index of the nearest streak. Like a power spectrum, it determines `angle` only modulo pi."""
    uniform_index = (length - MIN_STREAK_LENGTH).round().clamp(0, UNIFORM_STREAK_COUNT - 1)
    length_index = (length / MIN_STREAK_LENGTH).log() / math.log(FADING_LENGTH_RATIO)
    fading_index = UNIFORM_STREAK_COUNT + length_index.round().clamp(0, FADING_STREAK_COUNT - 1)
    angle_index = (angle * ANGLE_COUNT / math.pi).round() % ANGLE_COUNT
    shape_index = torch.where(fade > 0, fading_index, uniform_index)
    return (ISOTROPIC_COUNT + STREAKS_PER_ANGLE * angle_index + shape_index).long()


def make_catalog_kernels(indices: Tensor, heading: Tensor | None = None) -> Tensor:
    """Return the (B, K, 81, 81) kernels, each summing to one, at the (B, K) catalog `indices`.

    Fading streaks point within 90 degrees of the (B, 1, 1, 1) `heading`, by default that of their row's first kernel.
    """
    indices = indices[..., None, None].float()
    streak_index = (indices - ISOTROPIC_COUNT).clamp(min=0)
    angle = streak_index // STREAKS_PER_ANGLE * (math.pi / ANGLE_COUNT)
    shape_index = streak_index % STREAKS_PER_ANGLE
    heading = angle[:, :1] if heading is None else heading
    angle = angle + math.pi * (torch.cos(angle - heading) < 0).float()
    is_fading = shape_index >= UNIFORM_STREAK_COUNT
    length = torch.where(
        is_fading,
        MIN_STREAK_LENGTH * FADING_LENGTH_RATIO ** (shape_index - UNIFORM_STREAK_COUNT),
        MIN_STREAK_LENGTH + shape_index,
    )
    radius = torch.where(indices > 0, MIN_DISK_RADIUS + DISK_RADIUS_STEP * (indices - 1), 0.5)
    disks = make_disk_kernel(radius, torch.where(indices > 0, 0.3, 0.02).float())
    halos = make_halo_kernel(MIN_HALO_WIDTH * HALO_WIDTH_RATIO ** (indices - 1 - DISK_COUNT).clamp(0, HALO_COUNT))
    isotropic = torch.where(indices > DISK_COUNT, halos, disks)
    streaks = make_streak_kernel(angle, length, fade=2 * is_fading.float())
    kernels = torch.where(indices >= ISOTROPIC_COUNT, streaks, isotropic)
    return kernels / kernels.sum((2, 3), keepdim=True)
