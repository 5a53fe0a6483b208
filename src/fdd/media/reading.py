"""Decoding image files, with all their frames and at their full bit depth."""

import io
import struct
from dataclasses import replace
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from fdd.errors import FddError, MediaError
from fdd.media.decoders import DECODERS, MAX_PIXELS, validate_pixel_count
from fdd.media.headers import IMAGE_FORMATS, get_stored_size, open_image_header
from fdd.media.image import UNBOUNDED_RANGE_MESSAGE, DecodedImage


def read_image(path: Path) -> DecodedImage:
    """Decode the first frame of an image file. Raises `MediaError`, which names the file."""
    try:
        return require_bounded_range(decode_image(path.read_bytes())[0])
    except (FddError, OSError) as error:
        raise MediaError(f"{path}: {error}") from error


def require_bounded_range(image: DecodedImage) -> DecodedImage:
    """Return `image`. Raises `MediaError` if it was decoded to floats, as a depth map may be."""
    if image.pixels.dtype.kind == "f":
        raise MediaError(UNBOUNDED_RANGE_MESSAGE)
    return image


def read_image_size(path: Path) -> tuple[int, int]:
    """Read the stored (height, width) from an image file's header. Raises `MediaError`, which names the file."""
    with open_image_header(path) as image:
        return get_stored_size(image)


def decode_image(content: bytes) -> list[DecodedImage]:
    """Decode every frame of an image file. Each frame's `info` has the keys "format" and "bit_depth"."""
    try:
        with Image.open(io.BytesIO(content), formats=IMAGE_FORMATS) as image:
            validate_pixel_count(image.width * image.height)
            image_format = "JPEG" if image.format == "MPO" else str(image.format)
            frames, pixel_count = [], 0
            for frame in DECODERS[image_format](image, content):
                pixel_count += frame.pixels[..., 0].size
                validate_pixel_count(pixel_count)
                frames.append(replace(frame, info=frame.info | {"format": image_format}))
            return frames
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise MediaError(f"the image exceeds the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except UnidentifiedImageError as error:
        raise MediaError(_describe_unidentified_content(content)) from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, LookupError, struct.error) as error:
        raise MediaError(f"the image cannot be decoded: {error}") from error


def _describe_unidentified_content(content: bytes) -> str:
    if not content:
        return "the file is empty"
    if content.startswith(b"\xff\xd8"):
        return "the JPEG is corrupt or has 12-bit samples, which are not supported"
    if content.startswith((b"II*", b"MM\x00")):
        return "the TIFF is corrupt or has an unsupported layout, such as float color, CMYK with alpha or unusual bands"
    return f"the file is corrupt or is not an image in a supported format ({', '.join(IMAGE_FORMATS)})"
