"""Guides, which constrain a reverse diffusion to the input image, (B, 3, H, W) in [-1, 1]."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fdd.diffusion.sampling import Step
from fdd.ops.tiling import ImageFunction

REFERENCE_PIXELS = 256 * 256
LONG_STEP_RULE = "polyak"  # part of the fingerprint of strided results, so that a new rule invalidates them


class BandGradient:
    """Eq. 3 and 4: gradient descent, through the prior, on each band's distance from clean estimate to input.

    The norm is unsquared and computed per image. Its gradient has the same norm at any size, so `weight` is the value
    for 256x256, and is scaled by the square root of the pixel count.
    """

    needs_gradient = True

    def __init__(self, image: Tensor, bands: Sequence[ImageFunction], weight: float) -> None:
        self.targets = [(band, band(image)) for band in bands]
        self.weight = weight * math.sqrt(image.shape[-2] * image.shape[-1] / REFERENCE_PIXELS)

    def __call__(self, step: Step) -> Tensor:
        distance = torch.stack([_compute_norm(band(step.clean) - target) for band, target in self.targets]).sum(0)
        (gradient,) = torch.autograd.grad(distance.sum(), step.noisy)
        if step.span == 1:
            return step.proposal - self.weight * gradient
        # Polyak's step size: the single steps that a strided one replaces would reverse at distance zero.
        step_size = distance.detach() / _compute_norm(gradient).square().clamp(min=1e-12)
        return step.proposal - step_size.clamp(self.weight, step.span * self.weight) * gradient


class BandSwap:
    """ILVR: replaces the fraction `weight` of one band of each sample with that of the input at the same level."""

    needs_gradient = False

    def __init__(self, image: Tensor, band: ImageFunction, weight: float) -> None:
        self.image, self.band, self.weight = image, band, weight

    def __call__(self, step: Step) -> Tensor:
        reference = self.image if step.next_level is None else step.next_level.add_noise(self.image, next(step.noise))
        total_weight = self.weight * sum((1 - self.weight) ** index for index in range(step.span))
        return step.proposal + total_weight * self.band(reference - step.proposal)


class Unguided:
    """DiffPure: the input affects the result only through the initial noised sample."""

    needs_gradient = False

    def __call__(self, step: Step) -> Tensor:
        return step.proposal


def _compute_norm(images: Tensor) -> Tensor:
    return torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True)
