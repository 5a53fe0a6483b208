"""The paper's method and its baselines: a preset or a custom guide, with any prior."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from fdd.diffusion.noise import generate_white_noise
from fdd.diffusion.presets import MARGIN_PRESETS, PRESETS, GuideFactory, Preset
from fdd.diffusion.prior import Prior
from fdd.diffusion.sampling import Guide, NoisePredictor, sample_images
from fdd.diffusion.schedule import make_respaced_levels
from fdd.diffusion.sources import load_prior
from fdd.diffusion.yfpn import YFPN
from fdd.ops.tiling import reflect_pad
from fdd.runtime.batching import compute_batch_size, map_fixed_batches, retry_on_out_of_memory
from fdd.runtime.devices import enable_mixed_precision, get_fastest_dtype
from fdd.runtime.weights import load_weights

CPU_PIXELS_PER_BATCH, GPU_PIXELS_PER_BATCH = 2**12, 2**17


class GuidedDiffusion(nn.Module):
    """Restores (B, 3, H, W) in [0, 1], of any size, by `steps` guided reverse steps, or one in every `stride`."""

    def __init__(
        self, prior: Prior, guide: Preset | GuideFactory, filters: YFPN | None, *, steps: int, stride: int, seed: int
    ) -> None:
        super().__init__()
        self.prior, self.guide, self.filters = prior, guide, filters
        self.steps, self.stride, self.seed = steps, stride, seed

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        batch_size = compute_batch_size(images, CPU_PIXELS_PER_BATCH, GPU_PIXELS_PER_BATCH)
        # The guides differentiate through the prior, which tensors created in inference mode do not allow.
        with torch.inference_mode(False), torch.no_grad():
            padded = reflect_pad(images.clone(), height=2, width=2)

            def restore_batches(divisor: int) -> Tensor:
                restore = partial(self._restore, tile_divisor=divisor)
                return map_fixed_batches(restore, max(1, batch_size // divisor**2), padded)

            restored = retry_on_out_of_memory(restore_batches)
        return restored[..., :height, :width].clamp(0, 1)

    def _restore(self, images: Tensor, tile_divisor: int) -> Tensor:
        levels = make_respaced_levels(self.prior.alpha_bars, self.steps, images, self.stride)
        predict = partial(self.prior, tile_divisor=tile_divisor)
        noise = generate_white_noise(self.seed, images)
        return sample_images(predict, self._make_guide(images), images, levels, noise)

    def _make_guide(self, images: Tensor) -> Guide:
        if not isinstance(self.guide, Preset):
            return self.guide(2 * images - 1)
        kernels = None
        if self.filters is not None:
            with enable_mixed_precision(images.device):
                kernels = self.filters(images)
        return self.guide.make_guide(2 * images - 1, kernels)


def make_guided_diffusion(
    method: str,
    *,
    steps: int | None,
    stride: int | None,
    prior: str | Path | Prior | NoisePredictor | None,
    filters: str | Path | YFPN | None,
    guidance: float | None,
    guide: GuideFactory | None,
    seed: int,
    device: torch.device,
) -> GuidedDiffusion:
    """Build the `PRESETS` entry `method` from `Restorer` options that have passed `validate_options`."""
    if prior is None or isinstance(prior, str | Path):
        prior = load_prior(prior, get_fastest_dtype(device))
    elif not isinstance(prior, Prior):
        prior = Prior(prior)
    preset = MARGIN_PRESETS[method] if prior.has_margin else PRESETS[method]
    if guidance is not None:
        preset = replace(preset, weight=guidance)
    network = None
    if preset.is_learned and guide is None:
        network = filters if isinstance(filters, YFPN) else load_weights(YFPN, filters)
        network.requires_grad_(False)
    return GuidedDiffusion(prior, guide or preset, network, steps=steps or preset.steps, stride=stride or 1, seed=seed)
