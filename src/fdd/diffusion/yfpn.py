"""The paper's Y-like frequency prediction network (section 4.1)."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from fdd.ops.kernels import KernelPair, normalize_kernels
from fdd.ops.tiling import reflect_pad_to_multiple
from fdd.runtime.weights import Network

KERNEL_CHANNELS = 3 * 9


@dataclass(frozen=True)
class YFPNConfig:
    """The encoder's five widths, and the number of convolutions in a block."""

    widths: tuple[int, ...] = (16, 32, 48, 64, 64)
    depth: int = 2


PRESETS = {"small": YFPNConfig(), "paper": YFPNConfig(widths=(64, 128, 256, 512, 512), depth=3)}


class YFPN(Network):
    """One encoder and two heads, each of which predicts a 3x3 kernel for every pixel and color (Eq. 6).

    Takes (B, 3, H, W) in [0, 1], of any size.

    >>> sum(parameter.numel() for parameter in YFPN(PRESETS["paper"]).parameters())
    27502350
    """

    kind = "filters"
    config_type = YFPNConfig

    def __init__(self, config: YFPNConfig) -> None:
        super().__init__()
        self.config = config
        widths, depth = config.widths, config.depth
        self.encoder = nn.ModuleList(
            _make_block(input_channels, output_channels, depth)
            for input_channels, output_channels in pairwise((3, *widths))
        )
        self.decoder = nn.ModuleList(_make_block(deep + skip, skip, depth) for deep, skip in pairwise(widths[:1:-1]))
        self.heads = nn.ModuleList(
            nn.Sequential(
                _make_block(widths[2] + widths[1], KERNEL_CHANNELS, depth),
                nn.Conv2d(KERNEL_CHANNELS, KERNEL_CHANNELS, 1),
            )
            for _ in KernelPair._fields
        )

    def forward(self, image: Tensor) -> KernelPair:
        padded = reflect_pad_to_multiple(2 * image - 1, 16)
        skips = [self.encoder[0](padded.contiguous(memory_format=torch.channels_last))]
        for block in self.encoder[1:]:
            skips.append(block(functional.avg_pool2d(skips[-1], 2)))
        features = skips.pop()
        for block in self.decoder:
            features = block(torch.cat([_upsample(features), skips.pop()], 1))
        features = torch.cat([_upsample(features), skips.pop()], 1)
        fields = (_upsample(head(features).float().contiguous()) for head in self.heads)
        return KernelPair(*(normalize_kernels(field[..., : image.shape[-2], : image.shape[-1]]) for field in fields))


def _make_block(input_channels: int, output_channels: int, depth: int) -> nn.Sequential:
    layers = nn.Sequential()
    for index in range(depth):
        convolution = nn.Conv2d(output_channels if index else input_channels, output_channels, 3, padding=1)
        if not convolution.weight.is_meta:  # skipped while loading a file, where it would trigger a one-second import
            nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        layers.extend([convolution, nn.ReLU(inplace=True)])
    return layers


def _upsample(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2, mode="bilinear")
