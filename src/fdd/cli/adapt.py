"""`fdd adapt`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fdd.cli import options


def adapt(
    frames: Annotated[Path, Argument(help="A video, or a directory of about 30 degraded frames, from one camera.")],
    output: options.OutputWeights,
    model: options.Model = None,
    clean: Annotated[
        Path | None,
        Option(help="A directory of clean images, or a clean video. Required for a model without batch normalization."),
    ] = None,
    minutes: Annotated[
        float | None, Option(help="The time budget in minutes. Default: 3, unless --steps is given.")
    ] = None,
    steps: options.TrainingSteps = None,
    weights: options.InitialWeights = None,
    size: options.Size = None,
    normalise: options.Normalization = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.OverwriteWeights = False,
) -> None:
    """Fit weights to one camera's degradation from its own frames, without labels or clean pairs.

    Pass the result to `fdd restore --weights`. Repeat the command to resume an interrupted run.
    """
    from fdd.jobs import adapt as job

    job.adapt(
        frames,
        model,
        clean=clean,
        minutes=minutes,
        steps=steps,
        output=output,
        weights=weights,
        size=size,
        normalise=normalise,
        seed=seed,
        device=device,
        overwrite=overwrite,
    )
