"""A dataset and a task model, loaded and validated against each other."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fdd.errors import DataError, FddError, ModelError, SettingError
from fdd.evaluation.corruptions import Condition
from fdd.evaluation.data.classification import CLASS_ORDERS, read_array
from fdd.evaluation.data.layouts import open_dataset
from fdd.evaluation.data.samples import Classes, Dataset, ImageSource, validate_class_count
from fdd.evaluation.data.text import read_lines, read_text
from fdd.evaluation.data.validation import ORIENTATIONS, validate_dataset
from fdd.evaluation.tasks import make_task
from fdd.evaluation.tasks.task import Task
from fdd.media.directories import is_image, walk_files
from fdd.media.image import Array
from fdd.runtime.devices import select_device
from fdd.runtime.subsets import select_evenly_spaced
from fdd.task_models.boxes import Boxes
from fdd.task_models.geometry import ModelInput, stretch_images
from fdd.task_models.model import TaskModel
from fdd.task_models.preprocessing import Preprocessing, parse_size
from fdd.task_models.sources import ModelSource, get_model_path, load_model

PLACEHOLDER_CLASS_NAMES = ("", "N/A", "background", "__background__")
DEFAULT_PROBE_SIZE = (224, 224)
RESTORE_FIRST, RESIZE_FIRST = ORDERS = ("restore-first", "resize-first")


@dataclass(frozen=True)
class Benchmark:
    """The dataset and the task model to evaluate on. With no task and model, only PSNR and SSIM are scored.

    Attributes:
        data: a directory in one of the layouts of docs/datasets.md, a YOLO data.yaml, or a video.
        task: "segmentation", "depth", "classification" or "detection".
        model: a transformers or timm name, an ONNX file, "file.py:function", or the model itself.
        size: "WIDTHxHEIGHT" to resize images to, for an ONNX or Python model.
        normalise: "imagenet", "signed" or "255", for an ONNX or Python model that does not take [0, 1].
        depth_output: what a depth model outputs; see `tasks.depth.Depth`.
        classes: the number of classes in the data, or a text file with the model's class names, one per line.
        ignore_label: the value of unlabeled pixels in a plain label map. By default 255, except in 0/255 masks.
        limit: score only this many images, evenly spaced over the dataset. For a video, 100 by default.
        crop: score only the central "WIDTHxHEIGHT" of each degraded image, to make slow methods affordable.
        split: a file that lists the frames of KITTI to score, such as Eigen's.
        orientation: "upright" or "stored": whether the labels follow the images' EXIF orientation.
        class_order: "numeric" or "text": the order of the model's outputs, for class directories named by numbers.
        scored_classes: the names or indices of the only classes to score, for detection and segmentation.
        confidence: the minimum score of a detection for precision and recall. By default 0.5.
        order: "restore-first" restores each image at its own size. "resize-first" resizes or letterboxes it to the
            model's input size and restores that frame, as a graph from `fdd export --model` does.
        cache_key: reuse the scores of Python models and restorers that were stored under the same text. It asserts
            that nothing they read has changed, other than their own file and weights.
    """

    data: Path
    task: str | None = None
    model: ModelSource | None = None
    size: str | None = None
    normalise: str | None = None
    depth_output: str | None = None
    classes: int | str | None = None
    ignore_label: int | None = None
    limit: int | None = None
    crop: str | None = None
    split: str | Path | None = None
    orientation: str | None = None
    class_order: str | None = None
    scored_classes: Sequence[str] = ()
    confidence: float | None = None
    order: str = RESTORE_FIRST
    cache_key: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", Path(self.data))
        names = [self.scored_classes] if isinstance(self.scored_classes, str) else self.scored_classes
        object.__setattr__(self, "scored_classes", tuple(map(str, names)))
        if (self.task is None) != (self.model is None):
            raise SettingError("--task and --model must be passed together")
        if self.limit is not None and self.limit < 1:
            raise SettingError(f"--limit must be at least 1, got {self.limit}")
        if self.crop is not None and self.task not in (None, "segmentation", "depth"):
            raise SettingError(f"--crop requires the task segmentation or depth, got {self.task}")
        if self.crop is not None:
            parse_size(self.crop)
        if self.task is not None:
            make_task(self.task, self.depth_output or "depth")
        if self.split is not None and self.task != "depth":
            raise SettingError(f"--split lists KITTI frames and requires the task depth, got {self.task}")
        if self.scored_classes and self.task not in ("detection", "segmentation"):
            raise SettingError(f"--class requires the task detection or segmentation, got {self.task}")
        if self.class_order is not None and self.task != "classification":
            raise SettingError(f"--class-order requires the task classification, got {self.task}")
        if self.confidence is not None and self.task != "detection":
            raise SettingError(f"--confidence requires the task detection, got {self.task}")
        if self.confidence is not None and not 0 <= self.confidence <= 1:
            raise SettingError(f"--confidence must be from 0 to 1, got {self.confidence}")
        for name, choices in {"orientation": ORIENTATIONS, "class_order": CLASS_ORDERS, "order": ORDERS}.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise SettingError(f"unknown {name.replace('_', ' ')} '{value}'; choose from {', '.join(choices)}")
        if not self.data.exists():
            raise DataError(f"{self.data}: no such file or directory")

    @property
    def input_paths(self) -> list[str | Path | None]:
        """The option values that may be paths of input files, other than the images and their labels."""
        return [self.data, get_model_path(self.model), str(self.classes or ""), self.split]


class LoadedBenchmark:
    """A `Benchmark` with its model loaded."""

    def __init__(self, benchmark: Benchmark, device: str) -> None:
        self.benchmark = benchmark
        self.device = select_device(device)
        self.model: TaskModel | None = None
        self.task: Task | None = None
        self.supports_batching = False
        if benchmark.task is not None and benchmark.model is not None:
            preprocessing = Preprocessing(benchmark.size, benchmark.normalise)
            self.model = load_model(benchmark.model, benchmark.task, self.device, preprocessing)
            depth_output = benchmark.depth_output or self.model.depth_output
            self.task = make_task(benchmark.task, depth_output, benchmark.confidence)
            if benchmark.task in ("segmentation", "classification"):
                # The output of a model that ends in an argmax does not show its class count.
                self.model = replace(self.model, class_count=self._read_class_count() or self.model.class_count)
            self.model = replace(self.model, names=self.classes.names)
        if benchmark.order == RESIZE_FIRST and (self.model is None or self.model.resize is None):
            raise SettingError(f"--order {RESIZE_FIRST} requires an ONNX or Python model, got {benchmark.model}")

    @cached_property
    def classes(self) -> Classes:
        """The model's classes, validated against `Benchmark.classes`."""
        declared, task = self.benchmark.classes, self.benchmark.task
        if self.model is None or task == "depth":
            return Classes()
        names = self.model.names
        count = self.model.class_count if task == "detection" else len(self.probe_prediction)
        if declared is not None and not str(declared).isdecimal():
            names = read_lines(path := Path(str(declared)))
            if count is None and len(names) < len(read_text(path).rstrip().splitlines()):
                raise DataError(f"{path} has blank lines; remove them, or write N/A for each label that has no class")
            validate_class_count(str(declared), len(names), Classes(count))
        elif declared is not None:
            # A detector may have placeholder names for the gaps in its dataset's category ids.
            named_count = sum(name not in PLACEHOLDER_CLASS_NAMES for name in names)
            if not names or int(declared) != named_count or task != "detection":
                validate_class_count(f"by --classes, {self.benchmark.data}", int(declared), Classes(count))
            count = count or int(declared)
        if task == "classification" and len(names) not in (0, count):
            raise ModelError(f"the model names {len(names)} classes, and predicts {count}")
        return Classes(count, names, is_confirmed=declared is not None, order=self.benchmark.class_order)

    def load_dataset(self, conditions: Sequence[Condition]) -> Dataset:
        """Open, subsample and validate the dataset, for scoring under `conditions`."""
        benchmark = self.benchmark
        split = None if benchmark.split is None else Path(benchmark.split)
        dataset = open_dataset(
            benchmark.data, benchmark.task, self.classes, conditions, ignore_label=benchmark.ignore_label, split=split
        )
        dataset = replace(dataset, samples=select_evenly_spaced(dataset.samples, benchmark.limit))
        will_corrupt = bool(conditions) and not dataset.stored_conditions
        return validate_dataset(dataset, benchmark.data, will_corrupt, benchmark.orientation)

    def calibrate(self, images: Sequence[Tensor]) -> None:
        """Run the model on `images`, each (1, 3, H, W), to detect its output format and its support for batching."""
        if self.model is None:
            return
        with _wrap_model_errors(images[0]):
            self.model = self.model.calibrate([*images, make_probe_image(images[0].shape[-2:], self.device)])
        # A function written for one image may fail on a batch, or mix its images, as scaling by the maximum does.
        pair = torch.cat([images[0], 0.75 * images[0].flip(3)])
        with suppress(ModelError):
            self.supports_batching = all(map(_are_close, self.predict(pair), self._run_model(pair)))

    def prepare_input(self, images: Tensor) -> ModelInput:
        """Return the frames that a restorer receives for the (B, 3, H, W) `images`, in the benchmark's order."""
        if self.benchmark.order == RESIZE_FIRST and self.model and self.model.resize:
            return self.model.resize(images)
        return stretch_images(images)

    def split_batch(self, images: Tensor) -> Sequence[Tensor]:
        """Split `images` into batches of one if the model does not support batching."""
        return [images] if self.supports_batching else images.split(1)

    def predict(self, images: Tensor) -> list[Any]:
        """Return one prediction for each of the (B, 3, H, W) `images`. Raises `ModelError`."""
        return [prediction for chunk in self.split_batch(images) for prediction in self._run_model(chunk)]

    @cached_property
    def probe_prediction(self) -> Any:
        """The model's prediction on a fixed noise image."""
        return self._run_model(make_probe_image(self._get_probe_size(), self.device))[0]

    @torch.no_grad()
    def _run_model(self, images: Tensor) -> Any:
        assert self.model is not None
        with _wrap_model_errors(images):
            return self.model(images)

    def _read_class_count(self) -> int | None:
        """Return the class count that `--classes` declares, as a number or as a file of names."""
        if (classes := self.benchmark.classes) is None:
            return None
        return int(classes) if str(classes).isdecimal() else len(read_lines(Path(str(classes))))

    def _get_probe_size(self) -> tuple[int, int]:
        data = self.benchmark.data
        if self.benchmark.crop is not None:
            return parse_size(self.benchmark.crop)
        if (data / "labels.npy").is_file() and (arrays := sorted({*data.glob("[!.]*.npy")} - {data / "labels.npy"})):
            return read_array(arrays[0]).shape[1:3]
        root = data / "images" if (data / "images").is_dir() else data
        first_image = next(filter(is_image, walk_files(root)), None) if root.is_dir() else None
        return DEFAULT_PROBE_SIZE if first_image is None else ImageSource(first_image).read_header().display_size


def make_probe_image(size: Sequence[int], device: torch.device) -> Tensor:
    """Return (1, 3, H, W) uniform noise from a fixed seed."""
    return torch.rand(1, 3, *size, generator=torch.Generator().manual_seed(0)).to(device)


def summarize_prediction(prediction: Tensor | Boxes) -> list[str]:
    """Return up to four statistics of `prediction`, rounded so that they do not depend on the thread count."""
    chunks = np.array_split(_flatten_prediction(prediction), 4)
    return [f"{np.abs(chunk).mean():.3g}" for chunk in chunks if len(chunk)]


def _flatten_prediction(prediction: Tensor | Boxes) -> Array:
    if isinstance(prediction, Boxes):
        return np.sort(np.concatenate([prediction.scores, prediction.corners.ravel()]))
    return prediction.float().flatten().cpu().numpy()


def _are_close(first: Tensor | Boxes, second: Tensor | Boxes) -> bool:
    first_values, second_values = _flatten_prediction(first), _flatten_prediction(second)
    tolerance = 2e-3 * np.abs(first_values).max(initial=0)
    return first_values.shape == second_values.shape and np.allclose(first_values, second_values, 0, tolerance)


@contextmanager
def _wrap_model_errors(images: Tensor) -> Iterator[None]:
    try:
        yield
    except FddError:
        raise
    except Exception as error:  # a user's model may raise anything
        raise ModelError(f"the model fails on a {tuple(images.shape)} image: {error!r}") from error
