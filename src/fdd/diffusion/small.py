"""The small unconditional prior that the wheel includes pretrained, and that `fdd train prior` trains."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from fdd.diffusion.schedule import make_linear_alpha_bars
from fdd.ops.tiling import reflect_pad_to_multiple
from fdd.ops.unet import UNet
from fdd.runtime.weights import Network

DATA_STD = 0.5
EMBEDDING_SIZE = 64
LABEL_CHANNELS = 12


@dataclass(frozen=True)
class SmallPriorConfig:
    """The U-Net's widths, from half resolution down, and the number of classes that it is conditioned on, if any.

    The prior expects `margin` times the schedule's noise, since guidance adds some of the input's noise at every step.
    """

    widths: tuple[int, ...] = (48, 64, 80, 80)
    classes: int = 0
    margin: float = 1.0


class SmallPrior(Network):
    """Predicts the noise in (B, 3, H, W), of any size, at (B,) timesteps of the linear schedule.

    The U-Net predicts a residual to the optimal linear estimate, with unit-variance input and output (Karras et al.
    2022).
    """

    kind = "prior"
    config_type = SmallPriorConfig

    def __init__(self, config: SmallPriorConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Sequential(
            nn.Linear(8, EMBEDDING_SIZE), nn.SiLU(), nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE), nn.Tanh()
        )
        self.labels = nn.Embedding(config.classes, LABEL_CHANNELS) if config.classes else None
        input_channels = 12 + LABEL_CHANNELS if config.classes else 12
        self.trunk = UNet(input_channels, 12, config.widths, embedding_size=EMBEDDING_SIZE)

    @cached_property
    def alpha_bars(self) -> Tensor:
        """The schedule that it was trained with."""
        return make_linear_alpha_bars().to(self.trunk.stem.weight.device)

    def embed_labels(self, probabilities: Tensor, size: Sequence[int]) -> Tensor:
        """Return the `condition` for images of `size`, from (B, classes) or (B, classes, h, w) `probabilities`."""
        assert self.labels is not None
        maps = probabilities if probabilities.ndim == 4 else probabilities[:, :, None, None]
        return functional.interpolate(torch.einsum("bchw,ce->behw", maps, self.labels.weight), size, mode="bilinear")

    def forward(self, noisy: Tensor, timestep: Tensor, condition: Tensor | None = None) -> Tensor:
        alpha_bar = self.alpha_bars.to(noisy.device)[timestep][:, None, None, None]
        margin = self.config.margin
        sigma = margin * (1 / alpha_bar - 1).sqrt()
        total_std = (sigma**2 + DATA_STD**2).sqrt()
        scaled = noisy / (alpha_bar.sqrt() * total_std)
        phases = sigma.log().flatten(1) * 2.0 ** torch.arange(-2, 2, device=noisy.device).float()
        embedding = self.embedding(torch.cat([phases.sin(), phases.cos()], 1))
        multiple = 2 ** len(self.config.widths)
        inputs = functional.pixel_unshuffle(reflect_pad_to_multiple(scaled, multiple), 2)
        if condition is not None:
            pooled_condition = functional.avg_pool2d(reflect_pad_to_multiple(condition, multiple), 2)
            inputs = torch.cat([inputs, pooled_condition], 1)
        output = functional.pixel_shuffle(self.trunk(inputs, embedding), 2)[..., : noisy.shape[-2], : noisy.shape[-1]]
        return torch.addcmul(margin * sigma / total_std * scaled, margin * DATA_STD / total_std, output)
