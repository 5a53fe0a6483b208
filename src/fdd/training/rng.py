"""Random sampling as a function of a key, so that a resumed run samples what an uninterrupted one would."""

import random

import torch
from torch import Tensor


class Rng:
    """Samples control-flow decisions on the host and tensors on the device, which avoids synchronization."""

    def __init__(self, key: str, device: torch.device | str = "cpu") -> None:
        self.host = random.Random(key)
        self.device = torch.device(device)
        self.generator = torch.Generator(self.device).manual_seed(self.host.getrandbits(63))

    def sample_bool(self, probability: float) -> bool:
        """Return True with `probability`."""
        return self.host.random() < probability

    def rand(self, *shape: int) -> Tensor:
        """Sample a tensor of `shape` uniformly from [0, 1)."""
        return torch.rand(shape, generator=self.generator, device=self.device)

    def randn(self, *shape: int) -> Tensor:
        """Sample a tensor of `shape` from the standard normal distribution."""
        return torch.randn(shape, generator=self.generator, device=self.device)

    def sample_uniform(self, low: float, high: float, batch: Tensor, channels: int = 1) -> Tensor:
        """Sample (B, channels, 1, 1) values uniformly from [low, high), for the B images of `batch`."""
        return low + (high - low) * self.rand(len(batch), channels, 1, 1)

    def sample_mask(self, probability: float, batch: Tensor) -> Tensor:
        """Sample a (B, 1, 1, 1) float mask for the B images of `batch`, which is 1 with `probability`."""
        return (self.sample_uniform(0, 1, batch) < probability).float()
