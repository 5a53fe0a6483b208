"""Conversion between tensors, NumPy arrays or PIL images and the float batches that the rest of `fdd` takes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fdd.errors import ImageError
from fdd.media.image import DecodedImage
from fdd.runtime.devices import to_device, to_host

ImageLike = TypeVar("ImageLike", Tensor, np.ndarray[Any, Any], Image.Image)

# Bicubic resizing and added noise overshoot [0, 1]; normalized and 0-255 images exceed it by much more.
MIN_FLOAT_VALUE, MAX_FLOAT_VALUE = -0.5, 1.5


class UnpackedBatch(NamedTuple):
    """A float32 (B, 3, H, W) batch in [0, 1], and a function that converts such a batch back to the input's type."""

    batch: Tensor
    repack: Callable[[Tensor], Any]


def unpack_images(images: ImageLike, device: torch.device) -> UnpackedBatch:
    """Validate and convert a BCHW or CHW tensor, an HWC or HW array, or a PIL image. Raises `ImageError`."""
    return StreamUnpacker().unpack(images, device)


class StreamUnpacker:
    """Unpacks one camera's frames. The white level of uint16 frames is the highest estimated so far."""

    def __init__(self) -> None:
        self.white_level = 0

    def unpack(self, frame: ImageLike, device: torch.device) -> UnpackedBatch:
        """Validate and convert the next frame, as `unpack_images` does."""
        if isinstance(frame, Tensor):
            return _unpack_tensor(frame, device)
        image, unwrap = _wrap_frame(frame)
        if image.pixels.dtype == np.uint16:
            self.white_level = max(self.white_level, image.white_level)
            image = image.with_white_level(self.white_level, is_estimated=True)
        return _unpack_decoded_image(image, unwrap, device)


def convert_to_batch(image: DecodedImage, device: torch.device) -> Tensor:
    """Return the colors of `image` as float32 (1, 3, H, W) in [0, 1].

    Samples are converted to float on `device`, so a uint8 image transfers a quarter of the bytes.
    """
    samples = np.array(image.get_visible_colors(), np.float32 if image.white_level == 1 else None, order="C")
    if samples.dtype == np.uint16:
        np.minimum(samples, image.white_level, out=samples)  # hot pixels exceed the white level
    channels = to_device(torch.from_numpy(samples), device).permute(2, 0, 1)
    batch = torch.empty(1, 3, *channels.shape[1:], dtype=torch.float32, device=device)
    return batch.copy_(channels).div_(image.white_level)


def replace_colors(image: DecodedImage, colors: Tensor) -> DecodedImage:
    """Return `image` with the (3, H, W) `colors` in [0, 1]. A grayscale image takes the first channel."""
    dtype = {"uint8": torch.uint8, "uint16": torch.uint16}.get(image.pixels.dtype.name, torch.float32)
    samples = colors.new_empty(*colors.shape[1:], image.color_channel_count, dtype=dtype)
    for index, channel in enumerate(colors[: image.color_channel_count]):
        samples[..., index] = channel if image.white_level == 1 else (channel * image.white_level).round_()
    return image.with_colors(to_host(samples).numpy())


def convert_to_pillow(image: Tensor) -> Image.Image:
    """Clamp a (1, 3, H, W) `image` to [0, 1], and convert it to 8-bit RGB for display."""
    return Image.fromarray((255 * image[0].clamp(0, 1)).round().byte().permute(1, 2, 0).cpu().numpy())


def _unpack_tensor(images: Tensor, device: torch.device) -> UnpackedBatch:
    if images.ndim not in (3, 4) or images.shape[-3] != 3:
        raise ImageError(
            f"expected an RGB tensor of shape (B, 3, H, W) or (3, H, W), got {tuple(images.shape)}; "
            "move the channels first with permute, or repeat a gray channel"
        )
    is_float = images.is_floating_point()
    if not (is_float or images.dtype == torch.uint8):
        raise ImageError(f"expected a uint8 tensor or a float tensor in [0, 1], got {images.dtype}")
    batch = to_device((images if images.ndim == 4 else images[None]).detach(), device).float().contiguous()
    if not is_float:
        batch = batch / 255
    _validate_batch(batch, check_range=is_float)

    def repack(result: Tensor) -> Tensor:
        result = result if is_float else (255 * result).round()
        return result.reshape(images.shape).to(images.dtype).to(images.device)

    return UnpackedBatch(batch, repack)


def _wrap_frame(frame: object) -> tuple[DecodedImage, Callable[[DecodedImage], Any]]:
    """Return a PIL image or an array as a `DecodedImage`, and the inverse conversion."""
    if isinstance(frame, Image.Image):
        return DecodedImage.from_pillow(frame), DecodedImage.to_pillow
    if not isinstance(frame, np.ndarray):
        raise ImageError(
            f"expected a tensor, a NumPy array or a PIL image, got {type(frame).__name__}; "
            "open a file with PIL.Image.open, and stack a list with torch.stack"
        )
    if not (frame.ndim == 2 or (frame.ndim == 3 and frame.shape[2] in (1, 3, 4))):
        raise ImageError(
            f"expected an array of shape (H, W, 3) in RGB order, got {frame.shape}; pass a batch as a tensor"
        )
    if frame.dtype.kind != "f" and frame.dtype not in (np.uint8, np.uint16):
        raise ImageError(f"expected a uint8 or uint16 array, or a float array in [0, 1], got {frame.dtype}")
    return DecodedImage(np.atleast_3d(frame)), lambda image: image.pixels.reshape(frame.shape)


def _unpack_decoded_image(
    image: DecodedImage, unwrap: Callable[[DecodedImage], Any], device: torch.device
) -> UnpackedBatch:
    batch = convert_to_batch(image, device)
    _validate_batch(batch, check_range=image.white_level == 1)

    def repack(result: Tensor) -> Any:
        # Most frames of a clean stream are unchanged, and comparing is faster than converting.
        if result.is_cpu and torch.equal(result, batch):
            return unwrap(replace(image, pixels=image.pixels.copy()))
        return unwrap(replace_colors(image, result[0]))

    return UnpackedBatch(batch, repack)


def _validate_batch(batch: Tensor, check_range: bool) -> None:
    """Raise `ImageError` if the images have no pixels or, with `check_range`, values far outside [0, 1]."""
    if 0 in batch.shape[-2:]:
        raise ImageError(f"the image is empty: height={batch.shape[-2]}, width={batch.shape[-1]}")
    if not len(batch) or not check_range:
        return
    min_value, max_value = torch.stack(batch.aminmax()).tolist()
    if not np.isfinite([min_value, max_value]).all():
        raise ImageError("the image contains NaN or infinite values; replace them, for example with torch.nan_to_num")
    if max_value > 20:
        raise ImageError(f"a float image must be in [0, 1], got a maximum of {max_value:.3g}; divide it by 255")
    if min_value < MIN_FLOAT_VALUE or max_value > MAX_FLOAT_VALUE:
        raise ImageError(
            f"a float image must be in [0, 1], got values from {min_value:.3g} to {max_value:.3g}; "
            "if it is normalized, restore it before normalization, and otherwise clamp it"
        )
