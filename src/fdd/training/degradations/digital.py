"""Compression, loss of resolution or bit depth, and excessive processing."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fdd.ops.color import compute_luma
from fdd.training.degradations.codecs import apply_video_codec, simulate_jpeg
from fdd.training.degradations.fields import convolve_image, interpolate_log, make_gaussian_kernel, make_pixel_grid
from fdd.training.rng import Rng


def add_jpeg_artifacts(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Compress with JPEG at a quality from 28 down to 4."""
    return simulate_jpeg(image, interpolate_log(28, 4, strength))


def pixelate_image(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Downsample, and upsample without interpolation. The batch shares a grid, whose size its mean strength sets."""
    factor = 2.2 + 3.2 * float(strength.mean())
    if rng.sample_bool(0.5):
        factor = round(factor)
    height, width = image.shape[-2:]
    rows, columns = (_make_pooling_matrix(size, factor, rng) for size in (height, width))
    return rows @ image @ columns


def posterize_image(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Quantize each channel to between twelve and three levels, by rounding or by truncation."""
    steps = interpolate_log(11, 2, strength).round()
    truncation_mask = rng.sample_mask(0.4, image)
    return (image * (steps + 0.999 * truncation_mask) + 0.5 * (1 - truncation_mask)).floor() / (steps + truncation_mask)


def add_video_artifacts(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Compress with a video codec at a low bit rate. The batch shares a quantizer, which its mean strength sets."""
    return apply_video_codec(image, 33 + 15 * float(strength.mean()), rng)


def drop_macroblocks(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Replace the macroblocks that a decoder lost with a flat color, or with displaced pixels."""
    size = rng.host.choice((8, 16))
    height, width = image.shape[-2:]
    loss_rate = interpolate_log(0.04, 0.25, strength)
    is_lost = rng.rand(len(image), 1, math.ceil(height / size), math.ceil(width / size)) < loss_rate
    mask = is_lost.repeat_interleave(size, 2).repeat_interleave(size, 3)[..., :height, :width]
    if rng.sample_bool(0.4):
        return torch.where(mask, image.roll((rng.host.randint(3, 16), rng.host.randint(-16, 16)), (2, 3)), image)
    return torch.where(mask, rng.sample_uniform(0, 0.6, image, channels=rng.host.choice((1, 3))), image)


def reduce_resolution(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Downsample, and upsample with interpolation."""
    return resample_image(image, 2.6 + 3 * float(strength.mean()), rng.host.choice(("bilinear", "bicubic")))


def dither_image(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Quantize each channel to between eight and two levels, with ordered or random dithering."""
    rows, columns = make_pixel_grid(image)
    if rng.sample_bool(0.5):
        offsets = (rng.host.choice((0.25, 0.375, 0.618)) * rows + rng.host.choice((0.5, 0.4375, 0.755)) * columns) % 1
    else:
        offsets = rng.rand(len(image), 1, *image.shape[-2:])
    steps = interpolate_log(7, 1, strength).round()
    return (image * steps + offsets).floor() / steps


def oversharpen_image(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Sharpen until every edge has a halo."""
    return apply_unsharp_mask(image, rng.sample_uniform(0.9, 2, image), interpolate_log(2.5, 8, strength))


def oversmooth_image(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Denoise so strongly that texture is lost."""
    return apply_lee_filter(image, rng.sample_uniform(1.4, 2, image), interpolate_log(0.06, 0.25, strength))


def apply_unsharp_mask(image: Tensor, sigma: Tensor, amount: Tensor) -> Tensor:
    """Apply an unsharp mask."""
    return image + amount * (image - convolve_image(image, make_gaussian_kernel(sigma)))


def apply_lee_filter(image: Tensor, sigma: Tensor, noise_std: Tensor) -> Tensor:
    """Apply Lee's filter, which smooths where the local standard deviation is below `noise_std` and keeps edges."""
    smooth = convolve_image(image, make_gaussian_kernel(sigma))
    variance = convolve_image(compute_luma(image - smooth).square(), make_gaussian_kernel(sigma)).clamp(min=0)
    return torch.lerp(smooth, image, variance / (variance + noise_std.square()))


def resample_image(image: Tensor, factor: float, mode: str) -> Tensor:
    """Downsample by `factor`, and upsample to the original size with the interpolation `mode`."""
    size = [max(1, round(length / factor)) for length in image.shape[-2:]]
    small = functional.interpolate(image, size, mode="bilinear", antialias=mode != "bilinear")
    return functional.interpolate(small, image.shape[-2:], mode=mode).clamp(0, 1)


def _make_pooling_matrix(size: int, factor: float, rng: Rng) -> Tensor:
    """Return the (size, size) matrix that averages over cells of `factor` pixels, at a random offset or none."""
    is_shifted = rng.sample_bool(0.3)
    offset = rng.host.uniform(0, factor)
    cells = ((torch.arange(size, device=rng.device) + (offset if is_shifted else 0.0)) / factor).floor()
    same_cell = (cells[:, None] == cells).float()
    return same_cell / same_cell.sum(1)
