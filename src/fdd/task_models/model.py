"""A frozen task model with its preprocessing, and the conversion of its outputs to predictions."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fdd.errors import ModelError
from fdd.task_models.boxes import Boxes
from fdd.task_models.geometry import ModelInput

OUTPUT_KEYS = ("logits", "out", "predicted_depth", "depth", ("disp", 0))
AXES = {"segmentation": ("B", "classes", "H", "W"), "depth": ("B", "H", "W"), "classification": ("B", "classes")}
MIN_LOGIT = -1e4  # replaces the -inf of a masked class, which cannot be interpolated
ONE_HOT_LOGIT = 20.0
MISSING_CLASS_COUNT_MESSAGE = (
    "the model outputs class indices, not logits; pass --classes with its class count or names"
)


@dataclass(frozen=True)
class TaskModel:
    """`run` maps (B, 3, H, W) in [0, 1] to the raw output. `module` is None unless it is a PyTorch model."""

    task: str | None
    run: Callable[[Tensor], Any]
    module: nn.Module | None = None
    names: Sequence[str] = ()
    depth_output: str = "depth"
    postprocess: Callable[[Any, Sequence[int]], Any] | None = None  # takes the output of `run` and the input (H, W)
    class_count: int | None = None  # None unless the model declares it
    fingerprint: Callable[[], str | None] = lambda: None  # returns a content hash, or None if there is no complete one
    outputs_probability: bool = False  # its single channel is a probability; see `calibrate`
    outputs_class_indices: bool = False  # the argmax is part of the model; see `calibrate`
    resize: Callable[[Tensor], ModelInput] | None = None  # the first step of `run`; None if it has its own processor
    device_note: str = ""  # set if the model does not run on the requested device

    def __call__(self, images: Tensor) -> Any:
        """Return one prediction per image, in the format of the task. Raise `ModelError` on invalid output."""
        if self.task == "detection":
            return self._detect_boxes(images)
        output = self._compute_dense_output(images)
        if self.task == "depth":
            return output
        if output.shape[1] > 1:
            return _convert_softmax_to_logits(output)
        if self.outputs_probability and (output.min() < 0 or output.max() > 1):
            raise ModelError("the model's single output channel is in [0, 1] for some images only; return logits")
        logits = output.logit(1e-7) if self.outputs_probability else output
        return torch.cat([torch.zeros_like(logits), logits], 1)

    @torch.no_grad()
    def calibrate(self, images: Sequence[Tensor]) -> Self:
        """Detect whether a single output channel holds logits, probabilities or class indices, and return a copy.

        Each of the `images` to run the model on is (1, 3, H, W).
        """
        if self.task not in ("segmentation", "classification"):
            return self
        if self._contains_class_indices(extract_prediction(self._compute_output(images[0]))):
            return replace(self, outputs_class_indices=True)
        if self._compute_dense_output(images[0]).shape[1] > 1:
            return self
        values = torch.cat([self._compute_dense_output(image).flatten() for image in images])
        for level in (0.0, 1.0):
            with suppress(Exception):  # a model may fail on a constant image
                values = torch.cat([values, self._compute_dense_output(torch.full_like(images[0], level)).flatten()])
        if values.min() >= 0 and values.max() > max(1, float(values.min())):
            if values.equal(values.round()):
                raise ModelError(MISSING_CLASS_COUNT_MESSAGE)
            if self.task == "segmentation":
                raise ModelError("the model's single output channel is never negative and exceeds 1; return logits")
        return replace(self, outputs_probability=bool(values.min() >= 0 and values.max() <= 1))

    def _compute_output(self, images: Tensor) -> Any:
        output = self.run(images)
        return output if self.postprocess is None else self.postprocess(output, images.shape[-2:])

    def _compute_dense_output(self, images: Tensor) -> Tensor:
        output = extract_prediction(self._compute_output(images))
        axes = AXES[str(self.task)]
        if self.task == "depth" and output.ndim == 4:
            output = output.squeeze(1)
        if self.task != "depth" and self._contains_class_indices(output):
            output = self._encode_one_hot(output.squeeze(1) if output.ndim == len(axes) else output)
        if output.ndim != len(axes) or len(output) != len(images):
            raise ModelError(f"a {self.task} model must output ({', '.join(axes)}), got {tuple(output.shape)}")
        output = output.float()
        if output.sum().isfinite():
            return output
        if not (output if self.task == "depth" else output.amax(1)).isfinite().all():
            raise ModelError("the model's output contains NaN or infinite values")
        return output.clamp(min=MIN_LOGIT)

    def _contains_class_indices(self, output: Tensor) -> bool:
        dimension_count = len(AXES[str(self.task)])
        lacks_class_axis = output.ndim == dimension_count - 1
        if not lacks_class_axis and (output.ndim != dimension_count or output.shape[1] != 1):
            return False
        # One float channel of a two-class model is a logit or a probability.
        may_be_indices = lacks_class_axis or (self.class_count or 0) > 2
        return not output.is_floating_point() or (may_be_indices and output.equal(output.round()))

    def _encode_one_hot(self, output: Tensor) -> Tensor:
        """Convert (B, ...) class indices to (B, classes, ...) logits with the same argmax."""
        if self.class_count is None:
            raise ModelError(MISSING_CLASS_COUNT_MESSAGE)
        indices = output.long()
        if indices.min() < 0 or indices.max() >= self.class_count:
            raise ModelError(
                f"the model outputs class indices from {int(indices.min())} to {int(indices.max())}, and has "
                f"{self.class_count} classes, indexed from 0"
            )
        return ONE_HOT_LOGIT * functional.one_hot(indices, self.class_count).movedim(-1, 1)

    def _detect_boxes(self, images: Tensor) -> list[Boxes]:
        output = self._compute_output(images)
        detections = [item if isinstance(item, Boxes) else convert_to_boxes(item, images.shape[-2:]) for item in output]
        if len(detections) != len(images):
            raise ModelError(f"the model returned detections for {len(detections)} images, expected {len(images)}")
        for boxes in detections:
            if not (np.isfinite(boxes.corners).all() and np.isfinite(boxes.scores).all()):
                raise ModelError("the model's output contains NaN or infinite values")
            unnamed = boxes.classes[(boxes.classes < 0) | (boxes.classes >= len(self.names))]
            if self.names and unnamed.size:
                raise ModelError(
                    f"the model returned the label {unnamed[0]}, but has {len(self.names)} class names, "
                    "indexed from 0; if 0 is the background, add a name for it"
                )
        return detections


def list_class_names(names: Sequence[str] | Mapping[int, str]) -> list[str]:
    """Return `names` in output order, or an empty list if they are all placeholders that a library generated.

    >>> list_class_names({1: "cat", 0: "dog"}), list_class_names(["LABEL_0", "LABEL_1"])
    (['dog', 'cat'], [])
    """
    entries = names.items() if isinstance(names, Mapping) else enumerate(names)
    names_by_index = {int(key): name for key, name in entries}
    ordered_names = [str(names_by_index.get(index, "")) for index in range(max(names_by_index, default=-1) + 1)]
    are_placeholders = all(re.fullmatch(f"(LABEL_|class){index}", name) for index, name in enumerate(ordered_names))
    return [] if are_placeholders else ordered_names


def extract_prediction(output: Any) -> Tensor:
    """Return the prediction in `output`: a tensor, a mapping with one of `OUTPUT_KEYS`, or a sequence's first item."""
    if isinstance(output, Mapping):
        output = next((output[key] for key in OUTPUT_KEYS if key in output), output)
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise ModelError(
            f"the model returned a {type(output).__name__}; return a tensor, or a mapping with 'logits' or 'out'"
        )
    return output


def convert_to_boxes(detections: Any, size: Sequence[float]) -> Boxes:
    """Convert `detections` in torchvision's format, in pixels of an image of `size` (height, width), to `Boxes`."""
    if not isinstance(detections, Mapping) or not {"boxes", "labels", "scores"} <= detections.keys():
        raise ModelError("a detection model must return, for each image, a mapping with 'boxes', 'labels' and 'scores'")
    corners, labels, scores = (
        torch.as_tensor(detections[key]).detach().cpu().double().numpy().ravel()
        for key in ("boxes", "labels", "scores")
    )
    if not len(corners) / 4 == len(labels) == len(scores):
        raise ModelError(
            f"the model returned {len(corners) / 4:g} boxes, {len(labels)} labels and {len(scores)} scores"
        )
    if not np.array_equal(labels, labels.round()):
        raise ModelError("the model returned labels that are NaN or not integers")
    if min(size) > 2 and (corners % 1).any() and np.abs(corners).max() < 1.5:
        raise ModelError("the model returned boxes in fractions of the image; their corners must be in pixels")
    height, width = size
    return Boxes(corners.reshape(-1, 4) / (width, height, width, height), labels.astype(int), scores)


def normalize_images(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Subtract `mean` from each channel of `images`, and divide by `std`."""
    return (images - images.new_tensor(mean)[:, None, None]) / images.new_tensor(std)[:, None, None]


def _convert_softmax_to_logits(output: Tensor) -> Tensor:
    """Convert softmax probabilities to logits, because ensembles, entropies and attacks apply a softmax again."""
    if output.min() >= 0 and (output.sum(1) - 1).abs().max() < 1e-2:
        return output.clamp(min=1e-30).log()
    return output
