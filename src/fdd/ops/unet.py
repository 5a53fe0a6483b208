"""The convolutional backbones of the default method's gate and experts, and of the small prior."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


class UNet(nn.Module):
    """A residual U-Net with no normalization and no attention, so each output depends only on its neighborhood.

    Maps (B, input_channels, H, W) to float32 (B, output_channels, H, W), computing in the dtype of its weights. H and W
    are multiples of `2 ** (len(widths) - 1)`. An optional (B, embedding_size) vector scales and shifts every block.
    `hidden_widths` are the widths inside each level's blocks, by default `widths`. The initial output is zero.
    """

    def __init__(
        self,
        input_channels: int,
        output_channels: int,
        widths: tuple[int, ...],
        embedding_size: int = 0,
        hidden_widths: tuple[int, ...] = (),
    ) -> None:
        super().__init__()
        width_pairs = zip(widths, hidden_widths or widths, strict=True)
        blocks = [partial(_ResidualBlock, width, hidden_width, embedding_size) for width, hidden_width in width_pairs]
        self.stem = nn.Conv2d(input_channels, widths[0], 3, padding=1)
        self.encoder = nn.ModuleList(block() for block in blocks[:-1])
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in pairwise(widths))
        self.middle = nn.ModuleList(blocks[-1]() for _ in range(2))
        self.up = nn.ModuleList(nn.ConvTranspose2d(coarse, fine, 2, stride=2) for fine, coarse in pairwise(widths))
        self.decoder = nn.ModuleList(block() for block in blocks[:-1])
        self.head = zero_init(nn.Conv2d(widths[0], output_channels, 3, padding=1))

    def forward(self, inputs: Tensor, embedding: Tensor | None = None) -> Tensor:
        # Changing the memory format is slow, and fastest after the cast to the narrower dtype.
        features = self.stem(inputs.to(self.stem.weight.dtype).contiguous(memory_format=torch.channels_last))
        skips = []
        for block, down in zip(self.encoder, self.down, strict=True):
            skips.append(block(features, embedding))
            features = down(skips[-1])
        for block in self.middle:
            features = block(features, embedding)
        for block, up in zip(reversed(self.decoder), reversed(self.up), strict=True):
            features = block(up(features).add_(skips.pop()), embedding)
        return self.head(features).contiguous().float()


class PooledEncoder(nn.Module):
    """Maps (B, input_channels, H, W) to the spatial mean and maximum of its features: (B, 2 * widths[-1])."""

    def __init__(self, input_channels: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.stem = nn.Conv2d(input_channels, widths[0], 4, stride=2, padding=1)
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 3, stride=2, padding=1) for fine, coarse in pairwise(widths))
        self.blocks = nn.ModuleList(_ResidualBlock(width, width, embedding_size=0) for width in widths[1:])

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.stem(inputs.contiguous(memory_format=torch.channels_last))
        for down, block in zip(self.down, self.blocks, strict=True):
            features = block(down(functional.relu(features)), None)
        features = functional.relu(features).float()
        return torch.cat([features.mean((2, 3)), features.amax((2, 3))], 1)


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, hidden_width: int, embedding_size: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, hidden_width, 3, padding=1)
        self.second = nn.Conv2d(hidden_width, width, 3, padding=1)
        self.modulation = zero_init(nn.Linear(embedding_size, 2 * hidden_width)) if embedding_size else None

    def forward(self, features: Tensor, embedding: Tensor | None) -> Tensor:
        hidden = self.first(features)
        if self.modulation is not None and embedding is not None:
            scale, shift = self.modulation(embedding.to(hidden.dtype)).unflatten(1, (2, -1, 1, 1)).unbind(1)
            hidden = torch.addcmul(shift, hidden, 1 + scale)
        return self.second(hidden.relu_()).add_(features)


def zero_init(layer: nn.Conv2d | nn.Linear) -> nn.Conv2d | nn.Linear:
    """Set the parameters of `layer` to zero, so that the enclosing residual network starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
