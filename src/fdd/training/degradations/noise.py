"""Sensor and transmission noise."""

import math

import torch
from torch import Tensor

from fdd.ops.bands import compute_frequency_radius
from fdd.training.degradations.fields import (
    interpolate_log,
    make_pixel_grid,
    sample_fractal_field,
    sample_smooth_field,
    standardize_field,
)
from fdd.training.rng import Rng


def add_read_noise(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Add white Gaussian noise, which the channels occasionally share."""
    noise = rng.randn(*image.shape)
    return image + interpolate_log(0.04, 0.55, strength) * torch.lerp(noise, noise[:, :1], rng.sample_mask(0.1, image))


def add_photon_noise(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Apply Poisson noise, from 120 photons at white down to 2."""
    photons = interpolate_log(120, 2, strength)
    return torch.poisson(image * photons, rng.generator) / photons


def add_impulse_noise(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Set random channel values, or all channels of random pixels, to 0 or 1."""
    samples = rng.rand(*image.shape)
    samples = torch.lerp(samples, samples[:, :1], rng.sample_mask(0.25, image))
    rate = interpolate_log(0.01, 0.4, strength)
    return torch.where(samples < rate, (samples < rate * rng.sample_uniform(0.35, 0.65, image)).float(), image)


def add_camera_noise(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Add the spatially correlated, signal-dependent noise of a camera pipeline."""
    noise = _sample_camera_noise(image, (0.3, 2.5), rng.sample_uniform(-0.5, 0.5, image), rng)
    return image + interpolate_log(0.02, 0.12, strength) * noise


def add_sensor_grain(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Add the residual of a camera's denoiser: faint noise with coarse chroma, strongest in the shadows."""
    noise = _sample_camera_noise(image, (1.2, 4.5), rng.sample_uniform(-0.7, 0.3, image), rng)
    return image + interpolate_log(0.008, 0.032, strength) * noise


def add_colored_noise(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Add noise with a spectrum between blue and pink, independent per channel or shared."""
    noise = sample_fractal_field(image, rng.sample_uniform(-1.5, 0.9, image), rng, channels=3)
    return image + interpolate_log(0.04, 0.25, strength) * torch.lerp(noise, noise[:, :1], rng.sample_mask(0.4, image))


def add_interference(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Add a random offset to each row or column, or a sinusoid at a random angle."""
    rows, columns = make_pixel_grid(image)
    if rng.sample_bool(0.5):
        pattern = rng.randn(len(image), 1, *rng.host.choice((rows, columns)).shape)
    else:
        angle = rng.sample_uniform(0, math.pi, image)
        period = interpolate_log(2.5, 14, rng.sample_uniform(0, 1, image))
        pattern = 1.4 * torch.sin(2 * math.pi * (rows * angle.sin() + columns * angle.cos()) / period)
    return image + interpolate_log(0.04, 0.2, strength) * pattern


def add_dropouts(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Blend random rows, columns or small blocks with a constant, as transmission errors do."""
    height, width = image.shape[-2:]
    rows, columns = rng.host.choice(((1, width), (2, width), (height, 1), (1, 24), (2, 2), (4, 4)))
    rate = interpolate_log(0.03, 0.25, strength)
    is_lost = rng.rand(len(image), 1, math.ceil(height / rows), math.ceil(width / columns)) < rate
    mask = is_lost.repeat_interleave(rows, 2).repeat_interleave(columns, 3)[..., :height, :width]
    fill_value = rng.sample_uniform(-1, 1.5, image).clamp(0, 1)
    return torch.lerp(image, fill_value, mask * rng.sample_uniform(0.5, 2, image).clamp(max=1))


def add_multiplicative_noise(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Add white noise in proportion to the signal."""
    noise = rng.randn(*image.shape)
    noise = torch.lerp(noise, noise[:, :1], rng.sample_mask(0.3, image))
    return image * (1 + interpolate_log(0.12, 0.75, strength) * noise)


def add_structured_noise(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Add noise with a random oriented band-pass spectrum, from a broad one to a single frequency."""
    height, width = image.shape[-2:]
    vertical_frequencies = torch.fft.fftfreq(height, device=rng.device)[:, None]
    angle = torch.atan2(vertical_frequencies, torch.fft.rfftfreq(width, device=rng.device))
    log_radius = (compute_frequency_radius(height, width, rng.device) + 1e-4).log()
    log_peak = interpolate_log(0.025, 0.5, rng.sample_uniform(0, 1, image)).log()
    bandwidth = interpolate_log(0.06, 1.5, rng.sample_uniform(0, 1, image))
    alignment = torch.cos(2 * (angle - rng.sample_uniform(0, math.pi, image))) - 1
    concentration = rng.sample_mask(0.6, image) * interpolate_log(1, 300, rng.sample_uniform(0, 1, image))
    amplitude = torch.exp(concentration * alignment - 0.5 * ((log_radius - log_peak) / bandwidth) ** 2)
    noise = standardize_field(torch.fft.irfft2(torch.fft.rfft2(rng.randn(*image.shape)) * amplitude, s=(height, width)))
    noise = torch.lerp(noise, noise[:, :1], rng.sample_mask(0.5, image))
    return image + interpolate_log(0.04, 0.2, strength) * (torch.tanh(3 * noise) if rng.sample_bool(0.25) else noise)


def _sample_camera_noise(image: Tensor, coarse_scales: tuple[float, float], exponent: Tensor, rng: Rng) -> Tensor:
    """Sample fine luma noise and coarse chroma noise, scaled by the pixel value to the power of `exponent`."""
    fine = sample_smooth_field(image, rng.sample_uniform(0.2, 0.9, image), rng)
    coarse = sample_smooth_field(image, rng.sample_uniform(*coarse_scales, image), rng, channels=4)
    noise = rng.sample_uniform(0.6, 1, image) * fine + rng.sample_uniform(0, 0.4, image) * coarse[:, :1]
    return (noise + rng.sample_uniform(0.25, 0.8, image) * coarse[:, 1:]) * (2 * image.clamp(min=0) + 0.25) ** exponent
