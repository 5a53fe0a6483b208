"""Resizing images to a model's input size, and mapping boxes back."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from fdd.task_models.boxes import Boxes

LETTERBOX_GRAY = 114 / 255


class Region(NamedTuple):
    """A rectangle in pixels."""

    left: int
    top: int
    width: int
    height: int


class ModelInput(NamedTuple):
    """(B, 3, H, W) `frames` in [0, 1], and the `region` of them that is not padding."""

    frames: Tensor
    region: Region

    @property
    def is_padded(self) -> bool:
        """Whether the frames are larger than the region."""
        return self.frames.shape[-2:] != (self.region.height, self.region.width)

    def remove_padding(self, frames: Tensor) -> Tensor:
        """Crop `frames`, which have the size of `self.frames`, to the region."""
        left, top, width, height = self.region
        return frames[..., top : top + height, left : left + width]

    def map_boxes(self, boxes: Boxes) -> Boxes:
        """Convert `boxes` from fractions of the frame to fractions of the region, clipped to it."""
        left, top, width, height = self.region
        frame_height, frame_width = self.frames.shape[-2:]
        pixel_corners = boxes.corners * ((frame_width, frame_height) * 2)
        return boxes._replace(corners=((pixel_corners - (left, top) * 2) / ((width, height) * 2)).clip(0, 1))


def stretch_images(images: Tensor, size: tuple[int, int] | None = None) -> ModelInput:
    """Resize `images` to `size`, a (height, width), without padding. With `size=None`, keep their size."""
    if size is not None and size != images.shape[-2:]:
        images = functional.interpolate(images, size, mode="bilinear", antialias=True)
    return ModelInput(images, Region(0, 0, images.shape[-1], images.shape[-2]))


def letterbox_images(images: Tensor, size: tuple[int, int]) -> ModelInput:
    """Scale `images` to fit `size`, a (height, width), and center them on gray.

    >>> import torch
    >>> letterbox_images(torch.zeros(1, 3, 30, 100), (64, 64)).region
    Region(left=0, top=22, width=64, height=19)
    """
    scale = min(size[0] / images.shape[-2], size[1] / images.shape[-1])
    height, width = (max(1, round(length * scale)) for length in images.shape[-2:])
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    # No antialiasing, to match OpenCV's resize.
    scaled = functional.interpolate(images, (height, width), mode="bilinear")
    padding = (left, size[1] - width - left, top, size[0] - height - top)
    return ModelInput(functional.pad(scaled, padding, value=LETTERBOX_GRAY), Region(left, top, width, height))


def crop_center_square(images: Tensor) -> Tensor:
    """Return the largest centered square of `images`, which is the input of YOLO's classifiers."""
    size = min(images.shape[-2:])
    top, left = ((length - size) // 2 for length in images.shape[-2:])
    return images[..., top : top + size, left : left + size]
