"""Precipitation in the air, and ice and scratches on the lens."""

import math

import torch
from torch import Tensor

from fdd.ops.blur_kernels import make_disk_kernel, make_streak_kernel
from fdd.ops.color import compute_luma
from fdd.training.degradations.fields import (
    convolve_image,
    interpolate_log,
    make_gaussian_kernel,
    make_pixel_grid,
    normalize_range,
    sample_fractal_field,
    sample_smooth_field,
    standardize_field,
)
from fdd.training.rng import Rng


def add_precipitation(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Brighten and desaturate the scene, and add two layers of streaks, from thin rain to thick snow."""
    desaturated = torch.lerp(image, compute_luma(image), rng.sample_uniform(0, 1, image))
    brightened = desaturated * rng.sample_uniform(1, 1.8, image)
    brightened = torch.maximum(image, brightened + rng.sample_uniform(0.25, 0.7, image))
    scene = torch.lerp(image, brightened, (0.15 + 0.4 * strength) * rng.sample_uniform(0.3, 1.1, image))
    direction = math.pi / 2 + rng.sample_uniform(-0.9, 0.9, image)
    size = rng.sample_uniform(0.3, 2, image)
    length = rng.sample_uniform(3, 36, image)
    for _ in range(2):
        threshold = 2.5 - 1.5 * strength + rng.sample_uniform(-0.3, 0.3, image)
        field = sample_smooth_field(image, size * rng.sample_uniform(0.8, 1.25, image), rng)
        drops = (4 * (field - threshold)).clamp(0, 1)
        fade = rng.sample_mask(0.5, image) * rng.sample_uniform(1, 3, image)
        streaks = convolve_image(
            drops, make_streak_kernel(direction + rng.sample_uniform(-0.1, 0.1, image), length, fade)
        )
        scene = scene + streaks * rng.sample_uniform(0.7, 1.5, image)
    return scene


def add_rain(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Add a gray mist, and many thin, faint streaks at three distances."""
    scene = torch.lerp(image, rng.sample_uniform(0.4, 0.8, image), rng.sample_uniform(0, 0.35, image))
    direction = math.pi / 2 + rng.sample_uniform(-0.6, 0.6, image)
    length = rng.sample_uniform(8, 36, image)
    for distance in (1, 1.5, 2.2):
        density = distance * interpolate_log(0.002, 0.014, strength)
        drops = (rng.rand(len(image), 1, *image.shape[-2:]) < density).float()
        angle = direction + rng.sample_uniform(-0.06, 0.06, image)
        streaks = convolve_image(drops, make_streak_kernel(angle, length / distance, 0 * length))
        streaks = convolve_image(streaks, make_gaussian_kernel(rng.sample_uniform(0.3, 1, image) / distance))
        opacity = (streaks * length * rng.sample_uniform(0.2, 0.8, image) / distance**2).clamp(0, 1)
        scene = scene + (1.1 - scene) * opacity
    return scene


def add_snowflakes(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Add white flakes, from sharp points to defocused disks near the lens."""
    for radius in (0.8, 1.6, 3):
        seeds = rng.rand(len(image), 1, *image.shape[-2:]) < interpolate_log(0.003, 0.025, strength) / radius**2
        size = radius * rng.sample_uniform(0.7, 1.4, image)
        flakes = (
            math.pi * size**2 * convolve_image(seeds.float(), make_disk_kernel(size, 0.25 * size)[..., 30:-30, 30:-30])
        )
        brightness = rng.sample_uniform(0.85, 1, image)
        image = torch.lerp(image, brightness, (flakes * rng.sample_uniform(0.5, 1.2, image)).clamp(0, 1))
    return image


def add_scratches(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Add thin light or dark lines: curved like cracks and cobwebs, or straight like the wires of a fence."""
    if rng.sample_bool(0.5):
        field = sample_smooth_field(image, interpolate_log(24, 9, strength), rng, channels=2)
        slope = torch.hypot(*torch.gradient(field, dim=(2, 3)))
        distance = field.abs() / (slope + 1e-4)
    else:
        rows, columns = make_pixel_grid(image)
        period = interpolate_log(48, 14, strength)
        angle = rng.sample_uniform(0, math.pi, image)
        angle = angle + rng.sample_uniform(1, 2, image) * torch.arange(2, device=rng.device)[:, None, None]
        distance = ((rows * angle.sin() + columns * angle.cos()) % period - period / 2).abs()
    lines = (rng.sample_uniform(0.9, 1.8, image) - distance.amin(1, keepdim=True)).clamp(0, 1)
    brightness = rng.sample_uniform(-0.5, 1.5, image).clamp(0, 1)
    return torch.lerp(image, brightness, lines * rng.sample_uniform(0.6, 1, image))


def add_ice(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Attenuate the scene, and add a bright, uneven layer of ice with ridges, needles and grain."""
    sharpness = rng.sample_uniform(2, 9, image)
    ridges = torch.exp(-sharpness * sample_fractal_field(image, rng.sample_uniform(1, 1.9, image), rng).abs())
    grains = sample_fractal_field(image, rng.sample_uniform(0.2, 1.2, image), rng)
    highlights = (sample_smooth_field(image, rng.sample_uniform(0.4, 1.5, image), rng) - 1.2).clamp(min=0)
    components = 3.5 * ridges, grains, 4 * highlights, 2.5 * _sample_ice_needles(image, rng)
    texture = sum(rng.sample_uniform(0, 1, image) ** 2 * component for component in components)
    coverage = normalize_range(sample_fractal_field(image, rng.sample_uniform(1.3, 2.3, image), rng))
    patches = torch.sigmoid((coverage - rng.sample_uniform(0, 0.7, image)) * rng.sample_uniform(2, 14, image))
    texture = convolve_image(texture * (0.4 + patches), make_gaussian_kernel(rng.sample_uniform(0.2, 0.8, image)))
    texture = standardize_field(texture)
    layer = rng.sample_uniform(0.25, 0.75, image) + 0.04 * 6 ** rng.sample_uniform(0, 1, image) * texture
    layer = (layer + rng.sample_uniform(0, 0.8, image) * (torch.lerp(coverage, patches, 0.4) - 0.5)).clamp(0, 1)
    blueness = rng.sample_uniform(-0.4, 1.25, image).clamp(min=0) ** 2
    tint = torch.cat([blueness, blueness * rng.sample_uniform(-0.3, 0.2, image), -0.35 * blueness], 1)
    layer = (layer + 1e-4) ** (1 + tint + rng.sample_uniform(-0.1, 0.1, image, channels=3))
    transmission = 0.95 - 0.4 * strength * rng.sample_uniform(0.6, 1.2, image)
    return image * transmission + layer * interpolate_log(0.35, 0.9, strength)


def _sample_ice_needles(image: Tensor, rng: Rng) -> Tensor:
    """Sample regions of ice crystals, each with its own orientation and brightness, with random side lighting."""
    region_logits = sample_smooth_field(image, rng.sample_uniform(4, 24, image), rng, channels=4)
    length = rng.sample_uniform(6, 60, image)
    needles = []
    for _ in range(4):
        field = sample_smooth_field(image, rng.sample_uniform(0.4, 1.8, image), rng)
        seeds = (field - rng.sample_uniform(-1, 1.8, image)).clamp(min=0)
        grain = convolve_image(seeds, make_streak_kernel(rng.sample_uniform(0, math.pi, image), length, 0 * length))
        needles.append(standardize_field(grain))
    grains = torch.cat(needles, 1)
    # Adding the oriented texture to the logits makes the region boundaries jagged.
    weights = (10 * region_logits + rng.sample_uniform(0, 5, image) * grains).softmax(1)
    relief = (weights * (grains + rng.sample_uniform(-1.5, 1.5, image, channels=4))).sum(1, keepdim=True)
    shading = relief - relief.roll((rng.host.choice((-1, 1)), rng.host.choice((-1, 1))), (2, 3))
    return standardize_field(relief + rng.sample_uniform(-1, 1, image) * shading)
