"""The gate's classification loss on a frame's degradation score, families and conditions. It runs no expert."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fdd.fast.conditions import CONDITIONS
from fdd.fast.detectors import HISTOGRAM_CONDITIONS, DetectorLogits
from fdd.fast.gate import Gate
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import prepare_gate_inputs
from fdd.runtime.devices import enable_mixed_precision
from fdd.training.dataset import ImageDataset
from fdd.training.degradations.camera import simulate_storage
from fdd.training.degradations.catalog import ZOOM_BLUR_TYPE
from fdd.training.degradations.chains import DegradationSampler
from fdd.training.examples import BLOCKAGE_TYPE, Examples, sample_examples
from fdd.training.rng import Rng
from fdd.training.scenes import make_flat_surface

GROUP_COUNT = 12
CLEAN_FRACTION = 0.35
# For each of the HISTOGRAM_CONDITIONS, the degradation types that a histogram shows.
HISTOGRAM_TYPES = ({"colour_cast", "underwater"}, {"excess_gain"}, {BLOCKAGE_TYPE})
MIN_SURFACE_BRIGHTNESS = 0.065  # a surface with a lower mean is underexposed, and needs `light`
SCORE_WEIGHT = 3  # of the score's cross-entropy; each family and each condition has weight 1


def compute_gate_loss(
    network: FastNetwork, sampler: DegradationSampler, dataset: ImageDataset, step: int, batch: int, crop: int, rng: Rng
) -> Tensor:
    """Return the loss on a new batch. The target score is 0 for a clean image, and 0.5 to 1 for a degraded one.

    Camera signatures are defined on the encoders' features, so the encoders of adapted weights are frozen.
    """
    size = rng.host.choices((32, 64, 128, 224, 320), (1, 1.2, 2.5, 5, 3))[0]
    count = max(1, min(batch, batch * crop**2 // (2 * size**2)))
    groups = [sample_examples(dataset, sampler, step, count, size, CLEAN_FRACTION, rng) for _ in range(GROUP_COUNT)]
    images = torch.cat([group.degraded for group in groups])
    gate = network.gate
    features = _extract_features(gate, images)
    default_label = images.new_zeros(count)
    levels = torch.cat([_stack_labels(group.levels, network.families, default_label) for group in groups])
    conditions = torch.cat([_stack_labels(group.conditions, CONDITIONS, default_label) for group in groups])
    labels = torch.cat([levels.amax(1, keepdim=True), levels, conditions], 1)
    losses = [_compute_head_loss(logits, labels) for logits in gate.run_heads(features)]
    if gate.detectors is not None:
        losses.append(_compute_detector_loss(gate.detectors(features), groups))
        surfaces = _sample_surfaces(dataset.sample_crops(step, count, size, rng), rng)
        surface_logits = gate.detectors(_extract_features(gate, surfaces)).bare_surface
        is_lit = surfaces.mean((1, 2, 3)) > MIN_SURFACE_BRIGHTNESS
        losses.append(functional.binary_cross_entropy_with_logits(surface_logits, is_lit.float()) / GROUP_COUNT)
    if gate.histogram_detector is not None:
        losses.append(_compute_histogram_loss(gate.get_histogram_logits(features), conditions, groups))
    return torch.stack(losses).sum()


def _extract_features(gate: Gate, images: Tensor) -> Tensor:
    is_trainable = gate.cameras is None and torch.is_grad_enabled()
    with enable_mixed_precision(images.device), torch.set_grad_enabled(is_trainable):
        return gate.extract_features(*prepare_gate_inputs(gate, images)).float()


def _sample_surfaces(crops: Tensor, rng: Rng) -> Tensor:
    """Return bare surfaces, a third of them with a lower gain."""
    surfaces = make_flat_surface(crops, rng)
    darkened = surfaces * rng.sample_uniform(0.03, 0.3, surfaces)
    return simulate_storage(torch.lerp(surfaces, darkened, rng.sample_mask(1 / 3, surfaces)), rng)


def _compute_detector_loss(detections: DetectorLogits, groups: Sequence[Examples]) -> Tensor:
    """Return the detectors' cross-entropy. The negatives of `bare_surface` are the frames with a lighting fault."""
    zeros = detections.zoom_blur.new_zeros(len(groups[0].clean))
    zoom_levels = [group.levels["distortion"] if ZOOM_BLUR_TYPE in group.chain.values() else zeros for group in groups]
    light_levels = torch.cat([group.levels.get("light", zeros) for group in groups])
    zoom_loss = functional.binary_cross_entropy_with_logits(detections.zoom_blur, torch.cat(zoom_levels))
    return zoom_loss + (light_levels * functional.softplus(detections.bare_surface)).mean()


def _compute_histogram_loss(logits: Tensor, conditions: Tensor, groups: Sequence[Examples]) -> Tensor:
    """Return the cross-entropy, ignoring frames whose condition comes from a type that is not in `HISTOGRAM_TYPES`."""
    labels = conditions[:, [CONDITIONS.index(name) for name in HISTOGRAM_CONDITIONS]]
    rows = [[not types.isdisjoint(group.chain.values()) for types in HISTOGRAM_TYPES] for group in groups]
    has_type = labels.new_tensor(rows).repeat_interleave(len(labels) // len(groups), 0)
    return functional.binary_cross_entropy_with_logits(logits, labels, torch.maximum(has_type, 1 - labels))


def _compute_head_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the weighted cross-entropy. A head without condition logits ignores the last columns of `labels`."""
    errors = functional.binary_cross_entropy_with_logits(logits, labels[:, : logits.shape[1]], reduction="none")
    return (SCORE_WEIGHT * errors[:, 0] + errors[:, 1:].sum(1)).mean()


def _stack_labels(labels: Mapping[str, Tensor], names: Sequence[str], default_label: Tensor) -> Tensor:
    return torch.stack([labels.get(name, default_label) for name in names], 1)
