"""A perceptual loss on the features of frozen networks."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fdd.errors import import_optional
from fdd.ops.color import IMAGENET_MEAN, IMAGENET_STD
from fdd.ops.moments import compute_moments
from fdd.runtime.devices import get_fastest_dtype
from fdd.training.rng import Rng

RESNET, MOBILENET, SMALL_RESNET = "resnet50.a1_in1k", "mobilenetv3_large_100.ra_in1k", "resnet18.tv_in1k"
TEXTURE_WEIGHT = 0.6
NETWORK_PROBABILITIES = (0.6, 0.3, 0.1)  # per step, of SMALL_RESNET, MOBILENET and RESNET, which is the slowest
MAX_OFFSET = 8


class FeatureLoss(nn.Module):
    """The logarithm of the distance between the features of two (B, 3, H, W) batches, at three depths of a network.

    The pixel error favors smoothing texture away, which harms vision models. Comparing features per position still
    favors smoothness, so their spatial means are compared too.

    Each call samples one of three networks, and an offset. Against one network on a fixed grid, an expert learns
    checkerboard patterns that exploit its strides and mislead other models. Two are compared at strides of 4 to 16, for
    texture, and the small ResNet at 8 to 32, for the object features that classifiers depend on.
    """

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.networks = nn.ModuleList([_load_small_resnet_stages(), _load_mobilenet_stages(), _load_resnet_stages()])
        self.requires_grad_(False)
        self.mean = nn.Buffer(torch.tensor(IMAGENET_MEAN)[:, None, None])
        self.std = nn.Buffer(torch.tensor(IMAGENET_STD)[:, None, None])
        self.weight = weight

    def forward(self, restored: Tensor, clean: Tensor, rng: Rng) -> Tensor:
        dtype = get_fastest_dtype(clean.device)
        stages = rng.host.choices(list(self.networks), NETWORK_PROBABILITIES)[0].to(dtype)
        height, width = clean.shape[2:]
        top, left = rng.host.randint(0, MAX_OFFSET), rng.host.randint(0, MAX_OFFSET)
        rows, columns = slice(top, top + height - MAX_OFFSET), slice(left, left + width - MAX_OFFSET)
        prediction, target = (
            ((image[..., rows, columns] - self.mean) / self.std).to(dtype, memory_format=torch.channels_last)
            for image in (restored, clean)
        )
        terms = []
        for stage in stages.children():
            prediction, target = stage(prediction), stage(target)
            (error_mean, error_variance), (mean, variance) = (
                compute_moments(maps.permute(0, 2, 3, 1).flatten(1, 2)) for maps in (prediction - target, target)
            )
            local_term = _compute_log_ratio(error_variance + error_mean.square(), variance + mean.square(), 0.02)
            terms.append(local_term + TEXTURE_WEIGHT * _compute_log_ratio(error_mean.square(), mean.square(), 0.002))
        return self.weight * torch.stack(terms).mean()


def _load_resnet_stages() -> nn.ModuleList:
    resnet = _load_fused_model(RESNET)
    first_stage = nn.Sequential(resnet.conv1, resnet.act1, resnet.maxpool, resnet.layer1)
    return nn.ModuleList([first_stage, resnet.layer2, resnet.layer3[:2]])


def _load_small_resnet_stages() -> nn.ModuleList:
    resnet = _load_fused_model(SMALL_RESNET)
    first_stage = nn.Sequential(resnet.conv1, resnet.act1, resnet.maxpool, resnet.layer1, resnet.layer2)
    return nn.ModuleList([first_stage, resnet.layer3, resnet.layer4])


def _load_mobilenet_stages() -> nn.ModuleList:
    mobilenet = _load_fused_model(MOBILENET)
    first_stage = nn.Sequential(mobilenet.conv_stem, mobilenet.bn1, *mobilenet.blocks[:2])
    return nn.ModuleList([first_stage, mobilenet.blocks[2], mobilenet.blocks[3:5]])


def _load_fused_model(name: str) -> Any:
    """Load timm's pretrained model `name`, with each batch normalization folded into the preceding convolution."""
    model = import_optional("timm", "models").create_model(name, pretrained=True).eval()
    for parent in list(model.modules()):
        for (convolution_name, convolution), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, convolution_name, nn.utils.fuse_conv_bn_eval(convolution, norm))
                setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))
    return model


def _compute_log_ratio(errors: Tensor, scales: Tensor, floor: float) -> Tensor:
    return (errors.mean(1) / scales.mean(1) + floor).log()
