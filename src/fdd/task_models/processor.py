"""A wrapper for a transformers image processor that maps the model's output back to the input image."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fdd.task_models.boxes import Boxes
from fdd.task_models.model import convert_to_boxes


class Processor:
    """Inverts the processor's cropping and padding, because the labels cover exactly the input image."""

    def __init__(self, processor: Any, task: str | None) -> None:
        self.processor, self.task = processor, task
        self.options: dict[str, Any] = {}
        if task != "classification" and getattr(processor, "do_center_crop", None):
            # A center crop would discard the edges. A fixed-size network gets the full image, resized to the crop size.
            self.options["do_center_crop"] = False
            if processor.size.height:
                self.options["size"] = processor.crop_size
        if task == "detection" and not type(processor).__name__.startswith("RTDetr"):
            # Other detectors pad only for batching, and their boxes are fractions of the unpadded image.
            self.options["do_pad"] = False
        self.get_input_sizes = cache(self._compute_input_sizes)

    def preprocess(self, images: Tensor, **options: Any) -> Tensor:
        """Convert (B, 3, H, W) in [0, 1] to the model's input. The conversion is differentiable."""
        if self.task == "classification" and not options and images.shape[-2:] == self.get_input_sizes(64, 64)[0]:
            options = {"do_resize": False, "do_center_crop": False}  # the image is already resized and cropped
        # Pass 0-255 values, as from a file: processors differ in whether they rescale, and by which factor.
        batch = self.processor(
            list(255 * images), input_data_format="channels_first", return_tensors="pt", **self.options | options
        )
        return batch["pixel_values"]

    def postprocess(self, output: Any, size: Sequence[int]) -> Any:
        """Return the logits, depths or boxes that cover an image of `size`, a (height, width)."""
        if self.task == "detection":
            return self._postprocess_boxes(output, size)
        if self.task == "depth":
            return self._postprocess_depths(output, size)
        return self._remove_padding(output.logits, size) if self.task == "segmentation" else output.logits

    def _postprocess_boxes(self, output: Any, size: Sequence[int]) -> list[Boxes]:
        padded_size, unpadded_size = self.get_input_sizes(*size)  # detectors pad at the bottom and the right
        fractions = [inner / outer for inner, outer in zip(unpadded_size, padded_size, strict=True)]
        detections = self.processor.post_process_object_detection(output, threshold=0)
        return [convert_to_boxes(image_detections, fractions) for image_detections in detections]

    def _postprocess_depths(self, output: Any, size: Sequence[int]) -> Tensor:
        post_process = self.processor.post_process_depth_estimation
        sizes = [tuple(size)] * len(output.predicted_depth)
        # A post-processor that takes `source_sizes` removes the padding itself.
        if "source_sizes" in inspect.signature(post_process).parameters:
            results = post_process(output, source_sizes=sizes)
        else:
            output.predicted_depth = self._remove_padding(output.predicted_depth[:, None], size)[:, 0]
            results = post_process(output, target_sizes=sizes)
        return torch.stack([result["predicted_depth"] for result in results])

    def _remove_padding(self, maps: Tensor, size: Sequence[int]) -> Tensor:
        """Crop the symmetric padding of DPT's processors from (B, C, H, W) `maps`; their post-processing keeps it."""
        padded_size, (height, width) = self.get_input_sizes(*size)
        if padded_size == (height, width):
            return maps
        top, left = (padded_size[0] - height) // 2, (padded_size[1] - width) // 2
        return functional.interpolate(maps, padded_size, mode="bilinear")[..., top : top + height, left : left + width]

    def _compute_input_sizes(self, height: int, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the model's input size for an image of `height` by `width`, with and without padding."""
        blank_image = torch.zeros(1, 3, height, width)
        do_pad = self.options.get("do_pad", self.processor.do_pad)
        padded_size = tuple(self.preprocess(blank_image, do_pad=do_pad).shape[-2:])
        if not do_pad:
            return padded_size, padded_size
        return padded_size, tuple(self.preprocess(blank_image, do_pad=False).shape[-2:])
