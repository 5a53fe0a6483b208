"""Tone correction, which kernels that sum to one cannot perform: exposure, contrast and airlight."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fdd.ops.bands import compute_rms
from fdd.ops.resizing import resize_antialiased
from fdd.ops.unet import PooledEncoder, UNet

THUMBNAIL_SIZE = 64
EMBEDDING_SIZE = 48
MAX_LOG_GAIN = 4.0


class NormalizedThumbnail(NamedTuple):
    """A 64x64 thumbnail, both unnormalized and at unit contrast, with the statistics that relate the two."""

    channels: Tensor  # (B, 7, 64, 64)
    mean: Tensor  # (B, 3, 1, 1)
    std: Tensor  # (B, 1, 1, 1)


def make_thumbnail(image: Tensor) -> Tensor:
    """Return the (B, 3, 64, 64) thumbnail of (B, 3, H, W), of any size."""
    return resize_antialiased(image, THUMBNAIL_SIZE)


def clip_outliers(thumbnail: Tensor) -> Tensor:
    """Clip `thumbnail` to a range that is independent of its brightest and darkest eighths."""
    samples = thumbnail[..., ::2, ::2].flatten(2)
    extrema = torch.stack([samples.amax(1), -samples.amin(1)])
    ranked = extrema.topk(extrema.shape[2] // 2).values
    median, octile = ranked[..., -1], ranked[..., ranked.shape[2] // 4]
    upper_bound, negated_lower_bound = (median + 3 * (octile - median) + 0.03)[..., None, None, None].unbind()
    return torch.minimum(torch.maximum(thumbnail, -negated_lower_bound), upper_bound)


def normalize_thumbnail(thumbnail: Tensor) -> NormalizedThumbnail:
    """Return the network input that the gate and the tone compute from `thumbnail`."""
    mean = thumbnail.mean((2, 3), keepdim=True)
    std = compute_rms(thumbnail - mean) + 0.002
    contrast = (std.log() / 2 + 1).expand_as(thumbnail[:, :1])
    return NormalizedThumbnail(torch.cat([4 * thumbnail - 2, (thumbnail - mean) / std, contrast], 1), mean, std)


class Tone(nn.Module):
    """Predicts a smooth gain and offset from the thumbnail, so that the correction is independent of frame size.

    Takes (B, 3, H, W) in [0, 1] and its thumbnail. Returns the corrected frame, and a (B, EMBEDDING_SIZE) embedding.
    """

    def __init__(self, robust: bool) -> None:
        super().__init__()
        self.robust = robust
        self.summary = PooledEncoder(7, (16, 32, 48))
        self.describe = nn.Sequential(nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, EMBEDDING_SIZE), nn.Tanh())
        self.fields = UNet(4 * 7, 9, (24, 32, 48), embedding_size=EMBEDDING_SIZE)

    def forward(self, image: Tensor, thumbnail: Tensor) -> tuple[Tensor, Tensor]:
        channels, mean, std = normalize_thumbnail(clip_outliers(thumbnail) if self.robust else thumbnail)
        embedding = self.describe(self.summary(channels))
        fields = self.fields(functional.pixel_unshuffle(channels, 2), embedding)
        log_gain, airlight, brightness = fields.unflatten(1, (3, 3)).unbind(1)
        # The channels share most of their gain, or else the correction would shift the hue.
        log_gain = log_gain.mean(1, keepdim=True) + (0.5 if self.robust else 0.1) * log_gain
        gain = torch.exp(MAX_LOG_GAIN * torch.tanh(log_gain / MAX_LOG_GAIN))
        offset = mean + 0.25 * brightness - gain * (mean + std * airlight)
        gain, offset = (functional.interpolate(field, image.shape[-2:], mode="bilinear") for field in (gain, offset))
        corrected = offset.addcmul_(gain, image)
        # The gain that a dark frame needs would put a lamp far outside the U-Net's training range.
        return corrected.clamp(-0.5, 1.5) if self.robust else corrected, embedding
