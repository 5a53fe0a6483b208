"""The interface between `Restorer` and a restoration method, and the result types that it returns."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Treatment(NamedTuple):
    """One step of an image's restoration plan.

    Attributes:
        family: the degradation family whose expert ran, such as "noise" or "light".
        strength: the fraction of the expert's correction that was applied, in (0, 1].
    """

    family: str
    strength: float


class Restoration(NamedTuple):
    """The result of `Restorer.restore` for a batch of B images. Every field except `images` is on the host.

    Attributes:
        images: float32 (B, 3, H, W) in [0, 1], on the restorer's device.
        repaired: (B,) booleans, False for each image that is returned unchanged.
        damage: the (B,) degradation scores in [0, 1], or None if no gate ran.
        families: each image's main degradation family, also for an image that was not restored. With `families=`, it
            is the first of those. None if there is no gate and no `families=`.
        plans: for each image, the `Treatment` of each expert that ran, in order. Empty for a diffusion method.
    """

    images: Tensor
    repaired: Tensor
    damage: Tensor | None
    families: list[str] | None
    plans: list[tuple[Treatment, ...]]


class Analysis(NamedTuple):
    """The result of `Restorer.analyze` for a batch of B images, on the host.

    Attributes:
        damage: the (B,) degradation scores in [0, 1], as `Restorer.damage` returns them.
        conditions: for each image, a mapping from condition name to probability, most probable first. A condition is
            listed if its probability is at least 0.5 and the degradation score is at least 0.45.
        probabilities: (B, 15), the probability of every condition, in the order of `fdd.fast.conditions.CONDITIONS`.
    """

    damage: Tensor
    conditions: list[dict[str, float]]
    probabilities: Tensor


class StreamStep(NamedTuple):
    """One restored (1, 3, H, W) frame of a stream, and its analysis if the method computed one."""

    frame: Tensor
    is_restored: bool
    analysis: Analysis | None


class Backend(nn.Module):
    """A method with its weights and options, for float32 (B, 3, H, W) in [0, 1]. The base class is the identity."""

    steps = 0  # the number of diffusion steps

    def restore(self, images: Tensor) -> Restoration:
        """Restore each image independently of the others."""
        is_restored = torch.zeros(len(images), dtype=torch.bool)
        return Restoration(images, is_restored, damage=None, families=None, plans=[()] * len(images))

    def analyze(self, images: Tensor) -> Analysis | None:
        """Return the analysis that `restore` uses, or None if the method computes none."""
        return None

    def open_stream(self) -> Callable[[Tensor], StreamStep]:
        """Return a function to call with each consecutive frame of one camera. By default it is stateless."""

        def restore_frame(frame: Tensor) -> StreamStep:
            result = self.restore(frame)
            return StreamStep(result.images, bool(result.repaired), analysis=None)

        return restore_frame
