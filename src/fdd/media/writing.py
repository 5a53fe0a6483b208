"""Encoding images so that neither the restored detail nor the metadata is lost."""

import io
import struct
import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from fdd.errors import MediaError
from fdd.media.image import DecodedImage, ImageInfo
from fdd.media.inventory import FORMAT_SPECIFIC_FEATURES, list_image_features, validate_no_losses
from fdd.media.metadata import copy_jpeg2000_metadata, copy_jpeg_metadata, copy_png_metadata
from fdd.media.netpbm import encode_netpbm
from fdd.media.reading import decode_image, require_bounded_range
from fdd.media.tiff import encode_pages

ENCODER_OPTIONS: dict[str, dict[str, Any]] = {
    "AVIF": {"quality": 95, "subsampling": "4:4:4"},
    "JPEG": {"quality": 96, "subsampling": "4:4:4"},
    "PNG": {"compress_level": 1, "compress_type": zlib.Z_RLE},  # both faster and smaller on natural images
    "WEBP": {"lossless": True, "exact": True, "method": 1},
}
ANIMATED_FORMATS = ("AVIF", "GIF", "PNG", "WEBP")
UINT16_FORMATS = ("PNG", "PPM", "TIFF")
OPAQUE_FORMATS = ("BMP", "JPEG", "PPM")
EXIF_PREFIX = b"Exif\0\0"
PORTABLE_INFO_KEYS = ("icc_profile", "exif", "xmp", "dpi", "comment")


def get_format(suffix: str) -> str:
    """Return Pillow's name for the format of files that end in `suffix`."""
    return Image.registered_extensions()[suffix.lower()]


def rewrite_image(
    original: bytes,
    frames: Sequence[DecodedImage],
    image_format: str,
    allow_loss: bool = False,
    allowed_losses: Collection[str] = (),
) -> tuple[bytes, set[str]]:
    """Encode `frames` with the metadata of the `original` file that they came from. Also returns the lost features.

    Unless `allow_loss`, raises `MediaError` for any loss other than `allowed_losses` and, if the format changes,
    the features that are specific to the original format.
    """
    is_same_format = frames[0].info["format"] == image_format
    content = encode_image(frames, image_format, original if is_same_format else None)
    losses = list_image_features(frames)
    if losses:  # otherwise the output need not be decoded
        losses -= list_image_features(decode_image(content))
    if not is_same_format:
        allowed_losses = {*allowed_losses, *FORMAT_SPECIFIC_FEATURES}
    if not allow_loss:
        validate_no_losses(losses.difference(allowed_losses), image_format)
    return content, losses


def validate_lossless_format(frames: Sequence[DecodedImage], image_format: str) -> None:
    """Raise `MediaError` unless `image_format` preserves the exact values of the label or depth maps in `frames`."""
    is_rescaled = any(
        frame.info["bit_depth"] in (2, 4) and not frame.palette_image and frame.white_level == 255 for frame in frames
    )
    loses_indices = image_format == "TIFF" and any(
        frame.palette_image and frame.invalid_mask is not None for frame in frames
    )
    if image_format not in ("PNG", "TIFF") or is_rescaled or loses_indices or frames[0].pixels.dtype.kind == "f":
        raise MediaError(f"the image is a label or depth map whose values {image_format} would change; keep its format")


def encode_image(frames: Sequence[DecodedImage], image_format: str, original: bytes | None = None) -> bytes:
    """Encode all `frames` as one file, with the metadata of an `original` file of the same format.

    Raises `MediaError` if `image_format` would drop frames or transparency.
    """
    has_pages = image_format == "TIFF" or image_format == frames[0].info.get("format") == "PPM"
    if len(frames) > 1 and not (has_pages or image_format in ANIMATED_FORMATS):
        raise MediaError(f"the image has {len(frames)} frames, and {image_format} stores only one")
    if len({frame.pixels.shape[:2] for frame in frames}) > 1 and not has_pages:
        raise MediaError(f"the image has pages of different sizes, which {image_format} cannot store")
    frames = [_convert_for_format(require_bounded_range(frame), image_format) for frame in frames]
    try:
        if image_format == "TIFF":
            return encode_pages(frames)
        if image_format == "PPM":
            return encode_netpbm(frames)
        if image_format == "PNG":
            return copy_png_metadata(original or _build_metadata_png(frames[0]), _encode_png(frames))
        if original and image_format == "JPEG":
            content = _encode_with_pillow(frames, image_format, include_metadata=False)
            return copy_jpeg_metadata(original, content, keep_profile="icc_profile" in frames[0].info)
        content = _encode_with_pillow(frames, image_format, include_metadata=True)
        return copy_jpeg2000_metadata(original, content) if original and image_format == "JPEG2000" else content
    except (OSError, ValueError, RuntimeError, TypeError, struct.error) as error:
        raise MediaError(f"the image cannot be written as {image_format}: {error}") from error


def _convert_for_format(frame: DecodedImage, image_format: str) -> DecodedImage:
    """Return `frame` with channels and a bit depth that `image_format` supports."""
    requires_opaque = image_format in OPAQUE_FORMATS and frame.info.get("format") != image_format
    if frame.alpha.size and (requires_opaque or (image_format == "TIFF" and frame.palette_image)):
        if (frame.alpha != np.iinfo(frame.pixels.dtype).max).any():
            if requires_opaque:
                raise MediaError(f"the image has transparency, which {image_format} cannot store")
            return replace(frame, palette_image=None)
        frame = replace(frame, pixels=frame.pixels[..., :-1])
    supports_uint16 = image_format in UINT16_FORMATS or (image_format == "JPEG2000" and frame.pixels.shape[2] == 1)
    return frame if supports_uint16 else frame.to_uint8()


def _select_portable_metadata(info: ImageInfo) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key in PORTABLE_INFO_KEYS and value}


def _encode_with_pillow(frames: Sequence[DecodedImage], image_format: str, include_metadata: bool) -> bytes:
    first_image, *other_images = (replace(frame, info={}).to_pillow() for frame in frames)
    if image_format == "PNG" and not other_images:
        first_image = frames[0].palette_image or first_image
    info = frames[0].info
    options = _select_portable_metadata(info) if include_metadata else {}
    if "exif" in options:  # WebP stores it without the prefix that JPEG needs
        options["exif"] = EXIF_PREFIX + options["exif"].removeprefix(EXIF_PREFIX)
    if other_images:
        has_default_image = image_format == "PNG" and info.get("default_image", False)
        animation_frames = frames[1:] if has_default_image else frames
        options |= {"save_all": True, "append_images": other_images, "default_image": has_default_image}
        options["duration"] = [frame.info.get("duration", 100) for frame in animation_frames]
        if "loop" in info:
            options["loop"] = info["loop"]
        if image_format == "GIF" and first_image.has_transparency_data:
            options["disposal"] = 2  # otherwise each frame stays visible under the next one's transparent pixels
    file = io.BytesIO()
    first_image.save(file, image_format, **options, **ENCODER_OPTIONS.get(image_format, {}))
    return file.getvalue()


def _encode_png(frames: Sequence[DecodedImage]) -> bytes:
    frame = frames[0]
    if frame.pixels.dtype == np.uint8 or frame.pixels.shape[2] == 1:
        return _encode_with_pillow(frames, "PNG", include_metadata=False)
    if len(frames) > 1:
        raise ValueError(f"{len(frames)} frames of 16-bit color are not supported; write it as TIFF")
    import pyvips

    interpretation = "rgb16" if frame.color_channel_count == 3 else "grey16"
    return pyvips.Image.new_from_array(frame.pixels, interpretation=interpretation).pngsave_buffer(compression=1)


def _build_metadata_png(frame: DecodedImage) -> bytes:
    """Return a 1x1 PNG with the metadata of a `frame` that was decoded from another format."""
    chunks = PngImagePlugin.PngInfo()
    if xmp := frame.info.get("xmp"):
        chunks.add(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp)
    if comment := frame.info.get("comment"):
        chunks.add_text("Comment", comment)
    image = Image.new("L" if frame.color_channel_count == 1 else "RGB", (1, 1))
    image.save(file := io.BytesIO(), "PNG", pnginfo=chunks, **_select_portable_metadata(frame.info))
    return file.getvalue()
