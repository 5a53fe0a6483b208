"""Water, dirt and objects on the lens or on a window in front of it."""

import torch
from torch import Tensor

from fdd.ops.color import compute_luma
from fdd.training.degradations.fields import (
    apply_gaussian_blur,
    displace_pixels,
    interpolate_log,
    sample_fractal_field,
    sample_smooth_field,
    standardize_field,
)
from fdd.training.rng import Rng


def add_droplets(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Add drops of water. Each refracts and blurs the scene, and its rim reflects light."""
    scale = interpolate_log(2, 14, rng.sample_uniform(0, 1, image))
    height = sample_smooth_field(image, scale, rng)
    mask = torch.sigmoid((height - 1.5 + 1.1 * strength) * rng.sample_uniform(4, 20, image))
    slope = torch.cat(torch.gradient(height, dim=(3, 2)), 1) * scale
    refracted = displace_pixels(image, slope * scale * rng.sample_uniform(-1, 4, image))
    refracted = apply_gaussian_blur(refracted, 0.4 + scale * rng.sample_uniform(0, 0.3, image))
    tint = rng.sample_uniform(0.6, 1, image) * rng.sample_uniform(0.85, 1.05, image, channels=3)
    reflectance = rng.sample_uniform(-0.1, 0.3, image) + rng.sample_uniform(-0.25, 0.25, image) * slope[:, 1:]
    rim = 4 * mask * (1 - mask) * reflectance
    return torch.lerp(image, torch.lerp(refracted, tint, rng.sample_uniform(0, 0.4, image)), mask) + rim * tint


def add_dirt(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Add small, nearly opaque blobs of mud, dust or snow."""
    field = sample_smooth_field(image, interpolate_log(1, 9, rng.sample_uniform(0, 1, image)), rng)
    roughness = rng.sample_uniform(0, 0.3, image)
    field = field + roughness * sample_smooth_field(image, rng.sample_uniform(0.6, 2, image), rng)
    mask = torch.sigmoid((field - 1.7 + 1.3 * strength) * rng.sample_uniform(3, 25, image))
    return torch.lerp(image, _sample_dirt_color(image, rng), mask * rng.sample_uniform(0.65, 1.3, image).clamp(max=1))


def add_smudge(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Blur part of the frame and lower its contrast, as grease does."""
    field = sample_smooth_field(image, image.shape[-1] * rng.sample_uniform(0.06, 0.2, image), rng)
    mask = torch.sigmoid((field + 1.2 * strength) * rng.sample_uniform(2, 6, image))
    blurred = apply_gaussian_blur(image, rng.sample_uniform(2, 6, image))
    smeared = torch.lerp(blurred, rng.sample_uniform(0.5, 0.9, image), rng.sample_uniform(0.15, 0.5, image))
    return torch.lerp(image, smeared, mask * rng.sample_uniform(0.7, 1, image))


def add_textured_glass(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Add a pale layer whose texture is the detail of another image in the batch, like ice or a reflection."""
    source = compute_luma(image.roll(1, 0)).flip(2)
    if rng.sample_bool(0.6):
        row = torch.cat([source, source.flip(3)], 3)
        source = torch.cat([row, row.flip(2, 3)], 2)[..., ::2, ::2]
    detail = source - rng.sample_uniform(0.3, 1, image) * apply_gaussian_blur(source, rng.sample_uniform(2, 7, image))
    detail = torch.tanh(standardize_field(detail) * (rng.sample_mask(0.7, image) - 0.5))
    noise_weight = rng.sample_uniform(0, 0.5, image)
    noise = sample_fractal_field(image, rng.sample_uniform(0.5, 2, image), rng)
    detail = standardize_field(detail + noise_weight * noise)
    layer = (rng.sample_uniform(0.3, 0.8, image) + rng.sample_uniform(0.06, 0.24, image) * detail).clamp(1e-4, 1)
    blueness = rng.sample_uniform(-0.3, 1, image).clamp(min=0) ** 2
    layer = layer ** (1 + torch.cat([blueness, 0.1 * blueness, -0.3 * blueness], 1))
    transmission = 0.95 - 0.4 * strength * rng.sample_uniform(0.6, 1.2, image)
    return image * transmission + layer * interpolate_log(0.35, 0.9, strength)


def sample_blockage(image: Tensor, rng: Rng) -> tuple[Tensor, Tensor]:
    """Return the colors and the opacity of mud, tape or a hand on the lens: large, and far out of focus."""
    size = image.shape[-1]
    field = sample_smooth_field(image, size * interpolate_log(0.035, 0.25, rng.sample_uniform(0, 1, image)), rng)
    roughness = rng.sample_uniform(0, 0.3, image)
    field = field + roughness * sample_smooth_field(image, size * rng.sample_uniform(0.01, 0.03, image), rng)
    field = field - rng.sample_uniform(-0.9, 0.9, image) + 2 * rng.sample_mask(0.15, image)
    opacity = torch.sigmoid(field * interpolate_log(3, 16, rng.sample_uniform(0, 1, image)))
    shading_std = rng.sample_uniform(0, 0.35, image)
    shading = 1 + shading_std * sample_smooth_field(image, size * rng.sample_uniform(0.02, 0.1, image), rng)
    colors = _sample_dirt_color(image, rng) * rng.sample_uniform(0.1, 1, image)
    colors = colors * rng.sample_uniform(0.9, 1.1, image, channels=3)
    return (colors * shading).clamp(0, 1), opacity * rng.sample_uniform(0.8, 1.3, image).clamp(max=1)


def _sample_dirt_color(image: Tensor, rng: Rng) -> Tensor:
    warmth = rng.sample_uniform(0, 0.7, image) * rng.sample_mask(0.7, image)
    brightness = 0.04 + 0.9 * rng.sample_uniform(0, 1, image) ** 2
    return brightness * torch.cat([torch.ones_like(warmth), 1 - warmth / 2, 1 - warmth], 1)
