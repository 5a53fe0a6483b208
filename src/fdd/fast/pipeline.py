"""Planning and restoration, shared by still images, streams, tuning and export. Images are (B, 3, H, W) in [0, 1]."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fdd.backend import Analysis
from fdd.fast.conditions import CONDITIONS
from fdd.fast.expert import Expert
from fdd.fast.gate import Gate, GateOutput
from fdd.fast.network import FastNetwork
from fdd.fast.tone import make_thumbnail
from fdd.ops.borders import fill_borders, find_borders
from fdd.ops.color import preserve_grayscale
from fdd.ops.resizing import resize_antialiased
from fdd.ops.tiling import TILE_SIZE, ImageFunction, reflect_pad_to_multiple, stitch_tiles
from fdd.runtime.batching import apply_to_masked_rows, compute_batch_size, map_fixed_batches, retry_on_out_of_memory
from fdd.runtime.devices import enable_mixed_precision, to_device

DEFAULT_THRESHOLD = 0.45
MIN_PROBABILITY = 0.5  # of a condition that is reported as present
CPU_PIXELS_PER_BATCH, GPU_PIXELS_PER_BATCH = 2**15, 2**20


class RestorationPlan(NamedTuple):
    """The gate's decision for each image of a batch."""

    degradation_scores: Tensor  # (B,) in [0, 1]
    family_indices: Tensor  # (B,): the index of the main family
    strengths: Tensor  # (B, experts) in [0, 1]: 0 where that expert does not run


@torch.no_grad()
def restore_images(network: FastNetwork, images: Tensor) -> Tensor:
    """Restore `images` with the complete method, including the gate at its default threshold."""
    return apply_plan(network, images, make_plan(network, images, DEFAULT_THRESHOLD).strengths)


def make_plan(network: FastNetwork, images: Tensor, threshold: float) -> RestorationPlan:
    """Return the gate's plan, on the host. This is the method's only GPU synchronization."""
    gate = network.gate
    return select_plan(gate, run_gate(gate, *prepare_gate_inputs(gate, images)), threshold)


def prepare_gate_inputs(gate: Gate, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return `images` with their borders filled if the experts fill them, and their thumbnails."""
    images = fill_borders(images) if gate.families[0].borders else images
    return images, resize_antialiased(images, gate.thumbnail_size)


def run_gate(gate: Gate, images: Tensor, thumbnails: Tensor) -> GateOutput:
    """Run the gate, and copy its outputs to the host."""
    # The gate's cost per image is constant, so the batch size is limited even for tiny images.
    batch_size = min(_get_batch_size(images), 8 if images.is_cpu else 64)
    columns = map_fixed_batches(
        lambda *batches: torch.column_stack(gate(*batches)), batch_size, images, thumbnails
    ).cpu()
    conditions_start = columns.shape[1] - (len(CONDITIONS) if gate.config.conditions else 0)
    degradation_scores, family_logits, candidate_scores, conditions = columns.tensor_split(
        [1, 1 + len(gate.families), conditions_start], 1
    )
    return GateOutput(degradation_scores[:, 0], family_logits, candidate_scores, conditions)


def make_analysis(gate_output: GateOutput) -> Analysis:
    """List each image's conditions, most probable first. An image below the default threshold has none."""
    probabilities = gate_output.condition_logits.sigmoid()
    conditions = []
    for row, score in zip(probabilities.tolist(), gate_output.degradation_scores.tolist(), strict=True):
        ranked = sorted(zip(CONDITIONS, row, strict=True), key=lambda item: -item[1])
        is_degraded = score >= DEFAULT_THRESHOLD
        conditions.append({name: value for name, value in ranked if is_degraded and value >= MIN_PROBABILITY})
    return Analysis(gate_output.degradation_scores, conditions, probabilities)


def select_plan(gate: Gate, gate_output: GateOutput, threshold: float) -> RestorationPlan:
    """Select the highest-scoring candidate, or the empty plan below `threshold`. At 0, no plan is empty."""
    degradation_scores, family_logits, candidate_scores, _ = gate_output
    # A planner's first candidate is the empty plan.
    first_index = 1 if threshold <= 0 and gate.planner is not None else 0
    candidate_indices = candidate_scores[:, first_index:].argmax(1) + first_index
    strengths = gate.compute_strengths(candidate_indices, degradation_scores)
    family_indices = (family_logits.sigmoid() + gate.sum_by_family(strengths).ceil()).argmax(1)
    is_degraded = degradation_scores >= threshold
    return RestorationPlan(degradation_scores, family_indices, strengths * is_degraded[:, None])


def apply_plan(
    network: FastNetwork,
    images: Tensor,
    strengths: Tensor,
    expert_names: Sequence[str] = (),
    thumbnails: Mapping[str, ImageFunction] | None = None,
) -> Tensor:
    """Run `expert_names`, by default all experts, in order, at the (B, experts) `strengths` on the host.

    `thumbnails` maps an expert's name to the function that replaces `make_thumbnail` for its tone.
    """
    for name, column in zip(expert_names or network.expert_names, strengths.unbind(1), strict=True):
        get_thumbnail = (thumbnails or {}).get(name, make_thumbnail)
        step = partial(_apply_expert_with_retry, network.get_expert(name), get_thumbnail)
        images = apply_to_masked_rows(step, column > 0, images, column)
    return images


def run_experts(network: FastNetwork, images: Tensor, expert_names: Iterable[str]) -> Tensor:
    """Run `expert_names` in order at full strength, differentiably and in mixed precision, for training."""
    with enable_mixed_precision(images.device):
        for name in expert_names:
            images = apply_expert(network.get_expert(name), images)
    return images


def apply_expert(
    expert: Expert,
    images: Tensor,
    strength: Tensor | None = None,
    get_thumbnail: ImageFunction = make_thumbnail,
    tile_size: int = TILE_SIZE,
) -> Tensor:
    """Apply one step of a plan at the (B,) `strength`, by default at full strength."""
    borders = find_borders(images) if expert.family.borders else None
    original = images
    if borders is not None:
        images = borders.fill(images)
    prepared, embedding = expert.prepare(images, get_thumbnail)

    def restore_tile(rows: slice, columns: slice) -> Tensor:
        image, prepared_tile = images[..., rows, columns], prepared[..., rows, columns]
        padded_image = reflect_pad_to_multiple(image, expert.multiple)
        padded_prepared = reflect_pad_to_multiple(prepared_tile, expert.multiple)
        result = expert(padded_image, padded_prepared, embedding)[..., : image.shape[-2], : image.shape[-1]]
        if strength is not None:
            result = torch.lerp(image, result, strength[:, None, None, None])
        return result.clamp(0, 1)

    restored = preserve_grayscale(images, stitch_tiles(restore_tile, images, tile_size))
    return restored if borders is None else borders.copy_borders(restored, original)


def _apply_expert_with_retry(expert: Expert, get_thumbnail: ImageFunction, images: Tensor, strength: Tensor) -> Tensor:
    # Small tiles limit memory use on a CPU. On a GPU, each tile costs as many kernel launches as the full frame.
    tile_size = TILE_SIZE if images.is_cpu else 3 * TILE_SIZE

    def apply_in_batches(divisor: int) -> Tensor:
        step = partial(apply_expert, expert, get_thumbnail=get_thumbnail, tile_size=tile_size // divisor)
        batch_size = max(1, _get_batch_size(images) // divisor**2)
        return map_fixed_batches(step, batch_size, images, to_device(strength, images.device))

    return retry_on_out_of_memory(apply_in_batches)


def _get_batch_size(images: Tensor) -> int:
    """Return a batch size that saturates the device, but is small enough that padding a single image costs little."""
    return compute_batch_size(images, CPU_PIXELS_PER_BATCH, GPU_PIXELS_PER_BATCH)
