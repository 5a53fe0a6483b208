"""Gaussian noise that depends only on the seed and the size: every image of a batch gets the same noise."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fdd.runtime.devices import to_device


def generate_white_noise(seed: int, image: Tensor) -> Iterator[Tensor]:
    """Yield independent (1, 3, H, W) samples forever. They are drawn on the CPU, so they are equal on all devices."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield to_device(torch.randn(1, *image.shape[1:], generator=generator, dtype=image.dtype), image.device)
