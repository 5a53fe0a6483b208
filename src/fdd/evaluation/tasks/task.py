"""The interface between a task and the evaluation loop."""

import colorsys
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from PIL import Image

from fdd.media.image import Array


class Task(Protocol):
    """A prediction is the model's output for one image. Its statistics are a small JSON-serializable score record."""

    name: str
    primary_metric: str  # the metric that ranks methods
    image_metric: str  # the display name of the value of `compute_image_score`

    def compute_statistics(self, prediction: Any, label: Any) -> Any:
        """Compute the statistics of one prediction."""

    def compute_metrics(self, statistics: Sequence[Any], weights: Array) -> dict[str, Array]:
        """Compute each (R,) metric from the `statistics` of N images, once for each row of the (R, N) `weights`."""

    def compute_image_score(self, statistics: Any) -> float:
        """Compute the score of one prediction, in percent."""

    def convert_to_label(self, prediction: Any, size: tuple[int, int]) -> Any:
        """Convert the prediction on a clean, unlabeled image of `size` (height, width) to a pseudo-label."""

    def draw_prediction(self, prediction: Any, image: Image.Image, names: Sequence[str]) -> Image.Image:
        """Draw the prediction on the RGB `image`, which may be modified in place."""


def compute_weighted_means(names: Sequence[str], values: Sequence[Sequence[float]], weights: Array) -> dict[str, Array]:
    """Average (N, len(names)) per-image `values` under the (R, N) `weights`, and return an (R,) array by name."""
    means = weights @ np.array(values, np.float64) / weights.sum(1, keepdims=True)
    return dict(zip(names, means.T, strict=True))


def get_class_color(index: int) -> tuple[int, ...]:
    """Return an RGB color that is distinct from those of the preceding class indices."""
    return tuple(
        round(255 * value) for value in colorsys.hsv_to_rgb((0.55 + index * 0.382) % 1, 0.75, 1 - index % 3 * 0.2)
    )


def get_class_name(index: int, names: Sequence[str]) -> str:
    """Return the model's name for the class `index`, or "class N" if it has none."""
    return names[index] if index < len(names) else f"class {index}"
