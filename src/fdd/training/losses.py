"""Losses between a restored batch and the clean one, both (B, 3, H, W) in [0, 1]."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fdd.ops.color import compute_luma
from fdd.ops.similarity import compute_ssim


def compute_frequency_loss(restored: Tensor, clean: Tensor) -> Tensor:
    """Return Eq. 7, with the norm read as the sum of magnitudes over each channel's spectrum."""
    return torch.fft.fft2(restored - clean).abs().mean((1, 2, 3)).log1p().mean()


@dataclass(frozen=True)
class PaperLoss:
    """Eq. 8. The defaults are the paper's weights."""

    l1: float = 1.0
    ssim: float = 0.2
    frequency: float = 0.1

    def __call__(self, restored: Tensor, clean: Tensor) -> Tensor:
        return (
            self.l1 * functional.l1_loss(restored, clean)
            - self.ssim * compute_ssim(restored, clean).mean()
            + self.frequency * compute_frequency_loss(restored, clean)
        )


def compute_band_loss(restored: Tensor, clean: Tensor, floor: float = 5e-5) -> Tensor:
    """Return the mean log squared error per image and octave, with luma weighted more than chroma.

    Under a plain distance, large tone errors dominate those of blur, and the network does not learn to deblur. Errors
    below `floor` have little effect.
    """
    error = restored - clean
    return _compute_log_energy(error + 0.5 * compute_luma(error), 4, floor)


def compute_color_loss(restored: Tensor, clean: Tensor, floor: float = 1e-5) -> Tensor:
    """Return the band loss of the chroma. A faint color cast misleads a model, but is negligible beside luma errors."""
    error = functional.avg_pool2d(restored - clean, 2)
    return _compute_log_energy(error - compute_luma(error), 3, floor)


def _compute_log_energy(error: Tensor, octave_count: int, floor: float) -> Tensor:
    """Return the mean log energy of `error` per image, in the finest `octave_count` octaves and in the residual."""
    energies = []
    for _ in range(octave_count):
        coarse = functional.avg_pool2d(error, 2)
        band = error - functional.interpolate(coarse, scale_factor=2, mode="bilinear")
        energies.append(band.square().mean((1, 2, 3)))
        error = coarse
    return (torch.stack([*energies, error.square().mean((1, 2, 3))]) + floor).log().mean()
