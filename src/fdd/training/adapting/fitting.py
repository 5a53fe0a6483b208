"""The complete procedure that adapts the default method to a camera, for any criterion."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from fdd.errors import TrainingError
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import restore_images, run_experts
from fdd.ops.unet import UNet, zero_init
from fdd.runtime.subsets import select_evenly_spaced
from fdd.runtime.weights import load_weights
from fdd.training.adapting.criteria import Criterion, measure_distance
from fdd.training.adapting.frames import CameraFrames
from fdd.training.adapting.objective import CameraObjective
from fdd.training.adapting.recognition import add_cameras
from fdd.training.adapting.search import Group, Steps, find_groups
from fdd.training.checkpoints import migrate_camera_checkpoint
from fdd.training.loop import TrainingProgress, TrainingRun, train_network

MAX_VALIDATION_FRAMES, MAX_COMPARED_FRAMES = 6, 20
# The largest ratio of a fitted copy's distance to the unfitted expert's at which the copy is kept, without pairs.
MAX_FITTED_DISTANCE_RATIO = 0.6
# The same with pairs, and the largest ratio of the adapted weights' distance to the initial weights'.
MAX_ADAPTED_DISTANCE_RATIO = 0.93


class FitResult(NamedTuple):
    """The weights to keep, the groups of frames, and three distances on the validation frames."""

    network: FastNetwork
    groups: list[Group]
    validation_indices: list[int]
    input_distance: float
    initial_distance: float
    adapted_distance: float
    is_fitted: bool  # if not, the groups are only recognized, and restored by the initial experts

    @property
    def is_improved(self) -> bool:
        """Whether `network` is the adapted network, and not the initial one."""
        return self.adapted_distance < MAX_ADAPTED_DISTANCE_RATIO * self.initial_distance


def fit_camera(
    initial_network: FastNetwork,
    frames: CameraFrames,
    criterion: Criterion,
    clean: Iterable[Tensor],
    run: TrainingRun,
    settings: Mapping[str, Any],
    progress_callback: Callable[[Iterator[TrainingProgress]], None],
) -> FitResult:
    """Fit copies of the experts to each degraded group of `frames`. `run.minutes` includes the plan search.

    The `clean` images, if any, are negative examples for camera recognition.
    """
    if len(frames.paths) < 2:
        raise TrainingError(
            f"{run.image_directory} contains {len(frames.paths)} frames; at least 2 are required, "
            "and about 30 are recommended"
        )
    start_time = time.perf_counter()
    reference = deepcopy(initial_network)
    reference.lower_precision(frames.device)
    groups = find_groups(reference, frames, criterion)
    degraded = [group for group in groups if group.families]
    validation = [index for group in degraded or groups for index in _select_validation_frames(group)]
    input_distance = measure_distance(criterion, frames, validation, lambda image, _: image)
    initial_distance = measure_distance(
        criterion, frames, validation, lambda image, _: restore_images(reference, image)
    )
    if not degraded:
        return FitResult(
            initial_network, groups, validation, input_distance, initial_distance, initial_distance, is_fitted=False
        )

    network = deepcopy(initial_network)
    plans = [_copy_experts(network, group) for group in degraded]
    plans_by_index = {index: plan for plan, group in zip(plans, degraded, strict=True) for index in group.frame_indices}
    reference = deepcopy(network)
    reference.lower_precision(frames.device)
    temporary_run = _subtract_overhead(run.with_temporary_output(), time.perf_counter() - start_time)
    migrate_camera_checkpoint(temporary_run.checkpoint, network, chain.from_iterable(plans))
    training_indices = [index for index in plans_by_index if index not in validation]
    split = frames.select_subset(training_indices), frames.select_subset(validation)
    plans_by_path = {frames.paths[index]: plan for index, plan in plans_by_index.items()}
    objective = CameraObjective(network.requires_grad_(), reference, plans_by_path, criterion)
    settings = {**settings, "plans": [group.families for group in groups]}
    progress_callback(train_network(objective, temporary_run, settings, split))
    network = load_weights(FastNetwork, temporary_run.output).requires_grad_(False).to(frames.device)

    def measure_copies(copies: FastNetwork) -> float:
        indices = select_evenly_spaced(list(plans_by_index), MAX_COMPARED_FRAMES)
        return measure_distance(
            criterion, frames, indices, lambda image, index: run_experts(copies, image, plans_by_index[index])
        )

    # Fitting always lowers the distance a little by hallucinating the reference's scenes, which is worse than none.
    max_ratio = MAX_ADAPTED_DISTANCE_RATIO if frames.targets else MAX_FITTED_DISTANCE_RATIO
    is_fitted = measure_copies(network) < max_ratio * measure_copies(reference)
    cameras = {plan: group.frame_indices for plan, group in zip(plans, degraded, strict=True)}
    if not is_fitted:
        network = deepcopy(initial_network)
        cameras = {group.families: group.frame_indices for group in degraded if not group.is_unknown}
    add_cameras(network, frames, cameras, clean)
    adapted_distance = measure_distance(criterion, frames, validation, lambda image, _: restore_images(network, image))
    temporary_run.output.unlink()
    result = FitResult(network, groups, validation, input_distance, initial_distance, adapted_distance, is_fitted)
    return result if result.is_improved else result._replace(network=initial_network)


def _copy_experts(network: FastNetwork, group: Group) -> Steps:
    """Add a copy of each of the group's experts to `network`, and return their names."""
    names = tuple(network.copy_expert(family) for family in group.families)
    if group.is_unknown:
        for module in network.get_expert(names[0]).modules():
            if isinstance(module, UNet):
                zero_init(module.head)
    return names


def _select_validation_frames(group: Group) -> list[int]:
    """Select frames between the training frames, because a camera's first frame is the least representative."""
    indices = group.frame_indices
    count = min(MAX_VALIDATION_FRAMES, max(1, len(indices) // 7))
    return select_evenly_spaced(indices[len(indices) // (2 * count) :], count)


def _subtract_overhead(run: TrainingRun, search_seconds: float) -> TrainingRun:
    """Reserve time for the search, and as much again for camera recognition and the final validation."""
    return replace(run, minutes=max(run.minutes - 2 * search_seconds / 60, run.minutes / 3)) if run.minutes else run
