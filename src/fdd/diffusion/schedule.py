"""Noise levels, and the forward process and its inverse at a level."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from fdd.runtime.devices import to_device

RESPACED_STEPS = 100
SKIP_POWER = 2


@dataclass(frozen=True)
class Level:
    """One noise level for each image: the prior's (B,) timestep, and the paper's (B, 1, 1, 1) alpha-bar.

    A step from this level replaces `span` steps of the full schedule.
    """

    timestep: Tensor
    alpha_bar: Tensor
    span: int = 1

    @classmethod
    def from_timesteps(cls, alpha_bars: Tensor, timestep: Tensor) -> Self:
        """Return the levels of the schedule `alpha_bars` at (B,) timesteps."""
        return cls(timestep, alpha_bars[timestep][:, None, None, None])

    def add_noise(self, clean: Tensor, noise: Tensor) -> Tensor:
        """Sample the forward process, q(x_t | x_0)."""
        return torch.addcmul(self.alpha_bar.sqrt() * clean, (1 - self.alpha_bar).sqrt(), noise)

    def remove_noise(self, noisy: Tensor, noise: Tensor) -> Tensor:
        """Return the clean estimate of Eq. 2."""
        return torch.addcmul(self.alpha_bar.rsqrt() * noisy, (1 / self.alpha_bar - 1).sqrt(), noise, value=-1)


def make_linear_alpha_bars(length: int = 1000) -> Tensor:
    """Return the alpha-bars of DDPM and ADM, whose betas increase linearly from 1e-4 to 0.02."""
    return (1 - torch.linspace(1e-4, 0.02, length, dtype=torch.float64)).cumprod(0).float()


def make_respaced_levels(alpha_bars: Tensor, steps: int, image: Tensor, stride: int = 1) -> list[Level]:
    """Return the lowest `steps` of 100 evenly respaced levels, noisiest first, for the batch `image`.

    Only one in `stride` is kept, on average: the first, the last, and more of the low levels than of the high ones.

    >>> alpha_bars, image = make_linear_alpha_bars(), torch.zeros(1, 3, 8, 8)
    >>> [int(level.timestep) for level in make_respaced_levels(alpha_bars, 50, image)][:2]
    [494, 484]
    >>> [level.span for level in make_respaced_levels(alpha_bars, 12, image, stride=3)]
    [5, 4, 2, 1]
    """
    level_count = math.ceil(steps / stride)
    skipped_counts = (steps - level_count) * torch.linspace(1, 0, level_count, dtype=torch.float64) ** SKIP_POWER
    indices = torch.arange(level_count).flip(0) + skipped_counts.round().long()
    timesteps = torch.linspace(0, len(alpha_bars) - 1, RESPACED_STEPS, dtype=torch.float64).round().long()[indices]
    alpha_bars = to_device(alpha_bars.cpu()[timesteps].float(), image.device)
    spans = [level - lower for level, lower in pairwise([*indices.tolist(), -1])]
    return [
        Level(timestep.expand(len(image)), alpha_bar.expand(len(image), 1, 1, 1), span)
        for timestep, alpha_bar, span in zip(to_device(timesteps, image.device), alpha_bars, spans, strict=True)
    ]
