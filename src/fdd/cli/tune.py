"""`fdd tune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fdd.cli import options


def tune(
    images: Annotated[
        Path, Argument(help="A directory of clean images, or one with paired images in degraded/ and clean/.")
    ],
    output: options.OutputWeights,
    model: Annotated[
        str,
        Option(help="The PyTorch task model: a transformers or timm model name, or file.py:function that returns one."),
    ],
    minutes: options.TrainingMinutes = None,
    steps: options.TrainingSteps = None,
    weights: options.InitialWeights = None,
    size: options.Size = None,
    normalise: options.Normalization = None,
    batch: options.BatchSize = 4,
    crop: options.CropSize = 160,
    learning_rate: options.LearningRate = 7e-4,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.OverwriteWeights = False,
    force: Annotated[
        bool, Option("--force", help="Treat the images as clean, even if most of them are scored as degraded.")
    ] = False,
) -> None:
    """Fine-tune the default method for your frozen model, on clean images or image pairs, without labels.

    Pass the result to `fdd restore --weights`. If validation shows no improvement, the starting weights are written.
    """
    from fdd.jobs.tune import tune_weights
    from fdd.task_models.preprocessing import Preprocessing
    from fdd.task_models.sources import get_model_path
    from fdd.training.loop import TrainingRun
    from fdd.training.progress import show_progress

    run = TrainingRun(
        images, output, steps=steps, minutes=minutes, learning_rate=learning_rate, seed=seed, device=device
    )
    run.validate_output(overwrite, weights, get_model_path(model))
    result = tune_weights(
        model,
        Preprocessing(size, normalise),
        initial_weights=weights,
        run=run,
        batch_size=batch,
        crop_size=crop,
        progress_callback=show_progress,
        force=force,
    )
    print(result.summary)
    print(f"Wrote the {'tuned' if result.is_improved else 'starting'} weights to {output}")
