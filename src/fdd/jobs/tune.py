"""The implementation of `fdd tune`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from fdd.errors import ModelError, TrainingError
from fdd.evaluation.data.layouts import find_paired_paths
from fdd.fast.backend import FastBackend
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import DEFAULT_THRESHOLD
from fdd.jobs.fit_summary import format_fit_summary
from fdd.runtime.devices import select_device
from fdd.runtime.subsets import select_evenly_spaced
from fdd.runtime.weights import PRETRAINED_DIRECTORY, load_weights, save_weights
from fdd.task_models.preprocessing import Preprocessing
from fdd.task_models.sources import compute_model_fingerprint, load_model
from fdd.training.adapting.criteria import PairedCriterion
from fdd.training.adapting.fitting import fit_camera
from fdd.training.adapting.frames import CameraFrames
from fdd.training.checkpoints import load_initial_network
from fdd.training.dataset import split_dataset
from fdd.training.loop import TrainingProgress, TrainingRun, train_network
from fdd.training.tuning import TuningObjective, compute_validation_error

MAX_CHECKED_IMAGES = 24


class TuningResult(NamedTuple):
    """Whether the tuned weights were kept, and a summary of their validation loss."""

    is_improved: bool
    summary: str


def tune_weights(
    model_source: str,
    preprocessing: Preprocessing,
    initial_weights: str | None,
    run: TrainingRun,
    batch_size: int,
    crop_size: int,
    progress_callback: Callable[[Iterator[TrainingProgress]], None],
    force: bool = False,
) -> TuningResult:
    """Write the tuned weights to `run.output` or, if they are no better, the initial weights.

    If `run.image_directory` contains degraded and clean pairs, train on those. Otherwise its images must be clean,
    unless `force` is set. `progress_callback` must exhaust the iterator that it receives, which runs the training.
    """
    device = select_device(run.device)
    model = load_model(model_source, None, device, preprocessing)
    if model.module is not None:
        model.module.requires_grad_(False).to(memory_format=torch.channels_last)
    elif model_source.endswith(".onnx"):
        raise ModelError(f"tuning requires gradients, so --model must be a PyTorch model, got {model_source}")
    initial_network = load_weights(FastNetwork, initial_weights).requires_grad_(False).to(device)
    settings = {
        "model": compute_model_fingerprint(model_source, model.module),
        "weights": initial_weights,
        "batch": batch_size,
        "crop": crop_size,
        "preprocessing": repr(preprocessing),
    }
    if (target_paths := find_paired_paths(run.image_directory)) is not None:
        frames = CameraFrames(list(target_paths), device, target_paths)
        fit = fit_camera(initial_network, frames, PairedCriterion(model.run), (), run, settings, progress_callback)
        save_weights(fit.network, run.output)
        return TuningResult(fit.is_improved, format_fit_summary(fit, "error"))

    training_split, validation_split = split_dataset(run.image_directory, device, {})
    temporary_run = run.with_temporary_output()
    if not force and not temporary_run.checkpoint.exists():
        checked_paths = select_evenly_spaced([*training_split.paths, *validation_split.paths], MAX_CHECKED_IMAGES)
        _validate_images_are_clean(initial_network, CameraFrames(checked_paths, device), run.image_directory)
    initial_error = compute_validation_error(initial_network, model.run, validation_split)
    weights_path = initial_weights or PRETRAINED_DIRECTORY / "fast.safetensors"
    network = load_initial_network(FastNetwork, None, weights_path, temporary_run.checkpoint)
    objective = TuningObjective(network, batch_size, crop_size, model.run)
    progress_callback(train_network(objective, temporary_run, settings))
    tuned_network = load_weights(FastNetwork, temporary_run.output).to(device)
    tuned_error = compute_validation_error(tuned_network, model.run, validation_split)
    is_improved = tuned_error < initial_error
    save_weights(tuned_network if is_improved else initial_network, run.output)
    temporary_run.output.unlink()
    summary = f"Validation loss: {initial_error:.3f} before, {tuned_error:.3f} after (lower is better)."
    return TuningResult(is_improved, summary)


@torch.no_grad()
def _validate_images_are_clean(network: FastNetwork, frames: CameraFrames, directory: Path) -> None:
    """Raise `TrainingError` if most `frames` are degraded, since tuning would train the gate to score them as clean."""
    image_count = len(frames.paths)
    backend = FastBackend(network, DEFAULT_THRESHOLD)
    scores = (backend.analyze(frames.load(index)[0]).damage for index in range(image_count))
    degraded_count = sum(bool(score >= DEFAULT_THRESHOLD) for score in scores)
    if 2 * degraded_count > image_count:
        raise TrainingError(
            f"{degraded_count} of {image_count} sampled images in {directory} are scored as degraded, but tuning "
            "requires clean images; to train on degraded frames use `fdd adapt`, or pass --force if they are clean"
        )
