"""Building blocks of the degradations: random fields, and convolution with one kernel per image."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fdd.ops.bands import compute_frequency_radius
from fdd.ops.blur_kernels import make_kernel_grid
from fdd.ops.tiling import reflect_pad
from fdd.training.rng import Rng


def interpolate_log(mild: float, severe: float, strength: Tensor) -> Tensor:
    """Interpolate on a logarithmic scale from `mild` to `severe` as `strength` goes from 0 to 1."""
    return mild * (severe / mild) ** strength


def sample_smooth_field(like: Tensor, scale: Tensor, rng: Rng, channels: int = 1) -> Tensor:
    """Sample Gaussian noise of unit variance and the size of `like`, correlated over `scale` pixels."""
    amplitude = torch.exp(-2 * (math.pi * scale * _compute_frequencies(like)) ** 2)
    return _sample_filtered_noise(like, amplitude, rng, channels)


def sample_fractal_field(like: Tensor, slope: Tensor, rng: Rng, channels: int = 1) -> Tensor:
    """Sample Gaussian noise of unit variance whose amplitude spectrum is the frequency to the power of `-slope`."""
    amplitude = (_compute_frequencies(like) + 0.5 / max(like.shape[-2:])) ** -slope
    return _sample_filtered_noise(like, amplitude, rng, channels)


def standardize_field(field: Tensor) -> Tensor:
    """Scale each channel of each image to zero mean and unit variance."""
    field = field - field.mean((2, 3), keepdim=True)
    return field / (field.square().mean((2, 3), keepdim=True).sqrt() + 1e-12)


def normalize_range(field: Tensor) -> Tensor:
    """Scale each image to the range [0, 1]."""
    low, high = field.amin((1, 2, 3), keepdim=True), field.amax((1, 2, 3), keepdim=True)
    return (field - low) / (high - low + 1e-6)


def make_gaussian_kernel(sigma: Tensor) -> Tensor:
    """Return (B, 1, 17, 17) unnormalized Gaussian kernels, for a `sigma` of up to two pixels."""
    rows, columns = make_kernel_grid(sigma.device, 8)
    return torch.exp(-(rows**2 + columns**2) / (2 * sigma**2))


def apply_gaussian_blur(image: Tensor, sigma: Tensor) -> Tensor:
    """Blur each image with its own (B, 1, 1, 1) `sigma`, of up to seven pixels."""
    rows, columns = make_kernel_grid(image.device, 20)
    return convolve_image(image, torch.exp(-(rows**2 + columns**2) / (2 * sigma**2)), reflect=True)


def convolve_image(image: Tensor, kernel: Tensor, reflect: bool = False) -> Tensor:
    """Convolve with (B, 1, K, K) kernels, normalized to unit sum. Pad by reflection if `reflect`, else replicate."""
    radius = kernel.shape[-1] // 2
    if reflect:
        padded = reflect_pad(image, image.shape[-2] + 2 * radius, image.shape[-1] + 2 * radius, radius, radius)
    else:
        padded = functional.pad(image, (radius,) * 4, mode="replicate")
    size = padded.shape[-2:]
    response = torch.fft.rfft2(kernel / kernel.sum((2, 3), keepdim=True), s=size)
    return torch.fft.irfft2(torch.fft.rfft2(padded) * response, s=size)[..., 2 * radius :, 2 * radius :]


def displace_pixels(image: Tensor, shift: Tensor, mode: str = "bilinear") -> Tensor:
    """Resample each pixel at its offset in `shift`, which is (B, 2, H, W) in pixels, horizontal first."""
    height, width = image.shape[-2:]
    rows, columns = make_pixel_grid(image)
    shift = shift.expand(-1, -1, height, width)
    grid = torch.stack([(columns + shift[:, 0]) * 2 / width, (rows + shift[:, 1]) * 2 / height], -1)
    return functional.grid_sample(image, grid, mode, "reflection", align_corners=False)


def make_pixel_grid(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (H, 1) vertical and (1, W) horizontal offsets of the pixels from the image center."""
    rows, columns = (torch.arange(size, device=image.device) - (size - 1) / 2 for size in image.shape[-2:])
    return rows[:, None], columns[None]


def make_unit_grid(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the offsets of `make_pixel_grid` as fractions of the height and the width, in [-0.5, 0.5]."""
    rows, columns = make_pixel_grid(image)
    return rows / image.shape[-2], columns / image.shape[-1]


def _compute_frequencies(like: Tensor) -> Tensor:
    return compute_frequency_radius(like.shape[-2], like.shape[-1], like.device)


def _sample_filtered_noise(like: Tensor, amplitude: Tensor, rng: Rng, channels: int) -> Tensor:
    size = like.shape[-2:]
    spectrum = torch.fft.rfft2(rng.randn(len(like), channels, *size)) * amplitude
    return standardize_field(torch.fft.irfft2(spectrum, s=size))
