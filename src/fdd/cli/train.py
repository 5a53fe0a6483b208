"""`fdd train`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from fdd.cli import options

if TYPE_CHECKING:
    from fdd.training.loop import TrainingRun
    from fdd.training.recipes import FilterRecipe, PriorRecipe

app = typer.Typer(help="Train weights on a directory of clean images.", no_args_is_help=True)


class Preset(StrEnum):
    """The network that `fdd train filters` trains."""

    SMALL = "small"
    PAPER = "paper"
    FAST = "fast"


ImageDirectory = Annotated[Path, Argument(help="A directory of clean images.")]
Init = Annotated[
    str | None,
    Option(help="The weights file to start from, or 'shipped' for the pretrained weights. Default: a new network."),
]
CheckpointSeconds = Annotated[
    float, Option(min=0, help="The training time in seconds between two checkpoints, each with a validation pass.")
]


@app.command("filters")
def train_filters(
    images: ImageDirectory,
    output: options.OutputWeights,
    preset: Annotated[
        Preset,
        Option(
            help="The network to train: the paper's filter network (Y-FPN), either small or with the paper's 27.5M "
            "parameters, or the network of the method 'fast'."
        ),
    ] = Preset.SMALL,
    augmentation: Annotated[
        str | None, Option(help="Y-FPN only: the augmentation, frequencymix or pasta. Default: frequencymix.")
    ] = None,
    l1_weight: Annotated[
        float | None, Option(min=0, help="Y-FPN only: the weight of the L1 loss in the paper's Eq. 8. Default: 1.")
    ] = None,
    ssim_weight: Annotated[
        float | None, Option(min=0, help="Y-FPN only: the weight of the SSIM loss in Eq. 8. Default: 0.2.")
    ] = None,
    frequency_weight: Annotated[
        float | None, Option(min=0, help="Y-FPN only: the weight of the frequency loss (Eq. 7) in Eq. 8. Default: 0.1.")
    ] = None,
    part: Annotated[
        list[str] | None,
        Option(
            help="Preset fast only: train only this part: gate, planner, or the name of a family for its expert. "
            "Default: all but the planner. Repeatable."
        ),
    ] = None,
    leave_out: Annotated[
        list[str] | None,
        Option(help="Preset fast only: exclude this degradation type, such as fog, from training. Repeatable."),
    ] = None,
    feature_weight: Annotated[
        float | None,
        Option(min=0, help="Preset fast only: the weight of the feature loss, whose networks are downloaded."),
    ] = None,
    steps: options.TrainingSteps = None,
    minutes: options.TrainingMinutes = None,
    batch: options.BatchSize = 8,
    crop: options.CropSize = 96,
    learning_rate: options.LearningRate = 2e-3,
    init: Init = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    checkpoint_seconds: CheckpointSeconds = 120,
    overwrite: options.OverwriteWeights = False,
) -> None:
    """Train a filter network for `fdd restore --filters` or, with --preset fast, weights for `fdd restore --weights`.

    Repeat the command to resume an interrupted run.
    """
    from fdd.training.loop import TrainingRun
    from fdd.training.recipes import FilterRecipe

    recipe = FilterRecipe(
        batch=batch,
        crop=crop,
        init=init,
        preset=preset.value,
        augmentation=augmentation,
        l1_weight=l1_weight,
        ssim_weight=ssim_weight,
        frequency_weight=frequency_weight,
        feature_weight=feature_weight,
        parts=tuple(part or ()),
        left_out=tuple(leave_out or ()),
    )
    run = TrainingRun(
        images,
        output,
        steps=steps,
        minutes=minutes,
        learning_rate=learning_rate,
        seed=seed,
        device=device,
        checkpoint_seconds=checkpoint_seconds,
    )
    _run_training(recipe, run, overwrite)


@app.command("prior")
def train_prior(
    images: ImageDirectory,
    output: options.OutputWeights,
    task: Annotated[
        str | None,
        Option(
            help="segmentation or classification: read the directory as a labeled data set and condition the prior on "
            "its labels, for `fdd evaluate --method diffusion-tta`."
        ),
    ] = None,
    classes: Annotated[int, Option(min=0, help="The number of classes. Required with --task.")] = 0,
    ignore_label: options.IgnoreLabel = None,
    steps: options.TrainingSteps = None,
    minutes: options.TrainingMinutes = None,
    batch: options.BatchSize = 16,
    crop: options.CropSize = 64,
    learning_rate: options.LearningRate = 2e-3,
    init: Init = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    checkpoint_seconds: CheckpointSeconds = 120,
    overwrite: options.OverwriteWeights = False,
) -> None:
    """Train a small diffusion model: unconditional for `fdd restore --prior` or, with --task, label-conditioned.

    Repeat the command to resume an interrupted run.
    """
    from fdd.evaluation.data.layouts import find_training_labels
    from fdd.training.loop import TrainingRun
    from fdd.training.recipes import PriorRecipe

    labels = find_training_labels(images, task, classes, ignore_label) if task or classes else {}
    run = TrainingRun(
        images,
        output,
        steps=steps,
        minutes=minutes,
        learning_rate=learning_rate,
        seed=seed,
        device=device,
        checkpoint_seconds=checkpoint_seconds,
        labels=labels,
    )
    _run_training(PriorRecipe(batch=batch, crop=crop, init=init, classes=classes), run, overwrite)


def _run_training(recipe: "FilterRecipe | PriorRecipe", run: "TrainingRun", overwrite: bool) -> None:
    from fdd.training.progress import show_progress
    from fdd.training.recipes import train_recipe

    run.validate_output(overwrite, recipe.init)
    if run.checkpoint.exists():
        print(f"Resuming from {run.checkpoint}")
    show_progress(train_recipe(recipe, run))
