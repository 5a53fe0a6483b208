"""A camera's frames, at the resolution and bit depth at which they will be restored."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fdd.errors import DataError
from fdd.media.conversion import convert_to_batch
from fdd.media.reading import read_image
from fdd.runtime.subsets import select_evenly_spaced
from fdd.training.dataset import ImageDataset
from fdd.training.rng import Rng

MAX_FRAMES = 96
MAX_CACHED_PIXELS = 2**21
WINDOW_PIXELS = 420_000
CROP_PIXELS = 51_000  # many steps on small crops converge faster than a few on large ones


class CameraFrames(ImageDataset):
    """Degraded frames, with the clean images in `targets` if given. It crops, as resizing changes a degradation."""

    def __init__(self, paths: Sequence[Path], device: torch.device, targets: Mapping[Path, Path] | None = None) -> None:
        super().__init__(select_evenly_spaced(paths, MAX_FRAMES), device, {})
        self.targets = targets or {}

    def select_subset(self, indices: Sequence[int]) -> "CameraFrames":
        """Return the frames at `indices`, sharing this object's cache of decoded images."""
        frames = CameraFrames([self.paths[index] for index in indices], self.device, self.targets)
        frames.load = lambda index: self.load(indices[index])  # type: ignore[assignment]
        return frames

    def crop_frame(
        self, index: int, rng: Rng | None = None, pixel_count: int = WINDOW_PIXELS
    ) -> tuple[Tensor, Tensor | None]:
        """Return (1, 3, H, W) crops of about `pixel_count` pixels of a frame and of its target, if it has one.

        The crop is centered, or with `rng` at a random position and randomly flipped.
        """
        images = _crop_to_pixel_count(torch.cat(self.load(index)), pixel_count, rng).float()
        images = images.flip(3) if rng is not None and rng.sample_bool(0.5) else images
        return images[:1], images[1:] if self.targets else None

    def _load_image(self, index: int) -> tuple[Tensor, ...]:
        paths = [self.paths[index]]
        if self.targets:
            paths.append(self.targets[paths[0]])
        images = [convert_to_batch(read_image(path), self.device) for path in paths]
        if images[0].shape != images[-1].shape:
            raise DataError(f"{paths[0]} and {paths[-1]} differ in size, so they cannot be a pair")
        return tuple(_crop_to_pixel_count(image, MAX_CACHED_PIXELS, None).clone() for image in images)


def _crop_to_pixel_count(images: Tensor, pixel_count: int, rng: Rng | None) -> Tensor:
    scale = min(1, math.sqrt(pixel_count / images.shape[-2:].numel()))
    for axis in (2, 3):
        length = math.ceil(scale * images.shape[axis])
        max_offset = images.shape[axis] - length
        images = images.narrow(axis, max_offset // 2 if rng is None else rng.host.randint(0, max_offset), length)
    return images
