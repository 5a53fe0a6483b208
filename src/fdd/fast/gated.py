"""A backend that applies the default method's gate to any other method."""

import torch
from torch import Tensor

from fdd.backend import Analysis, Backend, Restoration
from fdd.fast.backend import FastBackend
from fdd.runtime.batching import apply_to_masked_rows


class GatedBackend(Backend):
    """Passes to `backend` only the images whose degradation score reaches the threshold of `gate`."""

    def __init__(self, backend: Backend, gate: FastBackend) -> None:
        super().__init__()
        self.backend, self.gate = backend, gate
        self.steps = backend.steps

    def restore(self, images: Tensor) -> Restoration:
        scores, families = self.gate.score_images(images)
        is_restored = scores >= self.gate.threshold if self.steps else torch.zeros(len(images), dtype=torch.bool)
        restored = apply_to_masked_rows(lambda rows: self.backend.restore(rows).images, is_restored, images)
        return Restoration(restored, is_restored, damage=scores, families=families, plans=[()] * len(images))

    def analyze(self, images: Tensor) -> Analysis:
        return self.gate.analyze(images)
