"""The diffusion methods as a backend of `Restorer`."""

import torch
from torch import Tensor

from fdd.backend import Backend, Restoration
from fdd.diffusion.guided import GuidedDiffusion
from fdd.ops.color import preserve_grayscale


class DiffusionBackend(Backend):
    """Restores every image by guided diffusion."""

    def __init__(self, diffusion: GuidedDiffusion) -> None:
        super().__init__()
        self.diffusion = diffusion
        self.steps = diffusion.steps

    def restore(self, images: Tensor) -> Restoration:
        restored = preserve_grayscale(images, self.diffusion(images)) if len(images) else images
        is_restored = torch.ones(len(images), dtype=torch.bool)
        return Restoration(restored, is_restored, damage=None, families=None, plans=[()] * len(images))
