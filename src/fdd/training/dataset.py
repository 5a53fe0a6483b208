"""Random crops from a directory of clean images, of any number and size, in bounded memory."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fdd.errors import TrainingError
from fdd.media.directories import find_images
from fdd.media.map_names import has_map_name
from fdd.media.maps import is_map
from fdd.media.reading import read_image, read_image_size
from fdd.ops.tiling import reflect_pad
from fdd.training.rng import Rng

POOL_SIZE = 768
MAX_PIXELS = 1024 * 1024
MAX_VALIDATION_IMAGES = 8


LabelReader = Callable[[tuple[int, int]], Any]
"""Maps an image's (height, width) to its class index, or to an array of per-pixel indices with -1 for unknown."""


class ImageDataset:
    """Samples from a pool of decoded images on `device`. The pool is a window that slides by one image per step."""

    def __init__(self, paths: Sequence[Path], device: torch.device, labels: Mapping[Path, LabelReader]) -> None:
        self.paths, self.device, self.labels = paths, device, labels
        self.load = lru_cache(POOL_SIZE + POOL_SIZE // 2)(self._load_image)

    def sample_crops(
        self, step: int, count: int, size: int, rng: Rng, wide_probability: float = 0.0, rescale: bool = True
    ) -> Tensor:
        """Return (count, 3, size, size) crops in [0, 1], at a random scale if `rescale` is set.

        With `wide_probability`, a rescaled crop covers most of its image.
        """
        crops = []
        for _ in range(count):
            image = reflect_pad(self._sample_image(step, rng)[0], size, size)
            max_size = min(image.shape[-2:])
            if not rescale:
                window_size = size
            elif rng.sample_bool(wide_probability):
                window_size = max(size, round(max_size * rng.host.uniform(0.6, 1)))
            else:
                window_size = min(max_size, round(size * max(1, 2 ** rng.host.uniform(-0.4, 1.4))))
            window = _sample_window(image, window_size, rng)
            # Many datasets were downsampled without antialiasing, and models trained on them expect that sharpness.
            antialias = window_size > 2.7 * size or rng.sample_bool(0.7)
            crop = _resize_image(image[window], size, size, antialias)
            crops.append(crop.flip(3) if rng.sample_bool(0.5) else crop)
        return torch.cat(crops).to(torch.float32, memory_format=torch.contiguous_format) / 255

    def sample_labeled_crops(self, step: int, count: int, size: int, rng: Rng) -> tuple[Tensor, Tensor]:
        """Return crops at the images' original scale, and their (count, size, size) class indices."""
        crops, labels = [], []
        for _ in range(count):
            image, label = (reflect_pad(tensor, size, size) for tensor in self._sample_image(step, rng))
            window = _sample_window(image, size, rng)
            crops.append(image[window])
            labels.append(label[window][:, 0])
        return torch.cat(crops).contiguous() / 255, torch.cat(labels).long()

    def _sample_image(self, step: int, rng: Rng) -> tuple[Tensor, ...]:
        return self.load((step + rng.host.randrange(min(POOL_SIZE, len(self.paths)))) % len(self.paths))

    def _load_image(self, index: int) -> tuple[Tensor, ...]:
        path = self.paths[index]
        image = torch.from_numpy(read_image(path).to_rgb8()).permute(2, 0, 1)[None]
        height, width = image.shape[-2:]
        if path in self.labels:
            label = torch.as_tensor(self.labels[path]((height, width)), dtype=torch.int16, device=self.device)
            return image.to(self.device), label.expand(1, 1, height, width)
        if (scale := math.sqrt(MAX_PIXELS / (height * width))) < 1:
            image = _resize_image(image, math.ceil(height * scale), math.ceil(width * scale))
        return (image.to(self.device, memory_format=torch.channels_last),)


def split_dataset(
    directory: Path, device: torch.device, labels: Mapping[Path, LabelReader]
) -> tuple[ImageDataset, ImageDataset]:
    """Split the images under `directory` into a training and a validation set. The split depends only on the paths."""
    paths = list(labels) or list_training_images(directory)
    if len(paths) < 2:
        raise TrainingError(f"{directory} contains {len(paths)} images; training needs at least 2, one for validation")
    for path in paths:
        read_image_size(path)  # an unreadable file fails the run now, not hours later
    random.Random(0).shuffle(paths)
    validation_count = min(MAX_VALIDATION_IMAGES, math.ceil(len(paths) / 10))
    validation_paths, training_paths = paths[:validation_count], paths[validation_count:]
    return ImageDataset(training_paths, device, labels), ImageDataset(validation_paths, device, labels)


def list_training_images(directory: Path) -> list[Path]:
    """List the images under `directory`, excluding label and depth maps."""
    return [path for path in find_images(directory) if not _is_map(path, directory)]


def _is_map(path: Path, directory: Path) -> bool:
    """Decode only a file whose name suggests a map, so that listing a large directory is fast."""
    name = path.relative_to(directory)
    return has_map_name(name) and is_map(read_image(path), name)


def _sample_window(image: Tensor, window_size: int, rng: Rng) -> tuple[Any, ...]:
    top, left = (rng.host.randint(0, length - window_size) for length in image.shape[-2:])
    return ..., slice(top, top + window_size), slice(left, left + window_size)


def _resize_image(image: Tensor, height: int, width: int, antialias: bool = True) -> Tensor:
    # Only the CPU can resize uint8, and there it is several times faster than float.
    source = image if image.device.type == "cpu" else image.float()
    return functional.interpolate(source, (height, width), mode="bicubic", antialias=antialias).clamp(0, 255).byte()
