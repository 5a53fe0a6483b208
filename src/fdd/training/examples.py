"""Labeled examples for the gate and the planner: hard clean negatives, and chains of degradations."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fdd.ops.bands import compute_rms, extract_fine_band
from fdd.ops.color import compute_luma
from fdd.training.dataset import ImageDataset
from fdd.training.degradations import camera
from fdd.training.degradations.catalog import CATALOG, DEGRADATION_TYPES
from fdd.training.degradations.chains import DegradationSampler
from fdd.training.degradations.codecs import apply_video_codec, simulate_jpeg
from fdd.training.degradations.lens import sample_blockage
from fdd.training.degradations.light import synthesize_haze
from fdd.training.degradations.overlays import sample_overlay
from fdd.training.rng import Rng
from fdd.training.scenes import sample_occluder, sample_scenes

# Light has the most types, and is the hardest to distinguish from scene content.
FAMILY_WEIGHTS = {
    "light": 2.9,
    "weather": 2.2,
    "distortion": 1.7,
    "blur": 1.9,
    "grain": 0.7,
    "noise": 1.8,
    "digital": 1.5,
}
CHAIN_LENGTH_WEIGHTS = {1: 56, 2: 21, 3: 4}
VISIBLE_CHANGE = 0.04  # a degradation whose change has a smaller L4 norm is labeled as partly clean
MAX_UNLABELED_CODEC = 0.62  # the strongest compression that is not labeled as a degradation of its own
MIN_LEVEL = 0.6
BLOCKAGE_TYPE, BLOCKAGE_LEVEL = "blockage", 0.88
MAX_TINY_SIZE = 64


class Examples(NamedTuple):
    """Frames that share one chain of degradation types, each at its own strength, or have none."""

    clean: Tensor  # (B, 3, H, W) in [0, 1]: the restoration target
    degraded: Tensor  # the same shape, quantized to eight bits
    levels: dict[str, Tensor]  # by family, (B,): 0 where it is invisible, otherwise from MIN_LEVEL to 1
    conditions: dict[str, Tensor]  # by condition, (B,) in [0, 1]: its visibility
    chain: dict[str, str]  # by family, the name of its degradation type, or BLOCKAGE_TYPE


def sample_examples(
    dataset: ImageDataset,
    sampler: DegradationSampler,
    step: int,
    count: int,
    size: int,
    clean_fraction: float,
    rng: Rng,
) -> Examples:
    """Return `count` frames of `size` by `size` pixels, clean or with up to three families, as a camera stores them."""
    chain = {} if rng.sample_bool(clean_fraction) else _sample_chain(sampler, rng)
    scenes = sample_scenes(dataset, chain, step, count, size, rng)
    clean, degraded, levels, conditions, _ = _apply_chain(scenes, chain, rng)
    is_tiny = size <= MAX_TINY_SIZE
    if not is_tiny and rng.sample_bool(0.22 if "light" in chain else 0.05):
        clean, degraded = _composite_layer(clean, degraded, *sample_occluder(clean, rng))
    extra_types = {}
    # A blocked lens is labeled, but stays in the target: what is behind it cannot be restored.
    if not is_tiny and rng.sample_bool(0.01 if chain else 0.09):
        clean, degraded = _composite_layer(clean, degraded, *sample_blockage(clean, rng))
        conditions["lens_obstruction"] = clean.new_ones(count)
        levels["weather"] = clean.new_full((count,), BLOCKAGE_LEVEL)
        extra_types = {"weather": BLOCKAGE_TYPE}
    clean, degraded = _simulate_capture(clean, degraded, list(chain), rng)
    monochrome_probability = 0 if "color_cast" in conditions else 0.06
    if rng.sample_bool(0.12 if "noise" in chain else monochrome_probability):
        clean, degraded = (compute_luma(frames).expand_as(frames) for frames in (clean, degraded))
    if not is_tiny and rng.sample_bool(0.16 if "light" in chain else 0.08):
        clean, degraded = _composite_layer(clean, degraded, *sample_overlay(clean, rng))
    return Examples(clean.clamp(0, 1), camera.quantize_to_8_bits(degraded), levels, conditions, chain | extra_types)


def _sample_chain(sampler: DegradationSampler, rng: Rng) -> dict[str, str]:
    """Return the name of one degradation type for each of up to three families, in the order to apply them."""
    (length,) = rng.host.choices(list(CHAIN_LENGTH_WEIGHTS), list(CHAIN_LENGTH_WEIGHTS.values()))
    selected = set(rng.host.choices(list(FAMILY_WEIGHTS), list(FAMILY_WEIGHTS.values()), k=length))
    # Any other degradation would hide faint grain.
    families = [family for family in CATALOG if family in selected and (family != "grain" or len(selected) == 1)]
    if rng.sample_bool(0.25):
        rng.host.shuffle(families)
    chain = {family: sampler.sample_type(family, rng) for family in families}
    # Haze changes the target, so it must come first.
    return dict(sorted(chain.items(), key=lambda item: item[1] != "haze"))


def _apply_chain(scenes: Tensor, chain: dict[str, str], rng: Rng) -> Examples:
    target = degraded = scenes
    strengths = {family: _sample_strength(scenes, family, len(chain), rng) for family in chain}
    for family, name in chain.items():
        if name == "haze":
            degraded, target = synthesize_haze(degraded, strengths[family], rng)
        else:
            degraded = DEGRADATION_TYPES[name].apply(degraded, strengths[family], rng)
        degraded = degraded.clamp(0, 1)
    visibility = _compute_visibility(degraded, scenes, "grain" in chain)
    levels = {
        family: visibility * (MIN_LEVEL + (1 - MIN_LEVEL) * strength.flatten())
        for family, strength in strengths.items()
    }
    conditions = {DEGRADATION_TYPES[name].condition: visibility for name in chain.values()}
    return Examples(target, degraded, levels, conditions, chain)


def _sample_strength(scenes: Tensor, family: str, chain_length: int, rng: Rng) -> Tensor:
    strength = rng.sample_uniform(0, 1, scenes)
    if family == "digital":  # some of its types use the mean strength of the batch
        strength = strength[:1].expand_as(strength)
    if family == "grain":
        return strength
    strength = strength**0.7 if chain_length == 1 else 0.7 * strength
    return strength / 2 if min(scenes.shape[-2:]) <= MAX_TINY_SIZE else strength


def _compute_visibility(degraded: Tensor, clean: Tensor, is_faint: bool) -> Tensor:
    """Return the (B,) visibility of the degradation in [0, 1]. Blur is invisible in a sky, and faint noise in fur.

    Labeling such frames as degraded would train the gate to flag smooth and textured clean scenes.
    """
    if not is_faint:
        # The fourth power lets a few blurred edges count, in a scene that is otherwise smooth.
        return (2 * compute_rms((degraded - clean).square()).sqrt().flatten() / VISIBLE_CHANGE - 1).clamp(0, 1)
    texture, change = (
        functional.avg_pool2d(extract_fine_band(image).square().mean(1), 16).flatten(1)
        for image in (clean, degraded - clean)
    )
    return (5 * (change > texture).float().mean(1) - 0.5).clamp(0, 1)


def _composite_layer(target: Tensor, degraded: Tensor, colors: Tensor, opacity: Tensor) -> tuple[Tensor, Tensor]:
    return torch.lerp(target, colors, opacity), torch.lerp(degraded, colors, opacity)


def _simulate_capture(target: Tensor, degraded: Tensor, families: list[str], rng: Rng) -> tuple[Tensor, Tensor]:
    """Apply a camera's processing and codec. Where that is not a degradation, apply it to the target too."""
    if {"grain", "noise", "digital"}.isdisjoint(families) and rng.sample_bool(0.2):
        # A video camera adds faint noise behind the lens, and its codec turns that into texture.
        noisy = degraded + rng.sample_uniform(0.002, 0.01, degraded) * rng.randn(*degraded.shape)
        captured = apply_video_codec(noisy, rng.host.uniform(17, 28), rng)
        return target if families else captured, captured
    if not families:
        if rng.sample_bool(0.05):
            captured = apply_video_codec(degraded, rng.host.uniform(16, 29), rng)
        elif rng.sample_bool(0.3):
            captured = simulate_jpeg(degraded, rng.sample_uniform(60, 96, degraded))
        else:
            captured = camera.simulate_storage(degraded, rng)
        return captured, captured
    if families == ["grain"]:
        quality = rng.sample_uniform(68, 95, target)
        if rng.sample_bool(0.75):
            return simulate_jpeg(target, quality), simulate_jpeg(degraded, quality)
        return target, degraded
    if "digital" not in families and rng.sample_bool(0.5 if "light" in families else 0.3):
        return target, camera.apply_camera_pipeline(degraded, rng, MAX_UNLABELED_CODEC)
    return target, camera.simulate_storage(degraded, rng)
