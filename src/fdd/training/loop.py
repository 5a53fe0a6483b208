"""The training loop: a step or time budget, validation, checkpoints, exact resumption, and multiple devices."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch

from fdd.errors import SettingError, TrainingError, import_optional
from fdd.media.directories import walk_files
from fdd.runtime.devices import select_device
from fdd.runtime.identity import validate_outputs_are_not_inputs
from fdd.runtime.overwrite import validate_output
from fdd.runtime.weights import save_weights
from fdd.training.checkpoints import load_checkpoint, save_checkpoint
from fdd.training.dataset import ImageDataset, LabelReader, split_dataset
from fdd.training.muon import make_optimizers
from fdd.training.objectives import Objective
from fdd.training.rng import Rng

DEFAULT_MINUTES = 10


@dataclass(frozen=True)
class TrainingRun:
    """A run ends after `steps` or `minutes` of training, whichever comes first. The learning rate then reaches zero."""

    image_directory: Path
    output: Path
    steps: int | None = None
    minutes: float | None = None
    learning_rate: float = 2e-3
    seed: int = 0
    device: str = "auto"
    checkpoint_seconds: float = 120
    labels: Mapping[Path, LabelReader] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if any(budget is not None and budget <= 0 for budget in (self.steps, self.minutes)):
            raise SettingError("the budget in --steps and --minutes must be positive")

    @property
    def checkpoint(self) -> Path:
        """The path of the checkpoint, which exists while the run is unfinished."""
        return self.output.with_name(self.output.name + ".checkpoint")

    def with_temporary_output(self) -> Self:
        """Return a copy that writes to a hidden file beside `output`, for weights that must be validated first."""
        return replace(self, output=self.output.with_name(f".{self.output.name}.tuning"))

    def validate_output(self, overwrite: bool, *inputs: str | Path | None) -> None:
        """Reject an output that is a dataset file or one of `inputs`, or a finished run's without `overwrite`."""
        dataset_paths = (
            path for path in walk_files(self.image_directory) if path.suffix not in (".safetensors", ".checkpoint")
        )
        validate_outputs_are_not_inputs([self.output, self.checkpoint], chain(inputs, dataset_paths))
        validate_output(self.output, overwrite or self.checkpoint.exists())

    def compute_progress(self, step: int, seconds: float) -> float:
        """Return the fraction of the budget that `step` and `seconds` have used."""
        minutes = self.minutes or (math.inf if self.steps else DEFAULT_MINUTES)
        return max(step / (self.steps or math.inf), seconds / 60 / minutes)


@dataclass(frozen=True)
class TrainingProgress:
    """The state after a step. `validation` is the loss on the validation images, measured at each checkpoint."""

    step: int
    fraction: float
    seconds: float
    loss: torch.Tensor
    validation: float | None


def train_network(
    objective: Objective,
    run: TrainingRun,
    settings: Mapping[str, Any],
    split: tuple[ImageDataset, ImageDataset] | None = None,
) -> Iterator[TrainingProgress]:
    """Train `objective.network`, writing it to `run.output` at each checkpoint. Only the main process yields.

    If the checkpoint exists, resume from it; `settings` and the image paths must then match the stored ones. `split` is
    the training and the validation set, by default those of `split_dataset`.
    """
    accelerate = import_optional("accelerate", "train")
    accelerator = accelerate.Accelerator(
        cpu=select_device(run.device).type == "cpu",
        mixed_precision="no",
        kwargs_handlers=[accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)],
    )
    device = accelerator.device if run.device in ("auto", "cuda") else torch.device(run.device)
    training_set, validation_set = split or split_dataset(run.image_directory, device, run.labels)
    names = [path.relative_to(run.image_directory).as_posix() for path in training_set.paths]
    settings = {**settings, "learning_rate": run.learning_rate, "seed": run.seed, "photos": names}
    objective.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    network = objective.network
    optimizers = make_optimizers(network, run.learning_rate)
    step, seconds = 0, 0.0
    if run.checkpoint.exists():
        step, seconds = load_checkpoint(run.checkpoint, network, optimizers, settings)
    parallel_objective = accelerator.prepare_model(objective, device_placement=False)

    last_checkpoint_seconds = seconds
    while (fraction := run.compute_progress(step, seconds)) < 1:
        start_time = time.perf_counter()
        loss = parallel_objective(training_set, step, Rng(f"{run.seed}/{accelerator.process_index}/{step}", device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * _compute_learning_rate_factor(step, fraction)
            optimizer.step()
            optimizer.zero_grad()
        step += 1
        # Every process uses the main process's elapsed time, so that all stop at the same step.
        elapsed = [seconds + time.perf_counter() - start_time]
        (seconds,) = accelerate.utils.broadcast_object_list(elapsed)
        if not accelerator.is_main_process:
            continue
        progress = min(1, run.compute_progress(step, seconds))
        validation = None
        if seconds - last_checkpoint_seconds >= run.checkpoint_seconds or progress == 1:
            validation = _compute_validation_loss(objective, validation_set, device)
            last_checkpoint_seconds = seconds
            save_checkpoint(run.checkpoint, network, optimizers, settings, step, seconds)
            save_weights(network, run.output)
        yield TrainingProgress(step, progress, seconds, loss.detach(), validation)
    if accelerator.is_main_process:
        save_weights(network, run.output)
        run.checkpoint.unlink(missing_ok=True)
    accelerator.end_training()


def _compute_learning_rate_factor(step: int, fraction: float) -> float:
    """Warm up for 60 steps, stay constant, and decay linearly to zero over the last 70% of the budget."""
    return min((step + 1) / 60, 1, (1 - fraction) / 0.7)


@torch.no_grad()
def _compute_validation_loss(objective: Objective, dataset: ImageDataset, device: torch.device) -> float:
    losses = torch.stack(
        [objective(dataset, step, Rng(f"validation/{step}", device)) for step in range(objective.validation_steps)]
    )
    if not losses.isfinite().all():
        raise TrainingError("the validation loss is not finite; the last checkpoint is kept. Lower --learning-rate")
    return float(losses.mean())
