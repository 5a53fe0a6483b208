"""An expert: a U-Net for one degradation family, which predicts per-pixel kernels and a residual."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fdd.fast.deblur import Deconvolution
from fdd.fast.families import Family
from fdd.fast.radial_deblur import RadialDeconvolution
from fdd.fast.tone import EMBEDDING_SIZE, Tone, make_thumbnail
from fdd.ops.bands import extract_coarse_band, extract_fine_band
from fdd.ops.kernels import apply_kernels, normalize_kernels
from fdd.ops.tiling import ImageFunction
from fdd.ops.unet import UNet

BAND_CHANNELS = 28
UNSHUFFLED_CHANNELS = 3 * 4  # RGB at half resolution
KERNEL_CHANNELS = 2 * 9  # two 3x3 kernels
RESIDUAL_SCALE = 0.25
AMPLIFIED_RESIDUAL_SCALE = 0.03


class Expert(nn.Module):
    """Restores in two stages: `prepare` needs the full frame, and `forward` can run on tiles."""

    def __init__(self, family: Family) -> None:
        super().__init__()
        self.family = family
        self.tone = Tone(family.robust) if family.tone else None
        self.deconvolution = Deconvolution() if family.deblur else None
        self.radial_deconvolution = RadialDeconvolution() if family.radial else None
        self.uses_original = family.tone or family.deblur or family.radial
        self.multiple = 2 ** len(family.widths)
        input_channels = BAND_CHANNELS
        if self.uses_original:
            input_channels += UNSHUFFLED_CHANNELS
        if family.amplify:
            input_channels += UNSHUFFLED_CHANNELS
        self.trunk = UNet(
            input_channels,
            UNSHUFFLED_CHANNELS + KERNEL_CHANNELS,
            family.widths,
            embedding_size=EMBEDDING_SIZE if family.tone else 0,
            hidden_widths=family.inner,
        )

    def prepare(self, image: Tensor, get_thumbnail: ImageFunction = make_thumbnail) -> tuple[Tensor, Tensor | None]:
        """Deconvolve or tone-correct (B, 3, H, W) if the family does so. Also return the tone's embedding, if any."""
        if self.deconvolution is not None:
            image = self.deconvolution(image)
        if self.radial_deconvolution is not None:
            image = self.radial_deconvolution(image)
        return (image, None) if self.tone is None else self.tone(image, get_thumbnail(image))

    def forward(self, image: Tensor, prepared: Tensor, embedding: Tensor | None) -> Tensor:
        """Return the restored (B, 3, H, W), unclipped. `multiple` must divide H and W."""
        channels = _extract_input_bands(prepared)
        if self.uses_original:
            channels.append(functional.pixel_unshuffle(4 * image - 2, 2))
        if self.family.amplify:
            channels.append(functional.pixel_unshuffle(extract_coarse_band(image), 2))
        outputs = self.trunk(torch.cat(channels, 1), embedding)
        residual, logits = outputs[:, :UNSHUFFLED_CHANNELS], outputs[:, UNSHUFFLED_CHANNELS:]
        first, second = normalize_kernels(logits).unbind(1)
        filtered = prepared + apply_kernels(prepared, _upsample_kernels(first - second))
        scale = AMPLIFIED_RESIDUAL_SCALE if self.family.amplify else RESIDUAL_SCALE
        return filtered.add_(functional.pixel_shuffle(residual, 2), alpha=scale)


def _upsample_kernels(kernels: Tensor) -> Tensor:
    """Upsample (B, 9, H / 2, W / 2) kernels to (B, 1, 9, H, W): all channels of a 2x2 block share one kernel."""
    return functional.interpolate(kernels, scale_factor=2)[:, None]


def _extract_input_bands(image: Tensor) -> list[Tensor]:
    """Return 28 half-resolution channels: the pixel-unshuffled `image`, its amplified fine bands, and a constant.

    The detail that remains after a blur is far weaker than the image, and half-precision rounding would lose it.
    """
    half = functional.avg_pool2d(image, 2)
    return [
        functional.pixel_unshuffle(4 * image - 2, 2),
        functional.pixel_unshuffle(torch.tanh(48 * extract_fine_band(image)), 2),
        torch.tanh(24 * extract_fine_band(half)),
        torch.ones_like(half[:, :1]),  # differs from the zero padding, and so marks the frame's edge
    ]
