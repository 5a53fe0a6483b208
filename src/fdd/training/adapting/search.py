"""Clustering a camera's frames by degradation, and searching for each cluster's best plan."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from fdd.fast.backend import FastBackend
from fdd.fast.conditions import CONDITIONS
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import DEFAULT_THRESHOLD, MIN_PROBABILITY, prepare_gate_inputs, run_experts, run_gate
from fdd.fast.planner import MAX_STEPS
from fdd.runtime.subsets import select_evenly_spaced
from fdd.training.adapting.criteria import Criterion, measure_distance
from fdd.training.adapting.frames import CameraFrames

MIN_CLUSTER_SIZE = 4
MAX_CLUSTER_COUNT = 3
MIN_EXPLAINED_VARIANCE = 0.55  # the fraction that a split must explain
MAX_SEARCHED_PIXELS = 700_000
MAX_SEARCHED_FRAMES = 12
MIN_SUSPECTED_LEVEL = 0.25  # the gate's lowest mean level at which a family is a candidate
STEP_DISTANCE_RATIO = 0.93  # each expert must scale the distance by at most this to justify its run time
KNOWN_DISTANCE_RATIO = 0.85  # an expert must scale the cost by less than this to be a better start than the identity
FALLBACK_FAMILY = "light"  # its expert has a tone correction, which learns a color change far faster than a U-Net

Steps = tuple[str, ...]


class Group(NamedTuple):
    """A cluster of frames, its experts' families in order (empty if the frames seem clean), and its conditions."""

    frame_indices: list[int]
    families: Steps
    conditions: tuple[str, ...]
    is_unknown: bool  # the gate suspects no family and no expert helps, so the one expert starts as the identity


@torch.no_grad()
def find_groups(network: FastNetwork, frames: CameraFrames, criterion: Criterion) -> list[Group]:
    """Cluster the frames where they differ as much as day and night, and merge the clusters with the same plan."""
    indices = range(len(frames.paths))
    gate = network.gate
    features = torch.stack([criterion(*frames.crop_frame(index)) for index in indices])
    assessments = [run_gate(gate, *prepare_gate_inputs(gate, frames.load(index)[0])) for index in indices]
    scores = torch.cat([assessment.degradation_scores for assessment in assessments])
    levels = torch.cat([assessment.family_logits for assessment in assessments]).sigmoid()
    is_set_degraded = criterion.compute_distance(features.mean(0)) > criterion.max_clean_distance
    clusters = _cluster_points(features.cpu())
    merged: dict[tuple[Steps, bool], list[int]] = {}
    for cluster in clusters:
        # A small cluster of a clean set, such as its dusk frames, can be far from the mean.
        max_distance = criterion.max_clean_distance * (1 if is_set_degraded else len(features) / len(cluster))
        selection: tuple[Steps, bool] = (), False
        has_high_score = scores[cluster].median() >= DEFAULT_THRESHOLD
        if has_high_score or criterion.compute_distance(features[cluster].mean(0)) > max_distance:
            frame_pixels = frames.crop_frame(cluster[0])[0].shape[-2:].numel()
            frame_count = MAX_SEARCHED_PIXELS // len(clusters) // frame_pixels
            sample = select_evenly_spaced(cluster, min(MAX_SEARCHED_FRAMES, max(2, frame_count)))
            selection = _select_plan(network, frames, criterion, sample, levels[cluster].mean(0))
        merged.setdefault(selection, []).extend(cluster)
    return [
        Group(sorted(cluster), families, _list_conditions(network, frames, cluster), is_unknown)
        for (families, is_unknown), cluster in merged.items()
    ]


def _select_plan(
    network: FastNetwork, frames: CameraFrames, criterion: Criterion, indices: Sequence[int], levels: Tensor
) -> tuple[Steps, bool]:
    """Return the plan with the lowest distance on the frames at `indices`, and whether their degradation is unknown.

    A plan includes the family with the highest of the gate's `levels`, since the distance alone can prefer a wrong
    expert.
    """

    @cache
    def measure_cost(steps: Steps) -> float:
        distance = measure_distance(criterion, frames, indices, lambda image, _: run_experts(network, image, steps))
        return distance / STEP_DISTANCE_RATIO ** len(steps)

    suspected = [name for name, level in zip(network.families, levels, strict=True) if level >= MIN_SUSPECTED_LEVEL]
    if not suspected:
        best: Steps = min(((name,) for name in network.families), key=measure_cost)
        if measure_cost(best) < KNOWN_DISTANCE_RATIO * measure_cost(()):
            return best, False
        return (FALLBACK_FAMILY,), True
    plans = [steps for count in range(1, MAX_STEPS + 1) for steps in combinations(suspected, count)]
    top_family = network.families[int(levels.argmax())]
    return min((steps for steps in plans if top_family in steps), key=measure_cost), False


def _list_conditions(network: FastNetwork, frames: CameraFrames, indices: Sequence[int]) -> tuple[str, ...]:
    backend = FastBackend(network, DEFAULT_THRESHOLD).to(frames.device)
    sample = select_evenly_spaced(indices, MAX_SEARCHED_FRAMES)
    probabilities = torch.cat([backend.analyze(frames.load(index)[0]).probabilities for index in sample]).mean(0)
    return tuple(name for name, value in zip(CONDITIONS, probabilities, strict=True) if value >= MIN_PROBABILITY)


def _cluster_points(points: Tensor) -> list[list[int]]:
    clusters = [torch.arange(len(points))]
    for _ in range(MAX_CLUSTER_COUNT - 1):
        for index, cluster in enumerate(clusters):
            if (mask := _find_split(points[cluster])) is not None:
                clusters[index : index + 1] = cluster[mask], cluster[~mask]
                break
    return [cluster.tolist() for cluster in clusters]


def _find_split(points: Tensor) -> Tensor | None:
    """Return the mask of one side of the best split of (N, D) `points` along their first principal component.

    Return None unless the split explains more than `MIN_EXPLAINED_VARIANCE` of the variance.
    """
    if len(points) < 2 * MIN_CLUSTER_SIZE:
        return None
    centered = points - points.mean(0)
    projections = torch.linalg.eigh(centered @ centered.T).eigenvectors[:, -1]
    ranks = projections.argsort().argsort()
    masks = [ranks < count for count in range(MIN_CLUSTER_SIZE, len(points) - MIN_CLUSTER_SIZE + 1)]
    separations = torch.stack([centered[mask].sum(0).square().sum() / mask.sum() / (~mask).sum() for mask in masks])
    explained = separations * len(points) / (centered.square().sum() + 1e-12)
    return masks[int(explained.argmax())] if explained.max() > MIN_EXPLAINED_VARIANCE else None
