"""The options that several commands share."""

import math
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

MIN_SECONDS, MAX_SECONDS = 0.001, 10**9


def validate_seconds(value: float | None) -> float | None:
    """Return an option's `value` if it is a valid duration. Unlike Typer's range check, this rejects NaN."""
    if value is not None and (math.isnan(value) or not MIN_SECONDS <= value <= MAX_SECONDS):
        raise BadParameter(f"expected seconds from {MIN_SECONDS} to {MAX_SECONDS}, got {value:g}")
    return value


Seed = Annotated[int, Option(min=0, help="The random seed.")]
Device = Annotated[
    str, Option(help="The device to compute on: cpu, cuda, cuda:N, or auto for CUDA if it is available.")
]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on the Ray cluster at this address; 'local' starts a local one.")
]

# The restoration method
DiffusionSteps = Annotated[
    int | None,
    Option(help="The number of diffusion steps (the paper's N), from 0 to 100. For diffusion methods only."),
]
Stride = Annotated[
    int | None, Option(metavar="N", help="Run only one in N diffusion steps, starting from the same noise level.")
]
Family = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="Apply this degradation family's expert to every image, bypassing the gate: noise, grain, digital, blur, "
        "distortion, weather or light (which includes fog). Repeatable; the experts run in the order given.",
    ),
]
Threshold = Annotated[
    float | None,
    Option(
        help="Restore only images whose degradation score (damage), from 0 to 1, is at least this value. "
        "Default: 0.45 for 'fast', and no threshold for the other methods."
    ),
]
Weights = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Weights for the method 'fast', from `fdd adapt`, `fdd tune` or `fdd train filters --preset fast`. "
        "Default: the pretrained weights.",
    ),
]
Prior = Annotated[
    str | None,
    Option(
        help="The diffusion prior: a file from `fdd train prior`, an ADM checkpoint, or a diffusers model name or "
        "directory. Default: the pretrained prior."
    ),
]
Filters = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="The filter network (Y-FPN) of the methods 'paper' and 'learned-low', from `fdd train filters`. "
        "Default: the pretrained network.",
    ),
]
Guidance = Annotated[float | None, Option(help="The guidance weight of a diffusion method. Default: the method's own.")]

# The task model and its data
Model = Annotated[
    str | None,
    Option(
        help="The task model: a transformers or timm model name, an ONNX file, or file.py:function that returns one."
    ),
]
Size = Annotated[
    str | None, Option(metavar="WIDTHxHEIGHT", help="Resize images to this size for an ONNX or Python model.")
]
Normalization = Annotated[
    str | None,
    Option(
        help="The input normalization of an ONNX or Python model that does not take RGB in [0, 1]: imagenet (mean and "
        "standard deviation), signed (from -1 to 1) or 255 (from 0 to 255)."
    ),
]
IgnoreLabel = Annotated[
    int | None, Option(help="The label value of unlabeled pixels. Default: 255, except in masks of only 0 and 255.")
]
Severity = Annotated[list[int] | None, Option(help="The corruption severity, from 1 to 5. Default: 5. Repeatable.")]

# Output files
OverwriteFiles = Annotated[
    bool,
    Option(
        "--overwrite",
        help="Regenerate up-to-date outputs, and replace other files at the output paths. Inputs are never replaced.",
    ),
]
OverwriteReports = Annotated[
    bool, Option("--overwrite", help="Replace files at the output paths even if fdd did not write them.")
]
Force = Annotated[
    bool, Option("--force", help="Process files that are detected as label or depth maps, instead of copying them.")
]
AllowLoss = Annotated[
    bool,
    Option("--allow-loss", help="Write an output even if it cannot keep its input's bit depth, metadata or tracks."),
]
BitDepth = Annotated[
    int | None,
    Option(
        min=8,
        max=16,
        help="The number of significant bits in 16-bit samples. Default: as the file declares, or else estimated from "
        "the values.",
    ),
]

# Training
OutputWeights = Annotated[Path, Option("--output", "-o", help="The weights file to write.")]
InitialWeights = Annotated[
    str | None, Option(metavar="FILE", help="The weights file to start from. Default: the pretrained weights.")
]
TrainingSteps = Annotated[int | None, Option(help="Stop after this many training steps.")]
TrainingMinutes = Annotated[
    float | None, Option(help="Stop after this many minutes of training. Default: 10, unless --steps is given.")
]
BatchSize = Annotated[int, Option(min=1, help="The number of crops per training step in each process.")]
CropSize = Annotated[int, Option(help="The width and height of a training crop in pixels, a multiple of 16.")]
LearningRate = Annotated[float, Option(min=0, help="The peak learning rate.")]
OverwriteWeights = Annotated[bool, Option("--overwrite", help="Replace the output of a finished run.")]

# Camera health
Interval = Annotated[
    float, Option(metavar="SECONDS", callback=validate_seconds, help="The time between two analyzed frames.")
]
IgnoredConditions = Annotated[
    list[str] | None,
    Option(metavar="CONDITION", help="Do not report this condition, such as low_light or moved. Repeatable."),
]
