"""The report's preview images, as data URIs, so that the page is a single file."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from fdd.diffusion.yfpn import YFPN
from fdd.evaluation.tasks.task import Task
from fdd.media.conversion import convert_to_pillow
from fdd.ops.tiling import reflect_pad

PREVIEW_SIZE = 320
HIGH_BAND_GAIN = 4


def render_previews(
    image: Tensor, task: Task | None, prediction: Any, names: Sequence[str], filters: YFPN | None
) -> dict[str, str]:
    """Render the (1, 3, H, W) "image", the "prediction" on it, and its "low" and "high" bands under `filters`."""
    previews = {"image": _make_thumbnail(image)}
    if task is not None:
        previews["prediction"] = task.draw_prediction(prediction, previews["image"].copy(), names)
    if filters is not None:
        kernels = filters(image := reflect_pad(image, 2, 2))
        previews["low"] = _make_thumbnail(kernels.apply_low_pass(image))
        previews["high"] = _make_thumbnail(0.5 + HIGH_BAND_GAIN * kernels.apply_high_pass(image))
    return {name: _encode_data_uri(preview) for name, preview in previews.items()}


def _make_thumbnail(image: Tensor) -> Image.Image:
    preview = convert_to_pillow(image)
    scale = PREVIEW_SIZE / max(preview.size)
    width, height = (max(1, round(size * scale)) for size in preview.size)
    # Averaging would remove the noise that the preview must show.
    return preview.resize((width, height), Image.Resampling.NEAREST if scale > 0.6 else Image.Resampling.BOX)


def _encode_data_uri(preview: Image.Image) -> str:
    file = io.BytesIO()
    preview.save(file, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
