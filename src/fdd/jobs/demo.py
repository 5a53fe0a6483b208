"""The images of `fdd demo`: scikit-image's CC0 samples, degraded by chains of the benchmark's corruptions."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from fdd.errors import import_optional
from fdd.evaluation.corruptions import Condition, corrupt_image
from fdd.evaluation.tasks import make_task
from fdd.media.comparison_grid import render_comparison_grid
from fdd.media.conversion import unpack_images
from fdd.task_models.preprocessing import Preprocessing
from fdd.task_models.sources import load_model

IMAGE_SIZE = (300, 300)
DEGRADED_DIRECTORY = "damaged"
RESTORED_DIRECTORY = "restored"
GRID_FILE_NAME = "before-after.jpg"
SAMPLES = {
    "noise+jpeg": ("chelsea", "gaussian_noise@4+jpeg_compression@1"),
    "defocus+noise": ("coffee", "defocus_blur@3+gaussian_noise@1"),
    "fog+noise": ("chelsea", "fog@3+shot_noise@1"),
    "bright+defocus": ("coffee", "brightness@4+defocus_blur@3"),
    "faded+impulses": ("coffee", "contrast@3+impulse_noise@2"),
}

PredictionRenderer = Callable[[Image.Image], Image.Image]


def generate_degraded_samples() -> dict[str, bytes]:
    """Return the PNG content of each of `SAMPLES`, keyed by its path relative to the output directory."""
    sample_library = import_optional("skimage.data", "corruptions")
    files = {}
    for name, (sample_name, chain) in SAMPLES.items():
        image = ImageOps.fit(Image.fromarray(getattr(sample_library, sample_name)()), IMAGE_SIZE)
        degraded = corrupt_image(np.asarray(image), Condition(chain, 5))
        buffer = io.BytesIO()
        Image.fromarray(degraded).save(buffer, "PNG")
        files[f"{DEGRADED_DIRECTORY}/{name}.png"] = buffer.getvalue()
    return files


def make_prediction_renderer(model_source: str, task_name: str, device: torch.device) -> PredictionRenderer:
    """Return a function that draws the model's prediction on a copy of an image."""
    model = load_model(model_source, task_name, device, Preprocessing())
    task = make_task(task_name, model.depth_output)

    @torch.no_grad()
    def render_prediction(image: Image.Image) -> Image.Image:
        batch = unpack_images(image, device).batch
        prediction = model.calibrate([batch])(batch)[0]
        prediction = prediction.cpu() if isinstance(prediction, torch.Tensor) else prediction
        return task.draw_prediction(prediction, image.copy(), model.names)

    return render_prediction


def render_demo_grid(output_directory: Path, render_prediction: PredictionRenderer | None = None) -> bytes:
    """Return a JPEG with the degraded samples in the top row and the restored samples in the bottom row."""
    render_image = render_prediction or Image.Image.copy
    columns = []
    for name in SAMPLES:
        with (
            Image.open(output_directory / DEGRADED_DIRECTORY / f"{name}.png") as degraded,
            Image.open(output_directory / RESTORED_DIRECTORY / f"{name}.png") as restored,
        ):
            columns.append((name, render_image(degraded), render_image(restored)))
    return render_comparison_grid(columns, IMAGE_SIZE)
