"""The named diffusion methods. Each is a guide and a step count for the shared sampling loop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from fdd.diffusion.fixed_filters import apply_hann_high_pass, apply_hann_low_pass, apply_resize_low_pass
from fdd.diffusion.guides import BandGradient, BandSwap, Unguided
from fdd.diffusion.sampling import Guide
from fdd.ops.kernels import KernelPair
from fdd.ops.tiling import ImageFunction

GuideFactory = Callable[[Tensor], Guide]
"""Builds the guide for one batch of input images, (B, 3, H, W) in [-1, 1]."""

Band = Literal["learned-low", "learned-high", "hann-low", "hann-high", "resize-low"]


@dataclass(frozen=True)
class Preset:
    """The bands that guide a method, its guidance weight, and the paper's N. See docs/method.md for the tuning.

    Fingerprints hash its `repr`, so renaming the class or a field invalidates stored results.
    """

    bands: tuple[Band, ...]
    weight: float
    steps: int = 50
    swaps: bool = False  # use `BandSwap` instead of `BandGradient`

    @property
    def is_learned(self) -> bool:
        """Whether the method requires a Y-FPN."""
        return any(band.startswith("learned") for band in self.bands)

    def make_guide(self, image: Tensor, kernels: KernelPair | None) -> Guide:
        """Return the guide for `image`, given the Y-FPN's `kernels` for it if the method is learned."""
        filters: dict[Band, ImageFunction] = {
            "hann-low": apply_hann_low_pass,
            "hann-high": apply_hann_high_pass,
            "resize-low": apply_resize_low_pass,
        }
        if kernels is not None:
            filters |= {"learned-low": kernels.apply_low_pass, "learned-high": kernels.apply_high_pass}
        bands = [filters[band] for band in self.bands]
        if not bands:
            return Unguided()
        return BandSwap(image, bands[0], self.weight) if self.swaps else BandGradient(image, bands, self.weight)


PRESETS = {
    "paper": Preset(("learned-low", "learned-high"), weight=6),
    "learned-low": Preset(("learned-low",), weight=6),
    "fixed-low": Preset(("hann-low",), weight=3),
    "fixed-high": Preset(("hann-high",), weight=24),
    "fixed-both": Preset(("hann-low", "hann-high"), weight=6),
    "dda": Preset(("resize-low",), weight=3),
    "ilvr": Preset(("resize-low",), weight=0.1, swaps=True),
    "diffpure": Preset((), weight=0, steps=2),
}
# A prior with a noise margin, such as the pretrained one, removes more at each step, so it needs stronger guidance.
MARGIN_PRESETS = {name: replace(preset, weight=16) for name, preset in PRESETS.items()} | {
    "fixed-high": replace(PRESETS["fixed-high"], weight=32),
    "ilvr": replace(PRESETS["ilvr"], weight=1),
    "diffpure": replace(PRESETS["diffpure"], steps=1),
}
METHODS = ("fast", *PRESETS, "none")
