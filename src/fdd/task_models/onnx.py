"""Task models in ONNX files."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fdd.errors import ModelError
from fdd.media.image import Array
from fdd.runtime.digests import compute_digest
from fdd.task_models import yolo
from fdd.task_models.geometry import ModelInput, crop_center_square, stretch_images
from fdd.task_models.model import OUTPUT_KEYS, TaskModel, convert_to_boxes, list_class_names
from fdd.task_models.onnx_graph import Graph
from fdd.task_models.preprocessing import Preprocessing, parse_size

# The tasks that a graph can be scored on, by the value of its `task` metadata.
COMPATIBLE_TASKS = {
    "detect": ("detection",),
    "detection": ("detection",),
    "pose": ("detection",),
    "obb": (),
    "segment": ("detection", "segmentation"),
    "segmentation": ("detection", "segmentation"),
    "semantic": ("segmentation",),
    "classify": ("classification",),
    "classification": ("classification",),
    "depth": ("depth",),
}
MAX_ASPECT_RATIO_CHANGE = 4  # from a graph's input to its output map


def load_onnx_model(path: Path, task: str | None, device: torch.device, preprocessing: Preprocessing) -> TaskModel:
    """Load the graph at `path`. A detector without the outputs boxes, labels and scores is decoded as a YOLO export."""
    graph = Graph(path, device)
    _validate_task(graph, task)
    names = graph.metadata.get("names")
    names = names if isinstance(names, dict | list) else ()
    class_count = len(names) or None
    run_image: Callable[[Tensor], Any] = partial(_run_image, graph, task, preprocessing)
    resize: Callable[[Tensor], ModelInput] = partial(_resize_images, graph, preprocessing)
    fingerprint: Callable[[], str | None] = graph.compute_fingerprint
    if task == "detection" and not {"boxes", "labels", "scores"} <= set(graph.outputs):
        detector = _create_detector(graph, preprocessing, class_count)
        run_image, resize = detector, detector.resize
        class_count = detector.head.class_count or class_count
        fingerprint = partial(_compute_detector_fingerprint, graph, detector)

    def run(images: Tensor) -> Any:
        outputs: list[Any] = [run_image(image) for image in images.split(1)]
        return outputs if task == "detection" else torch.cat(outputs).to(images.device)

    return TaskModel(
        task,
        run,
        names=list_class_names(names),
        class_count=class_count,
        fingerprint=fingerprint,
        resize=resize,
        device_note=graph.fallback_note,
    )


def _validate_task(graph: Graph, task: str | None) -> None:
    graph_task = str(graph.metadata.get("task")).lower()
    compatible_tasks = COMPATIBLE_TASKS.get(graph_task)
    if task is None or compatible_tasks is None or task in compatible_tasks:
        return
    advice = f"pass --task {compatible_tasks[0]}" if compatible_tasks else "oriented boxes are not supported"
    raise ModelError(f"{graph.path} has the metadata task='{graph_task}', so it is not a {task} model; {advice}")


def _create_detector(graph: Graph, preprocessing: Preprocessing, class_count: int | None) -> yolo.Detector:
    if preprocessing.size:
        requested_size = list(parse_size(preprocessing.size))
    else:
        requested_size = np.broadcast_to(graph.metadata.get("imgsz", yolo.DEFAULT_SIZE), 2).tolist()
    stride = graph.stride or 1
    size = graph.resolve_size(tuple(math.ceil(length / stride) * stride for length in requested_size))

    def run_frame(frame: Tensor) -> Array:
        return graph(preprocessing.normalize_images(frame))[graph.outputs[0]]

    return yolo.Detector(run_frame, size, class_count, graph.metadata, graph.path)


def _compute_detector_fingerprint(graph: Graph, detector: yolo.Detector) -> str | None:
    graph_fingerprint = graph.compute_fingerprint()
    return graph_fingerprint and compute_digest(graph_fingerprint, detector.head, detector.size)


def _resize_images(graph: Graph, preprocessing: Preprocessing, images: Tensor) -> ModelInput:
    has_graph_size = list(images.shape[-2:]) == graph.fixed_size
    if graph.metadata.get("task") == "classify" and preprocessing.size is None and not has_graph_size:
        images = crop_center_square(images)
    requested_size = parse_size(preprocessing.size) if preprocessing.size else images.shape[-2:]
    return stretch_images(images, graph.resolve_size(requested_size))


def _run_image(graph: Graph, task: str | None, preprocessing: Preprocessing, image: Tensor) -> Any:
    frame = _resize_images(graph, preprocessing, image).frames
    outputs = graph(preprocessing.normalize_images(frame))
    if task == "detection":
        return convert_to_boxes(outputs, frame.shape[-2:])
    output_name = next((name for name in outputs if name in OUTPUT_KEYS), graph.outputs[0])
    output = torch.from_numpy(outputs[output_name])
    if task in ("depth", "segmentation") and output.ndim > 2:
        _validate_map_shape(graph, task, output, frame)
    return output


def _validate_map_shape(graph: Graph, task: str, output: Tensor, frame: Tensor) -> None:
    """Reject a detector's anchor table, which has as many dimensions as a map but not the input's aspect ratio."""
    height, width = frame.shape[-2:]
    smaller, larger = sorted((output.shape[-1] * height, output.shape[-2] * width))
    if larger > MAX_ASPECT_RATIO_CHANGE * smaller:
        raise ModelError(
            f"{graph.path} outputs {tuple(output.shape)} for a {width}x{height} input, which is not a channels-first "
            f"{task} map of it; if the model is a detector, pass --task detection"
        )
