"""The rays from the center of a square image to its edge: resampling, and the spectra that show zoom blur."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fdd.ops.color import compute_luma
from fdd.ops.constants import cache_tensor

MIN_SPECTRUM_RADIUS = 0.25
LAG_FRACTION = 7 / 24  # of the spectrum's length. The cepstrum covers zoom factors up to 1.5


def sample_rays(images: Tensor, ray_count: int, radius_count: int, logarithmic: bool = False) -> Tensor:
    """Sample (B, C, H, W) to (B, C, ray_count, radius_count). A radius is the fraction of the distance to the edge.

    The angles are evenly spaced from -pi to pi, so the first and the last ray are equal. The radii are evenly spaced
    from 0 to 1, or, if `logarithmic`, their logarithms are, from `MIN_SPECTRUM_RADIUS`.
    """
    return _sample_grid(images, _make_ray_grid(ray_count, radius_count, logarithmic, images.device))


def render_rays(rays: Tensor, size: int) -> Tensor:
    """Return the (B, C, size, size) image of `rays` whose radii are evenly spaced from 0 to 1. `size` must be even."""
    return _sample_grid(rays, _make_pixel_grid(size, rays.device))


def extract_ray_spectra(images: Tensor) -> Tensor:
    """Return the log power spectra and cepstra of the differences along and across the rays of (B, 3, size, size).

    On a logarithmic radius, zoom blur is a box filter, which makes a dip in the cepstrum at its length.
    """
    length = images.shape[-1] // 2
    rays = sample_rays(compute_luma(images), length + 1, length + 1, logarithmic=True)
    along, across = rays[..., 1:, 1:] - rays[..., 1:, :-1], rays[..., 1:, 1:] - rays[..., :-1, 1:]
    cosines, sines = _make_fourier_basis(length, images.device).unbind()
    windowed = torch.cat([along, across], 1) * _make_window(length, images.device)
    power = (windowed @ cosines).square() + (windowed @ sines).square()
    # Without this normalization, the few rays that cross the strongest edges dominate the mean.
    log_power = ((power / (power[:, :1].mean(3, keepdim=True) + 1e-3).sqrt()).mean(2) + 1e-5).log()
    cepstrum = (log_power - log_power.mean(2, keepdim=True)) @ cosines[1 : 1 + round(LAG_FRACTION * length)].T
    return torch.cat([log_power / 2 + 1.5, torch.asinh(cepstrum / 2)], 2).flatten(1)


def count_ray_features(size: int) -> int:
    """Return the number of columns that `extract_ray_spectra` returns for images of `size` by `size` pixels."""
    length = size // 2
    return 2 * (length // 2 + 1 + round(LAG_FRACTION * length))


def _sample_grid(values: Tensor, grid: Tensor) -> Tensor:
    grid = grid.expand(values.shape[0], -1, -1, -1)
    return functional.grid_sample(values, grid, padding_mode="border", align_corners=True)


@cache_tensor
def _make_ray_grid(ray_count: int, radius_count: int, logarithmic: bool, device: torch.device) -> Tensor:
    angles = torch.linspace(-math.pi, math.pi, ray_count, dtype=torch.float32, device=device)
    fractions = torch.linspace(0, 1, radius_count, dtype=torch.float32, device=device)
    radii = MIN_SPECTRUM_RADIUS ** (1 - fractions) if logarithmic else fractions
    directions = torch.stack([angles.cos(), angles.sin()], 1)
    endpoints = directions / directions.abs().amax(1, keepdim=True)
    return endpoints[:, None] * radii[:, None]


@cache_tensor
def _make_pixel_grid(size: int, device: torch.device) -> Tensor:
    columns = torch.linspace(-1, 1, size, dtype=torch.float32, device=device).expand(size, size)
    rows = columns.T
    radii = torch.maximum(rows.abs(), columns.abs())
    return torch.stack([2 * radii - 1, torch.atan2(rows, columns) / math.pi], 2)


@cache_tensor
def _make_fourier_basis(length: int, device: torch.device) -> Tensor:
    indices = torch.arange(length, dtype=torch.float32, device=device)
    phases = 2 * math.pi * indices[:, None] * indices[: length // 2 + 1] / length
    return torch.stack([phases.cos(), phases.sin()])


@cache_tensor
def _make_window(length: int, device: torch.device) -> Tensor:
    return (math.pi * torch.arange(length, dtype=torch.float32, device=device) / length).sin().sqrt()
