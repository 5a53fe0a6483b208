"""Training objectives. An objective samples its own batch, and returns the loss on it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fdd.diffusion.schedule import Level
from fdd.diffusion.small import DATA_STD, SmallPrior
from fdd.diffusion.yfpn import YFPN
from fdd.errors import SettingError
from fdd.runtime.devices import enable_mixed_precision
from fdd.runtime.weights import Network
from fdd.training.dataset import ImageDataset
from fdd.training.losses import PaperLoss
from fdd.training.rng import Rng


class Objective(nn.Module):
    """Holds the `network` to train. Called with a dataset, the step index and the step's `Rng`, it returns the loss."""

    network: Network
    validation_steps = 8

    def __init__(self, network: Network, batch: int = 8, crop: int = 96) -> None:
        super().__init__()
        if crop % 16 or crop < 32:
            raise SettingError(f"the crop size must be a multiple of 16 and at least 32, got {crop}")
        self.network, self.batch, self.crop = network, batch, crop


class FilterObjective(Objective):
    """Algorithm 1: the sum of the two filtered bands of an augmented image should equal the clean image."""

    def __init__(
        self, network: YFPN, batch: int, crop: int, augment: Callable[[Tensor, Rng], Tensor], loss: PaperLoss
    ) -> None:
        super().__init__(network, batch, crop)
        self.augment, self.loss = augment, loss

    def forward(self, dataset: ImageDataset, step: int, rng: Rng) -> Tensor:
        clean = dataset.sample_crops(step, self.batch, self.crop, rng)
        noisy = torch.cat([self.augment(part, rng) for part in clean.chunk(4)])
        with enable_mixed_precision(rng.device):
            kernels = self.network(noisy)
        return self.loss(kernels.filter(noisy), clean)


class PriorObjective(Objective):
    """Noise prediction, weighted so that the error has unit scale at every noise level."""

    network: SmallPrior

    def forward(self, dataset: ImageDataset, step: int, rng: Rng) -> Tensor:
        if self.network.labels is None:
            clean = 2 * dataset.sample_crops(step, self.batch, self.crop, rng) - 1
            condition = None
        else:
            crops, labels = dataset.sample_labeled_crops(step, self.batch, self.crop, rng)
            embedded = self.network.labels(labels.clamp(min=0)) * (labels >= 0)[..., None]
            clean = 2 * crops - 1
            condition = embedded.permute(0, 3, 1, 2)
        alpha_bars = self.network.alpha_bars
        # Restoration starts halfway up the schedule, so the lower noise levels are sampled more often.
        timestep = (rng.rand(self.batch) ** 2 * len(alpha_bars)).long()
        level = Level.from_timesteps(alpha_bars, timestep)
        margin = self.network.config.margin
        noise = margin * rng.randn(*clean.shape)
        with enable_mixed_precision(rng.device):
            predicted = self.network(level.add_noise(clean, noise), timestep, condition)
        return ((predicted - noise).square() * (margin**-2 + (1 / level.alpha_bar - 1) / DATA_STD**2)).mean()
