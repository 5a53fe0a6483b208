"""Loading of a sample's images and label: decoded or corrupted, oriented upright, cropped, and batched."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from fdd.errors import DataError, ModelError
from fdd.evaluation.adaptation import run_pgd_attack
from fdd.evaluation.benchmark import LoadedBenchmark
from fdd.evaluation.corruptions import ATTACK, CLEAN, Condition, corrupt_image
from fdd.evaluation.data.samples import Sample
from fdd.evaluation.tasks.depth import DepthMap
from fdd.media.image import Array
from fdd.media.orientation import apply_exif_orientation
from fdd.ops.layout import convert_uint8_to_batch
from fdd.runtime.prefetch import batch_by_size
from fdd.task_models.preprocessing import parse_size

T = TypeVar("T")

MAX_BATCH_PIXELS = 2**20
MAX_BATCH_SIZE = 32


class DecodedSample(NamedTuple):
    """`images` has uint8 (H, W, 3) pixels for each of `conditions`, and for the clean condition if there is one.

    The image of an attack is still the clean one.
    """

    sample: Sample
    conditions: Sequence[Condition]
    images: dict[Condition, Array]
    label: Any


@dataclass
class ScoringInput:
    """One sample under one condition, on the model's device."""

    sample_index: int  # in the batch of decoded samples
    condition: Condition
    image: Tensor  # (3, H, W)
    clean_image: Tensor | None
    label: Any
    prediction: Any = None  # on the unrestored `image`, cached after its first use


class SampleLoader:
    """Converts samples to tensors. `seed` determines the corruptions and the attack."""

    def __init__(self, loaded: LoadedBenchmark, seed: int) -> None:
        self.loaded = loaded
        self.seed = seed

    def decode_sample(self, sample: Sample, conditions: Collection[Condition]) -> DecodedSample:
        """Corrupt before orienting and cropping, so that the pixels are those that `fdd corrupt` writes."""
        stored_images = {
            condition: source.read()
            for condition, source in sample.images.items()
            if condition == CLEAN or condition in conditions
        }
        for condition in conditions:
            if condition.corruption == ATTACK and condition not in sample.images:
                stored_images[condition] = stored_images[CLEAN]
            elif condition not in sample.images:
                stored_images[condition] = corrupt_image(stored_images[CLEAN], condition, self.seed)
        orientations = dict(zip(sample.images, sample.orientations, strict=True))
        images = {
            condition: apply_exif_orientation(pixels, orientations[condition if condition in orientations else CLEAN])
            for condition, pixels in stored_images.items()
        }
        label = None if sample.label is None else sample.label.read(sample.size)
        if (crop := self.loaded.benchmark.crop) is not None:
            window = _make_center_window(sample.size, parse_size(crop))
            images = {condition: image[window] for condition, image in images.items()}
            if isinstance(label, DepthMap):
                label = label._replace(depths=label.depths[window])
            elif label is not None:
                label = label[window]
        return DecodedSample(sample, list(conditions), images, label)

    def load_batches(self, samples: Sequence[Sample], condition: Condition, batch_scale: int = 1) -> list[Tensor]:
        """Return `samples` under `condition`, in (B, 3, H, W) batches of up to `batch_scale` times the usual size."""
        batches = []
        for group in batch_by_shape(samples, lambda sample: sample.size, lambda _: 1 / batch_scale):
            decoded_samples = [self.decode_sample(sample, [condition]) for sample in group]
            if condition.corruption == ATTACK:
                batches.append(torch.stack([item.image for item in self.make_inputs(decoded_samples)]))
            else:
                batches.append(self._stack_images(decoded_samples, condition))
        return batches

    def make_inputs(self, decoded_samples: Sequence[DecodedSample]) -> Iterator[ScoringInput]:
        """Yield each sample under each of its conditions. An unlabeled sample's label is its clean prediction."""
        model, task, device = self.loaded.model, self.loaded.task, self.loaded.device
        clean_images = self._stack_images(decoded_samples, CLEAN) if CLEAN in decoded_samples[0].images else None
        predictions = []
        if task is not None and clean_images is not None and decoded_samples[0].label is None:
            with add_sample_names_to_errors([decoded.sample for decoded in decoded_samples]):
                predictions = self.loaded.predict(clean_images)
        for index, (_, conditions, images, label) in enumerate(decoded_samples):
            clean_prediction = predictions[index] if predictions else None
            if task is not None and clean_prediction is not None:
                label = task.convert_to_label(clean_prediction, images[CLEAN].shape[:2])
            for condition in conditions:
                image = convert_uint8_to_batch(images[condition], device)
                if condition.corruption == ATTACK and model is not None:
                    target = torch.as_tensor(label, device=device)[None]
                    image = run_pgd_attack(model, image, target, condition.severity, self.seed)
                yield ScoringInput(
                    sample_index=index,
                    condition=condition,
                    image=image[0],
                    clean_image=None if clean_images is None else clean_images[index],
                    label=label,
                    prediction=clean_prediction if condition == CLEAN else None,
                )

    def _stack_images(self, decoded_samples: Sequence[DecodedSample], condition: Condition) -> Tensor:
        pixels = np.stack([decoded.images[condition] for decoded in decoded_samples])
        return convert_uint8_to_batch(pixels, self.loaded.device)


def batch_by_shape(
    items: Iterable[T], get_size: Callable[[T], Sequence[int]], count_images: Callable[[T], float]
) -> Iterator[list[T]]:
    """Batch consecutive `items` that have the same (height, width). Each counts as `count_images(item)` images."""
    for (height, width), group in groupby(items, get_size):
        pixel_count = max(height * width, MAX_BATCH_PIXELS // MAX_BATCH_SIZE)
        yield from batch_by_size(group, lambda item: round(pixel_count * count_images(item)), MAX_BATCH_PIXELS)  # noqa: B023


@contextmanager
def add_sample_names_to_errors(samples: Sequence[Sample]) -> Iterator[None]:
    """Prefix a `DataError` or `ModelError` with the name of the first of `samples`, and the count of the others."""
    try:
        yield
    except (DataError, ModelError) as error:
        first_name, *other_names = dict.fromkeys(sample.name for sample in samples)
        prefix = f"{first_name} or one of {len(other_names)} other images" if other_names else first_name
        raise type(error)(f"{prefix}: {error}") from error


def _make_center_window(size: tuple[int, int], crop_size: tuple[int, int]) -> tuple[slice, slice]:
    top, left = (max(length - crop_length, 0) // 2 for length, crop_length in zip(size, crop_size, strict=True))
    return slice(top, top + crop_size[0]), slice(left, left + crop_size[1])
