"""Classification. A prediction is (classes,) logits, and a label an index."""

from collections.abc import Sequence

from PIL import Image, ImageDraw
from torch import Tensor

from fdd.evaluation.tasks.task import compute_weighted_means, get_class_name
from fdd.media.image import Array


class Classification:
    """Top-1 accuracy in percent."""

    name = "classification"
    primary_metric = "top1"
    image_metric = "top-1"

    def compute_statistics(self, prediction: Tensor, label: int) -> list[float]:
        return [100.0 if int(prediction.argmax()) == label else 0.0]

    def compute_metrics(self, statistics: Sequence[list[float]], weights: Array) -> dict[str, Array]:
        return compute_weighted_means(["top1"], statistics, weights)

    def compute_image_score(self, statistics: list[float]) -> float:
        return statistics[0]

    def convert_to_label(self, prediction: Tensor, size: tuple[int, int]) -> int:
        return int(prediction.argmax())

    def draw_prediction(self, prediction: Tensor, image: Image.Image, names: Sequence[str]) -> Image.Image:
        confidence, index = prediction.softmax(0).max(0)
        caption = f"{get_class_name(int(index), names).split(',')[0]}, {float(confidence):.0%}"
        ImageDraw.Draw(image).text((6, 4), caption, "white", font_size=18, stroke_width=3, stroke_fill="black")
        return image
