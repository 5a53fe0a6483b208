"""Fitting the signatures by which adapted weights recognize a camera's degraded frames."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fdd.fast.cameras import CameraSignature
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import prepare_gate_inputs, run_experts
from fdd.training.adapting.frames import CameraFrames
from fdd.training.adapting.search import Steps
from fdd.training.rng import Rng

VIEW_COUNT = 4
L2_PENALTY = 0.1
# Margins around the training frames, within which a new frame still matches.
RADIUS_FACTOR = 1.35
SCORE_LOGIT_MARGIN = 0.7


@torch.no_grad()
def add_cameras(
    network: FastNetwork, frames: CameraFrames, cameras: Mapping[Steps, Sequence[int]], clean: Iterable[Tensor]
) -> None:
    """Add each plan in `cameras` to `network`, with the signature of the frames at its indices.

    The negative examples are the other frames, the `clean` images, and the restored versions of the frames.
    """
    rng = Rng("recognition", frames.device)
    cameras_by_index = {index: camera for camera, indices in cameras.items() for index in indices}
    examples: list[tuple[Tensor, Steps | None]] = [(_extract_features(network, image, rng), None) for image in clean]
    for index in range(len(frames.paths)):
        image, *target = frames.load(index)
        camera = cameras_by_index.get(index)
        examples.append((_extract_features(network, image, rng), camera))
        if camera is not None:
            restored = target[0] if target else run_experts(network, image, camera)
            examples.append((_extract_features(network, restored, rng), None))
    features = torch.cat([views for views, _ in examples])
    for camera in cameras:
        labels = torch.tensor([label == camera for _, label in examples], device=frames.device)
        network.add_camera(camera, _fit_signature(network, features, labels.repeat_interleave(VIEW_COUNT)))


def _extract_features(network: FastNetwork, image: Tensor, rng: Rng) -> Tensor:
    """Return the gate's (VIEW_COUNT, D) features of the full image and of large, randomly flipped crops."""
    views = [image]
    for _ in range(VIEW_COUNT - 1):
        top, bottom, left, right = (rng.host.randint(0, size // 5) for size in image.shape[-2:] for _ in range(2))
        view = image[..., top : image.shape[-2] - bottom, left : image.shape[-1] - right]
        views.append(view.flip(3) if rng.sample_bool(0.5) else view)
    return torch.cat([network.gate.extract_features(*prepare_gate_inputs(network.gate, view)) for view in views])


def _fit_signature(network: FastNetwork, features: Tensor, labels: Tensor) -> CameraSignature:
    positives = features[labels]
    weight, bias = _fit_logistic_regression(features, labels)
    # Frames from one short clip vary less than the camera's later frames will, so the scale is inflated.
    center = positives.mean(0)
    scale = positives.std(0) + 0.3 * positives.std(0).mean() + 0.05 * positives.abs().mean()
    radius = ((positives - center) / scale).square().mean(1).sqrt().quantile(0.97).clamp(min=0.8)
    # Restored frames only approximate clean ones, so the boundary is moved halfway toward the degraded frames.
    margin = center @ weight + bias - 0.5 * (positives @ weight + bias).quantile(0.05).clamp(min=0)
    score_logits = network.gate.classify(positives)[0][:, 0]
    min_score_logit = score_logits.quantile(0.03) - SCORE_LOGIT_MARGIN
    return CameraSignature(center, RADIUS_FACTOR * radius * scale, weight, margin, min_score_logit)


def _fit_logistic_regression(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a class-balanced logistic regression, and return its (D,) weights and its bias."""
    center = features.mean(0)
    scale = features.std(0) + 0.3 * features.std(0).mean() + 1e-6
    inputs = functional.pad((features - center) / scale, (0, 1), value=1)
    sample_weights = torch.where(labels, 1 / labels.sum(), 1 / (~labels).sum())
    weights = torch.zeros_like(inputs[0])
    for _ in range(12):  # Newton iterations
        probabilities = (inputs @ weights).sigmoid()
        gradient = inputs.T @ (sample_weights * (probabilities - labels.float())) + L2_PENALTY * weights
        hessian = (inputs.T * (sample_weights * probabilities * (1 - probabilities))) @ inputs
        weights -= torch.linalg.solve(hessian + L2_PENALTY * torch.eye(len(weights), device=weights.device), gradient)
    return weights[:-1] / scale, weights[-1] - (weights[:-1] / scale) @ center
