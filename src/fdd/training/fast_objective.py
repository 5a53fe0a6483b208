"""The training objective of each part of the default method."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fdd.errors import SettingError
from fdd.fast.deblur import Deconvolution
from fdd.fast.families import Family
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import run_experts
from fdd.fast.radial_deblur import RadialDeconvolution
from fdd.runtime.devices import enable_mixed_precision
from fdd.training.augmentations import jitter_color, jitter_sharpness
from fdd.training.dataset import ImageDataset
from fdd.training.deblur_loss import compute_deconvolution_loss
from fdd.training.degradations import camera
from fdd.training.degradations.chains import DegradationSampler, TrainingPair
from fdd.training.degradations.overlays import sample_overlay
from fdd.training.gate_loss import compute_gate_loss
from fdd.training.graphics import sample_graphics
from fdd.training.losses import compute_band_loss, compute_color_loss
from fdd.training.objectives import Objective
from fdd.training.planner_loss import PlannerLoss
from fdd.training.radial_deblur_loss import compute_radial_deconvolution_loss
from fdd.training.rng import Rng
from fdd.training.scenes import sample_occluder

Loss = Callable[[Tensor, Tensor, Rng], Tensor]

# Tone correction is never exact, and with a lower floor the easy cases would dominate fog in the loss.
TONE_FLOOR = 1e-3
CAST_FLOOR = 4e-5
FAINT_FLOOR = 5e-6


class FastObjective(Objective):
    """Trains `parts` of the default method round-robin, one per step. By default, all but the planner."""

    network: FastNetwork

    def __init__(
        self,
        network: FastNetwork,
        batch: int,
        crop: int,
        parts: Sequence[str],
        feature_loss: Loss | None,
        sampler: DegradationSampler,
    ) -> None:
        super().__init__(network, batch, crop)
        tone_parts = [f"{family.name}-tone" for family in network.config.families if family.tone]
        default_parts = ("gate", "deconvolution", *tone_parts, *network.families)
        valid_parts = (*default_parts, "planner")
        if unknown := set(parts) - set(valid_parts):
            raise SettingError(f"unknown part '{unknown.pop()}'; choose from {', '.join(valid_parts)}")
        if "planner" in parts and len(set(parts)) > 1:
            raise SettingError("--part planner depends on the trained gate and experts, so train it alone, after them")
        if "planner" in parts:
            network.set_planning(True)
        self.parts = parts or default_parts
        self.feature_loss = feature_loss
        self.sampler = sampler
        self.planner_loss = PlannerLoss(sampler) if "planner" in parts else None
        self.validation_steps = max(self.validation_steps, len(self.parts))

    def forward(self, dataset: ImageDataset, step: int, rng: Rng) -> Tensor:
        part = self.parts[step % len(self.parts)]
        if self.planner_loss is not None:
            return self.planner_loss(self.network, dataset, step, self.batch, rng)
        if part == "gate":
            return compute_gate_loss(self.network, self.sampler, dataset, step, self.batch, self.crop, rng)
        if part == "deconvolution":
            return self._compute_estimator_losses(dataset, step, rng)
        family = self.network.get_expert(part.removesuffix("-tone")).family
        return self._compute_expert_loss(dataset, step, rng, family, tone_only=part.endswith("-tone"))

    def sample_clean_groups(self, dataset: ImageDataset, step: int, rng: Rng, family: Family) -> list[Tensor]:
        """Sample a batch of clean crops for the expert of `family`, in groups that each get one degradation chain."""
        # A blur is identifiable only in a crop several times its size, and a tone only from most of a scene.
        deconvolves = family.deblur or family.radial
        count, size = (max(1, self.batch // 2), self.crop + 48) if deconvolves else (self.batch, self.crop)
        groups = dataset.sample_crops(step, count, size, rng, wide_probability=0.85 if family.tone else 0.15).chunk(4)
        clean_groups = []
        for group in groups:
            if not family.tone and rng.sample_bool(0.025):
                clean_groups.append(sample_graphics(len(group), size, rng))
            else:
                crops = jitter_sharpness(group, rng, 0.7) if family.amplify else group
                clean_groups.append(jitter_color(crops, rng))
        return clean_groups

    def _compute_estimator_losses(self, dataset: ImageDataset, step: int, rng: Rng) -> Tensor:
        """Return the sum of the losses of every deconvolution's blur estimator."""
        losses = []
        for module in self.network.modules():
            if isinstance(module, Deconvolution):
                losses.append(compute_deconvolution_loss(module, self.sampler, dataset, step, self.batch, rng))
            elif isinstance(module, RadialDeconvolution):
                losses.append(compute_radial_deconvolution_loss(module, self.sampler, dataset, step, self.batch, rng))
        return torch.stack(losses).sum()

    def _compute_expert_loss(
        self, dataset: ImageDataset, step: int, rng: Rng, family: Family, tone_only: bool
    ) -> Tensor:
        """Return one expert's loss, or with `tone_only` that of its tone correction.

        The tone correction needs many more images than the U-Net, and trains many times faster without it.
        """
        expert = self.network.get_expert(family.name)
        groups = self.sample_clean_groups(dataset, step, rng, family)
        pairs = [self._sample_training_pair(group, rng, family, tone_only) for group in groups]
        target, degraded, is_overlay = map(torch.cat, zip(*pairs, strict=True))
        with enable_mixed_precision(rng.device):
            prepared, embedding = expert.prepare(degraded)
            restored = prepared if tone_only else expert(degraded, prepared, embedding)
        prepared, restored = (torch.where(is_overlay, target, output) for output in (prepared, restored))
        if tone_only:
            return _compute_tone_loss(prepared, target)
        if family.amplify:  # faint noise leaves the texture intact, so none may be hallucinated
            return compute_band_loss(restored, target, floor=FAINT_FLOOR)
        loss = compute_band_loss(restored, target) + compute_color_loss(restored, target)
        if self.feature_loss is not None:
            loss = loss + self.feature_loss(restored, target, rng)
        return loss if embedding is None else loss + 0.5 * _compute_tone_loss(prepared, target)

    def _sample_training_pair(
        self, clean: Tensor, rng: Rng, family: Family, tone_only: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the target, the expert's input, and the mask of overlay pixels. A few groups are not degraded."""
        if rng.sample_bool(0.05):  # so that an expert that is selected by mistake does little harm
            clean = jitter_sharpness(clean, rng)
            pair = TrainingPair(clean, camera.simulate_storage(clean, rng))
        else:
            strength = rng.sample_uniform(0, 1, clean) ** (1 if family.amplify else 0.7)
            pair = self.sampler.sample_pair(clean, family.name, strength, rng)
        target, degraded, preceding_expert = pair
        # The preceding expert barely changes the thumbnail that the tone correction reads.
        if preceding_expert is not None and not tone_only:
            with torch.no_grad():
                degraded = run_experts(self.network, degraded, [preceding_expert])
        is_overlay = torch.zeros_like(degraded[:, :1], dtype=torch.bool)
        if family.tone and rng.sample_bool(0.15):
            colors, opacity = sample_overlay(clean, rng)
            if opacity.mean() < 0.15:  # wide letterbox padding is cropped before the experts run
                degraded = torch.lerp(degraded, colors, opacity)
                is_overlay = is_overlay | (opacity > 0)
        if family.tone and rng.sample_bool(0.15):
            colors, opacity = sample_occluder(clean, rng)
            target, degraded = torch.lerp(target, colors, opacity), torch.lerp(degraded, colors, opacity)
        return target, degraded, is_overlay


def _compute_tone_loss(corrected: Tensor, target: Tensor) -> Tensor:
    return compute_band_loss(corrected, target, TONE_FLOOR) + compute_color_loss(corrected, target, CAST_FLOOR)
