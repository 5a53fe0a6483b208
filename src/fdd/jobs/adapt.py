"""The implementation of `fdd adapt` and `fdd.adapt`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from fdd.errors import SettingError, TrainingError
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import restore_images
from fdd.jobs.fit_summary import format_fit_summary
from fdd.media.comparison_grid import render_comparison_grid
from fdd.media.conversion import convert_to_pillow
from fdd.media.video_sampling import open_image_directory
from fdd.restorer import Restorer
from fdd.runtime.atomic import write_atomically
from fdd.runtime.devices import select_device
from fdd.runtime.digests import compute_content_digest
from fdd.runtime.overwrite import validate_output
from fdd.runtime.subsets import select_evenly_spaced
from fdd.runtime.weights import load_weights, save_weights
from fdd.task_models.model import TaskModel
from fdd.task_models.preprocessing import Preprocessing
from fdd.task_models.sources import ModelSource, compute_model_fingerprint, get_model_path, load_model
from fdd.training.adapting.criteria import StatisticsCriterion
from fdd.training.adapting.fitting import FitResult, fit_camera
from fdd.training.adapting.frames import MAX_FRAMES, CameraFrames
from fdd.training.dataset import list_training_images
from fdd.training.feature_loss import RESNET
from fdd.training.feature_statistics import find_normalization_layers, get_running_statistics
from fdd.training.loop import TrainingRun
from fdd.training.progress import show_progress

PROXY_MODEL = f"timm/{RESNET}"
DEFAULT_MINUTES = 3
CHECKPOINT_SECONDS = 30
LEARNING_RATE = 1e-3
MAX_CLEAN_IMAGES = 48
GRID_SUFFIX = ".before-after.jpg"
GRID_COLUMN_COUNT = 4
GRID_CELL_SIZE = (480, 360)


def adapt(
    damaged: str | Path,
    model: ModelSource | None = None,
    *,
    clean: str | Path | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    output: str | Path | None = None,
    weights: str | Path | None = None,
    size: str | None = None,
    normalise: str | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    overwrite: bool = False,
) -> Restorer:
    """Fit the default method to one camera and one frozen model, from degraded frames alone, and return its restorer.

    Progress and a summary are printed to standard error.

    Args:
        damaged: a video, or a directory of the camera's degraded frames. About 30 frames are enough.
        model: an `nn.Module` that takes RGB in [0, 1], or any model that `fdd evaluate` accepts. It is not modified.
        clean: a video or a directory of clean images, of any scenes. Required for a model without batch normalization.
        minutes: the time budget. The default is 3, unless `steps` is given.
        steps: the maximum number of training steps.
        output: the weights file to write. A comparison grid is written next to it, and so is the checkpoint from which
            an interrupted run resumes.
        weights: the weights file to start from. By default, the pretrained weights.
        size: the "WIDTHxHEIGHT" to resize images to, for a Python model.
        normalise: the input normalization of a Python model: "imagenet", "signed" or "255".
        seed: the random seed, which determines the order of the frames.
        device: the device to compute on. By default, CUDA if it is available.
        overwrite: replace the `output` of a finished run.
    """
    if minutes is None and steps is None:
        minutes = DEFAULT_MINUTES
    with TemporaryDirectory() as temporary_directory, torch.inference_mode(False), ExitStack() as stack:
        frame_directory = stack.enter_context(open_image_directory(Path(damaged), MAX_FRAMES, separate_fields=True))
        clean_directory = None
        if clean is not None:
            clean_directory = stack.enter_context(open_image_directory(Path(clean), MAX_CLEAN_IMAGES))
        output_path = Path(output or Path(temporary_directory, "camera.safetensors"))
        grid_path = output_path.with_name(output_path.stem + GRID_SUFFIX)
        run = TrainingRun(
            frame_directory,
            output_path,
            steps=steps,
            minutes=minutes,
            learning_rate=LEARNING_RATE,
            seed=seed,
            device=str(device or "auto"),
            checkpoint_seconds=CHECKPOINT_SECONDS,
        )
        selected_device = select_device(device)
        frames = CameraFrames(_find_frames(frame_directory), selected_device)
        clean_frames = _open_clean_frames(clean_directory, selected_device)
        input_paths = [weights, get_model_path(model), damaged, clean, *clean_frames.paths]
        run.validate_output(overwrite, *input_paths)
        validate_output(grid_path, overwrite, [*input_paths, *frames.paths])

        initial_network = load_weights(FastNetwork, weights).requires_grad_(False).to(selected_device)
        extractor = _load_feature_extractor(model, Preprocessing(size, normalise), clean is not None, selected_device)
        assert extractor.module is not None
        clean_crops = None if clean is None else _iterate_crops(clean_frames)
        criterion = StatisticsCriterion(extractor.module, extractor.run, frames.crop_frame(0)[0], clean_crops)
        settings = {
            "model": compute_model_fingerprint(model, extractor.module),
            "weights": weights and str(weights),
            "clean": [path.name for path in clean_frames.paths],
            "preprocessing": (size, normalise),
        }
        for key, source, directory in (("video", damaged, frame_directory), ("clean video", clean, clean_directory)):
            if source and directory and Path(source).is_file():  # the frames' names do not identify a video
                settings[key] = compute_content_digest(directory)
        _log_message(f"Analyzing {len(frames.paths)} frames.")
        fit = fit_camera(initial_network, frames, criterion, _iterate_crops(clean_frames), run, settings, show_progress)
        save_weights(fit.network, output_path)
        _log_message(format_fit_summary(fit, "distance from clean images"))
        if output is not None:
            write_atomically(grid_path, _render_validation_grid(fit, frames))
            weights_label = "adapted" if fit.is_improved else "starting"
            _log_message(f"Wrote the {weights_label} weights to {output_path}, and a comparison grid to {grid_path}")
        return Restorer(weights=output_path, device=device)


def _find_frames(directory: Path) -> list[Path]:
    paths = [path for path in list_training_images(directory) if not path.name.endswith(GRID_SUFFIX)]
    if not paths:
        raise TrainingError(f"{directory} contains no images")
    return paths


def _open_clean_frames(directory: Path | None, device: torch.device) -> CameraFrames:
    paths = [] if directory is None else select_evenly_spaced(_find_frames(directory), MAX_CLEAN_IMAGES)
    return CameraFrames(paths, device)


def _iterate_crops(frames: CameraFrames) -> Iterator[Tensor]:
    return (frames.crop_frame(index)[0] for index in range(len(frames.paths)))


def _load_feature_extractor(
    source: ModelSource | None, preprocessing: Preprocessing, has_clean_images: bool, device: torch.device
) -> TaskModel:
    """Return a frozen copy of the user's model or, if it exposes no normalization layers, of `PROXY_MODEL`."""
    if source is None and preprocessing != Preprocessing():
        raise SettingError("--size and --normalise describe a model's input, so they need --model")
    if isinstance(source, nn.Module):
        source = deepcopy(source)
    model = None if source is None else load_model(source, None, device, preprocessing)
    if model is None or model.module is None or not find_normalization_layers(model.module):
        reason = "No model was given" if model is None else "The model exposes no PyTorch normalization layers"
        _log_message(f"{reason}, so {PROXY_MODEL} is the proxy model.")
        # Reloaded as a Python model, it receives the frames without resizing.
        module = load_model(PROXY_MODEL, None, device, Preprocessing()).module
        assert module is not None
        model = load_model(module, None, device, Preprocessing(normalise="imagenet"))
    assert model.module is not None
    batch_norm_count = len(get_running_statistics(model.module))
    layer_count = len(find_normalization_layers(model.module))
    if not has_clean_images and 2 * batch_norm_count < layer_count:
        raise SettingError(
            f"only {batch_norm_count} of the model's {layer_count} normalization layers store running statistics of "
            "clean images; pass a directory of clean images as --clean, or omit --model"
        )
    model.module.requires_grad_(False).to(memory_format=torch.channels_last)
    return model


def _render_validation_grid(fit: FitResult, frames: CameraFrames) -> bytes:
    columns = []
    for index in select_evenly_spaced(fit.validation_indices, GRID_COLUMN_COUNT):
        image = frames.load(index)[0]
        restored = restore_images(fit.network, image)
        columns.append((frames.paths[index].name, convert_to_pillow(image), convert_to_pillow(restored)))
    return render_comparison_grid(columns, GRID_CELL_SIZE)


def _log_message(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
