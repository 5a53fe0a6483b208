"""In-camera processing and storage of a captured image."""

import torch
from torch import Tensor

from fdd.training.degradations import digital
from fdd.training.degradations.codecs import apply_video_codec, simulate_jpeg
from fdd.training.degradations.fields import interpolate_log
from fdd.training.rng import Rng


def apply_camera_pipeline(image: Tensor, rng: Rng, max_compression: float = 1) -> Tensor:
    """Randomly denoise, sharpen and resample, then usually compress at a strength in [0, `max_compression`]."""
    if rng.sample_bool(0.15):
        sigma = rng.sample_uniform(0.7, 1.6, image)
        image = digital.apply_lee_filter(image, sigma, rng.sample_uniform(0.02, 0.15, image))
    if rng.sample_bool(0.15):
        sigma = rng.sample_uniform(0.6, 1.6, image)
        image = digital.apply_unsharp_mask(image, sigma, rng.sample_uniform(0.3, 1.3, image)).clamp(0, 1)
    if rng.sample_bool(0.3):
        factor = rng.host.uniform(1.1, 2.3)
        image = digital.resample_image(image, factor, rng.host.choice(("nearest", "bilinear", "bicubic")))
    if rng.sample_bool(0.22):
        return apply_video_codec(image, 18 + 20 * rng.host.uniform(0, max_compression), rng)
    if rng.sample_bool(0.8):
        image = simulate_jpeg(image, interpolate_log(92, 13, rng.sample_uniform(0, max_compression, image)))
    return quantize_to_8_bits(image)


def simulate_storage(image: Tensor, rng: Rng) -> Tensor:
    """Apply what any camera or file adds and is not a degradation: faint noise, high-quality JPEG, quantization."""
    if rng.sample_bool(0.15):
        image = image + rng.sample_uniform(0, 0.006, image) * rng.randn(*image.shape)
    image = image.clamp(0, 1)
    if rng.sample_bool(0.3):
        image = simulate_jpeg(image, rng.sample_uniform(55, 98, image))
    return quantize_to_8_bits(image)


def quantize_to_8_bits(image: Tensor) -> Tensor:
    """Clip to [0, 1] and round to 256 levels."""
    return torch.round(255 * image.clamp(0, 1)) / 255
