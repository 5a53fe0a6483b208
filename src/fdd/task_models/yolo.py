"""YOLO and RT-DETR exports: their output layouts, decoding, and non-maximum suppression."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fdd.errors import ModelError
from fdd.media.image import Array
from fdd.task_models.boxes import Boxes, compute_iou
from fdd.task_models.geometry import ModelInput, letterbox_images, stretch_images

DEFAULT_SIZE = 640
# The exporters' validation settings, which keep far more boxes than their prediction settings.
MIN_SCORE = 0.001
MAX_CANDIDATE_COUNT = 30000
MAX_BOX_COUNT = 300
NMS_IOU_THRESHOLDS = {"v8": 0.7, "v5": 0.6}
MAX_NORMALIZED_VALUE = 1.5
MAX_UNDECODED_VALUE = 32  # of a cell offset, a log size, or a distance in strides
NOT_IN_PIXELS_MESSAGE = (
    "the model's boxes are not in pixels. If they are grid offsets and log sizes, as in YOLOX's default export, export "
    "it with decoding (--decode_in_inference). If they are normalized to fractions of the image, scale them to pixels "
    "in the graph: only an RT-DETR export whose metadata identifies it may output normalized boxes"
)


class Head(NamedTuple):
    """The layout of an output, and its number of classes where that is known.

    "v8" is (4 + classes, N) and "v5" is (N, 5 + classes), both with `cx cy w h` in pixels first. "end-to-end" is
    (N, 6): corners, score and class. Mask coefficients or keypoints may follow. "rt-detr" is (N, 4 + classes) and
    "rt-detr-top-k" is (N, 6), with a score and a class, both with normalized `cx cy w h` first.
    """

    layout: Literal["v8", "v5", "end-to-end", "rt-detr", "rt-detr-top-k"]
    class_count: int | None


class Detector:
    """Maps a (1, 3, H, W) image to its boxes. `run` maps a frame of `size` to the graph's first output."""

    def __init__(
        self,
        run: Callable[[Tensor], Array],
        size: tuple[int, int],
        class_count: int | None,
        metadata: Mapping[str, Any],
        path: Path,
    ) -> None:
        self.run, self.size = run, size
        output = run(torch.rand(1, 3, *size, generator=torch.Generator().manual_seed(0)))
        head = _infer_head(output[0].astype(np.float32), class_count, metadata) if output.ndim == 3 else None
        if head is None:
            if output.ndim == 3 and has_normalized_boxes(output[0, :, :4]):
                raise ModelError(f"{path}: {NOT_IN_PIXELS_MESSAGE}")
            class_text = f" for {class_count} classes" if class_count else ""
            raise ModelError(
                f"{path} outputs {output.shape}{class_text}; a detector must name its outputs boxes, labels and "
                "scores, or be exported with decoding and output YOLO's (B, 4 + classes, N), (B, N, 5 + classes) or "
                "(B, N, 6), or RT-DETR's (B, N, 4 + classes)"
            )
        self.head = head

    def resize(self, images: Tensor) -> ModelInput:
        """Resize `images` as the exporter does: RT-DETR stretches them, and YOLO letterboxes them."""
        resize = stretch_images if self.head.layout.startswith("rt-detr") else letterbox_images
        return resize(images, self.size)

    def __call__(self, image: Tensor) -> Boxes:
        model_input = self.resize(image)
        output = self.run(model_input.frames)[0].astype(np.float32)
        return model_input.map_boxes(decode_output(output, self.head, self.size))


def decode_output(output: Array, head: Head, size: tuple[int, int]) -> Boxes:
    """Convert the `output` for one frame of `size`, a (height, width), to boxes in fractions of that frame."""
    if not np.isfinite(output).all():
        raise ModelError("the model's output contains NaN or infinite values")
    if head.layout == "end-to-end":
        boxes = _decode_top_k(output[:, :4], output)
        if (boxes.corners[:, 2:] > boxes.corners[:, :2]).any() and has_normalized_boxes(boxes.corners):
            raise ModelError(NOT_IN_PIXELS_MESSAGE)
    elif head.layout == "rt-detr-top-k":
        return _decode_top_k(convert_to_corners(output[:, :4]), output)
    elif head.layout == "rt-detr":
        return _sort_by_score(_select_candidates(output[:, :4], output[:, 4:]), MAX_BOX_COUNT)
    else:
        boxes = _decode_anchors(output, head, size)
    return boxes._replace(corners=boxes.corners / (size[::-1] * 2))


def convert_to_corners(boxes: Array) -> Array:
    """Convert (N, 4) `cx cy w h` to left, top, right and bottom."""
    centers, half_sizes = boxes[:, :2], boxes[:, 2:] / 2
    return np.hstack([centers - half_sizes, centers + half_sizes])


def has_normalized_boxes(boxes: Array) -> bool:
    """Return whether the coordinates in `boxes` are fractions of the image, and not all zero."""
    return bool(0 < np.abs(boxes).max(initial=0) < MAX_NORMALIZED_VALUE)


def apply_nms(boxes: Boxes, iou_threshold: float) -> Boxes:
    """Apply greedy non-maximum suppression within each class, removing boxes whose IoU exceeds `iou_threshold`."""
    ranked = _sort_by_score(boxes, MAX_CANDIDATE_COUNT)
    is_candidate = np.ones(len(ranked.scores), bool)
    kept_indices: list[int] = []
    while is_candidate.any() and len(kept_indices) < MAX_BOX_COUNT:
        best_index = int(is_candidate.argmax())
        kept_indices.append(best_index)
        same_class = np.flatnonzero(is_candidate & (ranked.classes == ranked.classes[best_index]))
        is_candidate[same_class] = (
            compute_iou(ranked.corners[[best_index]], ranked.corners[same_class])[0] <= iou_threshold
        )
        is_candidate[best_index] = False
    return ranked.select(np.array(kept_indices, int))


def _sort_by_score(boxes: Boxes, max_count: int) -> Boxes:
    return boxes.select(np.argsort(-boxes.scores, kind="stable")[:max_count])


def _decode_top_k(corners: Array, output: Array) -> Boxes:
    _validate_scores(output[:, 4].clip(min=0))  # some exporters pad with a negative score
    return Boxes(corners, output[:, 5].round().astype(int), output[:, 4]).select(output[:, 4] > MIN_SCORE)


def _decode_anchors(output: Array, head: Head, size: tuple[int, int]) -> Boxes:
    rows, first_class_column = (output.T, 4) if head.layout == "v8" else (output, 5)
    # Decoded anchors cover the frame, whatever their scores, so their largest coordinate is near the frame's size.
    if rows[:, 2:4].any() and np.abs(rows[:, :4]).max() < min(max(size) / 8, MAX_UNDECODED_VALUE):
        raise ModelError(NOT_IN_PIXELS_MESSAGE)
    scores = rows[:, first_class_column : first_class_column + (head.class_count or 0)]
    if head.layout == "v5":
        scores = scores * rows[:, 4:5]
    return apply_nms(_select_candidates(rows[:, :4], scores), NMS_IOU_THRESHOLDS[head.layout])


def _select_candidates(boxes: Array, scores: Array) -> Boxes:
    """Return one detection for each entry of (N, classes) `scores` above the minimum. `boxes` is `cx cy w h`."""
    _validate_scores(scores)
    anchors, classes = np.nonzero(scores > MIN_SCORE)
    return Boxes(convert_to_corners(boxes[anchors]), classes, scores[anchors, classes])


def _validate_scores(scores: Array) -> None:
    if ((scores < -0.01) | (scores > 1.01)).any():
        raise ModelError(
            f"the model's scores range from {scores.min():.3g} to {scores.max():.3g}, not from 0 to 1 as YOLO's do; "
            "export it with its decoding"
        )


def _is_rt_detr(metadata: Mapping[str, Any]) -> bool:
    return "rtdetr" in f"{metadata.get('head')} {metadata.get('description')}".lower().replace("-", "")


def _infer_head(output: Array, class_count: int | None, metadata: Mapping[str, Any]) -> Head | None:
    """Infer the layout from the 2-D `output` for one image. Return None if it matches no supported layout."""
    row_count, column_count = output.shape
    arguments = metadata.get("args")
    has_extras = metadata.get("task") in ("segment", "pose")
    if _is_rt_detr(metadata) and column_count > 4 and has_normalized_boxes(output[:, :4]):
        if column_count == 6 and (output[:, 5] % 1 == 0).all():
            return Head("rt-detr-top-k", class_count)
        return Head("rt-detr", column_count - 4) if class_count in (None, column_count - 4) else None
    if metadata.get("end2end") is True or (isinstance(arguments, dict) and arguments.get("nms") is True):
        return Head("end-to-end", class_count) if column_count == 6 or (has_extras and column_count > 6) else None
    if class_count is not None and row_count == 4 + class_count and column_count not in (6, 5 + class_count):
        return Head("v8", class_count)
    if column_count == 6 and _has_class_column(output, class_count):
        return Head("end-to-end", class_count)
    if class_count is None:
        # There are always more anchors than classes.
        if 4 < row_count < column_count:
            return Head("v8", row_count - 4)
        return Head("v5", column_count - 5) if column_count > 5 else None
    if column_count == 5 + class_count:
        return Head("v5", class_count)
    return (
        Head("v8", class_count)
        if row_count == 4 + class_count or (has_extras and 4 + class_count < row_count < column_count)
        else None
    )


def _has_class_column(output: Array, class_count: int | None) -> bool:
    """Return whether the last of six columns is a class index, and not the score of a single-class YOLOv5."""
    are_corners = (output[:, 2:4] >= output[:, :2])[output[:, 4] > MIN_SCORE].all()
    is_class = (output[:, 5] % 1 == 0) & (output[:, 5] < (class_count or np.inf))
    return bool(is_class.all() and (are_corners or class_count is not None))
