"""Blur and geometric distortion from the lens, the medium in front of it, and motion."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fdd.ops import blur_kernels
from fdd.training.degradations.fields import (
    apply_gaussian_blur,
    convolve_image,
    displace_pixels,
    interpolate_log,
    make_gaussian_kernel,
    make_pixel_grid,
    sample_smooth_field,
)
from fdd.training.rng import Rng


class Blur(NamedTuple):
    """A batch's kernels, with the indices and the kernels of the nearest entries in the blur catalog."""

    kernels: Tensor
    catalog_indices: Tensor
    catalog_kernels: Tensor


def sample_disk_blur(strength: Tensor, rng: Rng) -> Blur:
    """Sample disk kernels with a random edge softness, some of them elliptical."""
    radius = 2 + 10.5 * strength
    aspect_ratio = 1 + rng.sample_mask(0.15, strength) * rng.sample_uniform(-0.1, 0.1, strength)
    edge_width = 0.15 + 0.12 * radius * rng.sample_uniform(0, 1, strength) ** 3
    catalog_indices = blur_kernels.find_disk_index(radius).flatten(1)
    kernels = blur_kernels.make_disk_kernel(radius, edge_width, aspect_ratio)
    return Blur(kernels, catalog_indices, blur_kernels.make_catalog_kernels(catalog_indices))


def sample_halo_blur(strength: Tensor, rng: Rng) -> Blur:
    """Sample halo kernels with a random tail falloff. The catalog index depends on the core width only."""
    width = interpolate_log(6, 18, strength)
    falloff = rng.sample_uniform(2.4, 4, strength)
    catalog_indices = blur_kernels.find_halo_index(width).flatten(1)
    kernels = blur_kernels.make_halo_kernel(width * (falloff / blur_kernels.HALO_FALLOFF) ** 0.7, falloff)
    return Blur(kernels, catalog_indices, blur_kernels.make_catalog_kernels(catalog_indices))


def sample_streak_blur(strength: Tensor, rng: Rng) -> Blur:
    """Sample motion kernels with a random direction, curvature and jitter, and a uniform or fading intensity."""
    angle = rng.sample_uniform(0, 2 * math.pi, strength)
    fade = rng.sample_mask(0.55, strength) * rng.sample_uniform(1.3, 2.7, strength)
    curvature = rng.sample_mask(0.2, strength) * rng.sample_uniform(-0.4, 0.4, strength)
    length = (6 + 30 * strength) * (1 + 0.45 * (fade > 0))
    kernel_size = 2 * blur_kernels.KERNEL_RADIUS + 1
    jitter = rng.sample_uniform(0, 0.25, strength) * rng.randn(len(strength), 1, kernel_size, kernel_size)
    catalog_indices = blur_kernels.find_streak_index(angle, length, fade).flatten(1)
    kernels = blur_kernels.make_streak_kernel(angle, length, fade, curvature, jitter)
    return Blur(kernels, catalog_indices, blur_kernels.make_catalog_kernels(catalog_indices, angle))


def apply_blur(image: Tensor, blur: Blur, rng: Rng) -> Tensor:
    """Apply `blur`, sometimes in linear light as a lens does, with reflection or replication padding."""
    gamma = 2.2 if rng.sample_bool(0.15) else 1
    return convolve_image(image**gamma, blur.kernels, reflect=rng.sample_bool(0.5)).clamp(min=0) ** (1 / gamma)


def add_defocus_blur(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Blur with a disk kernel, as an out-of-focus lens does."""
    return apply_blur(image, sample_disk_blur(strength, rng), rng)


def add_halo_blur(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Blur with a halo kernel, as scattering by condensation, grease or the atmosphere does."""
    return apply_blur(image, sample_halo_blur(strength, rng), rng)


def add_motion_blur(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Blur with a streak kernel, as motion perpendicular to the optical axis does."""
    return apply_blur(image, sample_streak_blur(strength, rng), rng)


def add_camera_shake(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Blur along a random walk of varying speed."""
    steps = rng.randn(len(image), 2, 1) + 0.22 * rng.randn(len(image), 2, 48).cumsum(2)
    path = steps.cumsum(2)
    path = path - path.mean(2, keepdim=True)
    path = path * (interpolate_log(3, 14, strength)[:, 0] / path.abs().amax((1, 2), keepdim=True))
    rows, columns = (1 - (path[..., None] - torch.arange(-16, 17, device=rng.device)).abs()).clamp(min=0).unbind(1)
    return convolve_image(image, (rows.transpose(1, 2) @ columns)[:, None], reflect=True)


def add_box_blur(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Blur with a square box filter."""
    rows, columns = blur_kernels.make_kernel_grid(rng.device, 10)
    radius = interpolate_log(2.5, 8, strength)
    return convolve_image(image, (radius - rows.abs()).clamp(0, 1) * (radius - columns.abs()).clamp(0, 1), reflect=True)


def add_gaussian_blur(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Blur with a Gaussian, as software does."""
    return apply_gaussian_blur(image, interpolate_log(1.3, 6.5, strength))


def add_rotational_blur(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Average 16 small rotations about a random center, as when the camera rolls during the exposure."""
    rows, columns = make_pixel_grid(image)
    center = rng.sample_uniform(-0.7, 0.7, image, channels=2) * image.shape[-1]
    tangent = torch.cat(torch.broadcast_tensors(center[:, 1:] - rows, columns - center[:, :1]), 1)
    for level in range(2, 6):
        shift = tangent * interpolate_log(10, 36, strength) / (image.shape[-1] * 2**level)
        image = (displace_pixels(image, shift) + displace_pixels(image, -shift)) / 2
    return image


def add_frosted_glass(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Displace each pixel randomly, between two Gaussian blurs."""
    first_kernel, second_kernel = (
        make_gaussian_kernel((0.5 + 1.2 * strength) * rng.sample_uniform(0.6, 1.2, image)) for _ in range(2)
    )
    field = sample_smooth_field(image, rng.sample_uniform(0, 0.8, image), rng, channels=2)
    radius = (0.8 + 3.2 * strength) * rng.sample_uniform(0.7, 1.2, image)
    return convolve_image(
        displace_pixels(convolve_image(image, first_kernel), radius * field, "nearest"), second_kernel
    )


def add_zoom_blur(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Blur radially, as motion along the optical axis does, about the image center or a point near it."""
    rows, columns = make_pixel_grid(image)
    center = rng.sample_uniform(-1, 1, image, channels=2)
    center = center * (0.7 + 0.2 * image.shape[-1] * rng.sample_mask(0.2, image))
    outward = torch.cat(torch.broadcast_tensors(columns - center[:, :1], rows - center[:, 1:]), 1)
    log_zoom = 0.05 + 0.28 * strength
    blurred = image
    # Each level doubles the number of copies. A camera that averages short exposures records only a few.
    for level in range(1, 1 + rng.host.randint(3, 5)):
        blurred = (blurred + displace_pixels(blurred, outward * torch.expm1(-log_zoom / 2**level))) / 2
    return torch.lerp(blurred, image, rng.sample_uniform(0, 0.15, image))


def add_turbulence(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Warp by a smooth random field, as hot air or wet glass does."""
    scale = rng.sample_uniform(1.5, 6, image)
    shift_std = interpolate_log(0.9, 3, strength) * (scale / 4).sqrt()
    return displace_pixels(image, shift_std * sample_smooth_field(image, scale, rng, channels=2))


def add_chromatic_aberration(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Shift the red and the blue channel in opposite directions."""
    angle = rng.sample_uniform(0, 2 * math.pi, image)
    shift = interpolate_log(1.5, 5, strength) * torch.cat([angle.cos(), angle.sin()], 1)
    red, green, blue = image.split(1, 1)
    blue_shift = -shift * rng.sample_uniform(0.5, 1.2, image)
    return torch.cat([displace_pixels(red, shift), green, displace_pixels(blue, blue_shift)], 1)


def add_ghosting(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Blend with a shifted copy, like a reflection in a window or an echo in a cable."""
    angle = rng.sample_uniform(0, 2 * math.pi, image)
    shift = interpolate_log(3, 9, strength) * torch.cat([angle.cos(), angle.sin()], 1)
    return torch.lerp(image, displace_pixels(image, shift), rng.sample_uniform(0.3, 0.45, image))


def add_line_jitter(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Shift the rows horizontally: each by a random offset, or alternately, as interlacing does under motion."""
    rows = make_pixel_grid(image)[0]
    offsets = rng.randn(len(image), 1, *rows.shape) if rng.sample_bool(0.5) else 2 * (rows.floor() % 2) - 1
    offsets = interpolate_log(1, 4, strength) * offsets
    return displace_pixels(image, torch.cat([offsets, 0 * offsets], 1))


def apply_random_filter(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Convolve with a random 5x5 kernel of unit sum, which gives ringing, echoes and color fringes."""
    kernel = rng.randn(len(image), 3, 5, 5)
    kernel = torch.lerp(kernel, kernel[:, :1], rng.sample_mask(0.5, image))
    kernel = (kernel - kernel.mean((2, 3), keepdim=True)) * interpolate_log(0.12, 0.5, strength)
    kernel[..., 2, 2] += 1
    return convolve_image(image, kernel, reflect=True)
