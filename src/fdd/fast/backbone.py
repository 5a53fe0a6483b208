"""The first 13 blocks of MobileNetV3-Large (Howard et al. 2019), with batch normalization folded into the weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fdd.ops.color import IMAGENET_MEAN, IMAGENET_STD


class BlockShape(NamedTuple):
    """The hyperparameters of one inverted residual block. A `squeeze_width` of 0 means no squeeze-and-excitation."""

    expanded_width: int
    kernel_size: int
    stride: int
    squeeze_width: int
    width: int


STAGES = (
    (BlockShape(16, 3, 1, 0, 16),),
    (BlockShape(64, 3, 2, 0, 24), BlockShape(72, 3, 1, 0, 24)),
    (BlockShape(72, 5, 2, 24, 40), *[BlockShape(120, 5, 1, 32, 40)] * 2),
    (BlockShape(240, 3, 2, 0, 80), BlockShape(200, 3, 1, 0, 80), *[BlockShape(184, 3, 1, 0, 80)] * 2),
    (BlockShape(480, 3, 1, 120, 112), BlockShape(672, 3, 1, 168, 112)),
    (BlockShape(672, 5, 2, 168, 160),),
)
STAGE_WIDTHS = tuple(stage[-1].width for stage in STAGES)
FIRST_HARDSWISH_STAGE = 3


class InvertedResidual(nn.Module):
    """A pointwise expansion, a depthwise convolution, an optional channel gate, and a linear projection."""

    def __init__(self, input_width: int, shape: BlockShape, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        expanded_width, kernel_size, stride, squeeze_width, width = shape
        self.activation = activation
        self.has_skip = stride == 1 and input_width == width
        self.expand = nn.Conv2d(input_width, expanded_width, 1) if expanded_width != input_width else None
        self.depthwise = nn.Conv2d(
            expanded_width, expanded_width, kernel_size, stride=stride, padding=kernel_size // 2, groups=expanded_width
        )
        self.gate = None
        if squeeze_width:
            self.gate = nn.Sequential(
                nn.Linear(expanded_width, squeeze_width),
                nn.ReLU(),
                nn.Linear(squeeze_width, expanded_width),
                nn.Hardsigmoid(),
            )
        self.project = nn.Conv2d(expanded_width, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        hidden = features if self.expand is None else self.activation(self.expand(features))
        hidden = self.activation(self.depthwise(hidden))
        if self.gate is not None:
            hidden = hidden * self.gate(hidden.mean((2, 3)))[..., None, None]
        return self.project(hidden) + features if self.has_skip else self.project(hidden)


class Backbone(nn.Module):
    """Maps ImageNet-normalized (B, 3, H, W) to each stage's output, at strides 2, 4, 8, 16, 16 and 32."""

    def __init__(self) -> None:
        super().__init__()
        input_width = STAGE_WIDTHS[0]
        self.stem = nn.Conv2d(3, input_width, 3, stride=2, padding=1)
        self.stages = nn.ModuleList()
        for index, shapes in enumerate(STAGES):
            activation = functional.hardswish if index >= FIRST_HARDSWISH_STAGE else functional.relu
            blocks = nn.Sequential()
            for shape in shapes:
                blocks.append(InvertedResidual(input_width, shape, activation))
                input_width = shape.width
            self.stages.append(blocks)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = functional.hardswish(self.stem(images))
        outputs = []
        for stage in self.stages:
            features = stage(features)
            outputs.append(features)
        return outputs


class SceneStatistics(nn.Module):
    """Maps a (B, 3, 128, 128) thumbnail in [0, 1] to the standardized mean and log deviation of every channel.

    The backbone is pretrained and stays frozen: features learned on synthetic degradations miss real fog.
    """

    feature_count = 2 * sum(STAGE_WIDTHS)

    def __init__(self) -> None:
        super().__init__()
        self.backbone = Backbone()
        self.image_mean = nn.Buffer(torch.tensor(IMAGENET_MEAN)[:, None, None])
        self.image_std = nn.Buffer(torch.tensor(IMAGENET_STD)[:, None, None])
        self.mean, self.std = nn.Buffer(torch.zeros(self.feature_count)), nn.Buffer(torch.ones(self.feature_count))

    @torch.no_grad()
    def forward(self, thumbnail: Tensor) -> Tensor:
        normalized = ((thumbnail - self.image_mean) / self.image_std).contiguous(memory_format=torch.channels_last)
        # In bfloat16, the normalized pixels of a dark frame would lose the few gray levels that they span.
        with torch.autocast(thumbnail.device.type, enabled=False):
            maps = self.backbone(normalized)
        means = [features.mean((2, 3), keepdim=True) for features in maps]
        variances = [(features - mean).square().mean((2, 3)) for features, mean in zip(maps, means, strict=True)]
        statistics = torch.cat([torch.cat(means, 1).flatten(1), 0.5 * (torch.cat(variances, 1) + 1e-3).log()], 1)
        return (statistics - self.mean) / self.std
