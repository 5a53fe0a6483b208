"""Augmentations whose outputs are still clean images. All take and return (B, 3, H, W) in [0, 1]."""

import torch
from torch import Tensor
from torch.nn import functional

from fdd.ops.bands import extract_fine_band
from fdd.ops.color import compute_luma
from fdd.training.degradations.fields import convolve_image, make_gaussian_kernel, sample_smooth_field
from fdd.training.rng import Rng

MIN_HIGHLIGHT = 0.5


def jitter_color(images: Tensor, rng: Rng) -> Tensor:
    """Randomize the saturation, gamma, white balance and gain within the range of clean images."""
    saturation = rng.sample_uniform(0.5, 1.1, images) * rng.sample_mask(0.96, images)
    images = torch.lerp(compute_luma(images), images, saturation).clamp(1e-6, 1)
    images = images ** rng.sample_uniform(0.85, 1.35, images)
    # Dusk and overcast light are not degradations, and a task model was probably trained on them.
    dusk = images ** rng.sample_uniform(1, 1.6, images) * rng.sample_uniform(0.55, 1, images)
    dusk = dusk + rng.sample_uniform(0, 0.06, images)
    images = torch.lerp(images, dusk, rng.sample_mask(0.25, images))
    images = images * rng.sample_uniform(0.93, 1.05, images, channels=3) * rng.sample_uniform(0.9, 1.3, images)
    # A crop that is all shadow would label an underexposed frame as clean. A clean night scene has highlights.
    min_highlight = (0.9 - 1.5 * images.mean((1, 2, 3), keepdim=True)).clamp(min=MIN_HIGHLIGHT)
    return (images * (min_highlight / _measure_highlight(images, 32)).clamp(min=1)).clamp(0, 1)


def jitter_sharpness(images: Tensor, rng: Rng, upsample_probability: float = 0.3) -> Tensor:
    """Randomly upsample, sharpen or blur, to imitate other cameras.

    Downsampled training images are sharp, but most full-size camera images are soft or artificially sharpened.
    """
    if rng.sample_bool(upsample_probability):
        size = images.shape[-2:]
        zoom = 4.5 ** rng.host.uniform(0.1, 1)
        corner = images[..., : round(size[0] / zoom), : round(size[1] / zoom)]
        return functional.interpolate(corner, size, mode=rng.host.choice(("bilinear", "bicubic"))).clamp(0, 1)
    if rng.sample_bool(0.2):
        return (images + rng.sample_uniform(0.2, 2, images) * extract_fine_band(images)).clamp(0, 1)
    if rng.sample_bool(0.3):
        return convolve_image(images, make_gaussian_kernel(rng.sample_uniform(0.3, 0.65, images))).clamp(0, 1)
    return images


def simulate_dark_close_ups(images: Tensor, rng: Rng) -> Tensor:
    """Imitate dark objects in good light, which have deeper shadows than an unlit room and far less detail."""
    images = jitter_sharpness(images, rng, upsample_probability=1) ** rng.sample_uniform(1.2, 2.4, images)
    return (images * rng.sample_uniform(0.36, 0.6, images) / _measure_highlight(images, 12)).clamp(0, 1)


def jitter_scene(images: Tensor, rng: Rng) -> Tensor:
    """Randomize the content. A gate that memorizes a few hundred images scores every unfamiliar scene as degraded."""
    if rng.sample_bool(0.1):
        images = images[:, rng.host.sample(range(3), 3)]
    if rng.sample_bool(0.1):
        images = images.rot90(rng.host.randint(1, 3), (2, 3)).contiguous()
    if rng.sample_bool(0.12):
        # Shallow depth of field: a sharp subject on a blurred background.
        subject = sample_smooth_field(images, images.shape[-1] * rng.sample_uniform(0.1, 0.25, images), rng)
        background = convolve_image(images, make_gaussian_kernel(rng.sample_uniform(1.5, 4, images)))
        images = torch.lerp(background, images, torch.sigmoid(8 * (subject - rng.sample_uniform(-0.5, 0.7, images))))
    if rng.sample_bool(0.25):
        # Twice the detail, with the aliasing of downsampling without a low-pass filter.
        half = images[..., ::2, ::2]
        row = torch.cat([half, half.flip(3)], 3)
        images = torch.cat([row, row.flip(2)], 2)
    return images


def _measure_highlight(images: Tensor, cell_count: int) -> Tensor:
    """Return the (B, 1, 1, 1) maximum over a grid about `cell_count` cells wide, plus an offset for safe division."""
    return functional.avg_pool2d(images, max(images.shape[-1] // cell_count, 2)).amax((1, 2, 3), keepdim=True) + 0.005
