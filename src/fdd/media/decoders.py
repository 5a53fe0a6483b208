"""One decoder for each image format.

A decoder takes the file's content and its `image`, of which Pillow has parsed only the header. It yields each frame,
with the stored "bit_depth" and the metadata in its `info`. Pillow truncates multichannel 16-bit samples to 8 bits, so
libvips decodes a PNG or TIFF whose header declares them.
"""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, Unpack, cast

import numpy as np
from PIL import Image, ImageSequence

from fdd.errors import MediaError
from fdd.media import tiff
from fdd.media.bit_depth import MAX_UINT16, find_peak
from fdd.media.boxes import find_payload, parse_boxes
from fdd.media.image import Array, DecodedImage, ImageInfo, is_unbounded
from fdd.media.metadata import (
    JPEG_END,
    JPEG_MARKER,
    PNG_BIT_DEPTH_OFFSET,
    copy_png_metadata,
    is_color_png,
    split_jpeg,
    split_png,
)
from fdd.media.netpbm import decode_netpbm

MAX_PIXELS = 80_000_000
XMP_PACKET = re.compile(rb"<x:xmpmeta.*?</x:xmpmeta>", re.DOTALL)
AV1_HIGH_BIT_DEPTH_FLAGS = 0x60  # high_bitdepth and twelve_bit, each of which adds 2 bits
JPEG_HUFFMAN_FRAMES = (b"\xff\xc0", b"\xff\xc1", b"\xff\xc2")


def validate_pixel_count(pixel_count: int) -> None:
    """Raise `Image.DecompressionBombError` if `pixel_count` exceeds `MAX_PIXELS`."""
    if pixel_count > MAX_PIXELS:
        raise Image.DecompressionBombError


def _decode_with_pillow(image: Any, content: bytes, bit_depth: int = 8) -> Iterator[DecodedImage]:
    validate_pixel_count(image.width * image.height * getattr(image, "n_frames", 1))
    for frame in ImageSequence.Iterator(image):
        yield _add_info(_load_frame(frame), bit_depth=bit_depth)


def _decode_avif(image: Any, content: bytes) -> Iterator[DecodedImage]:
    flags = content[content.index(b"av1C") + 6]
    bit_depth = 8 + 2 * (flags & AV1_HIGH_BIT_DEPTH_FLAGS).bit_count()
    header = find_payload(content, b"meta")
    cicp = tuple(header.partition(b"colrnclx")[2][1:4:2])
    has_auxiliary = b"tmap" in header or bool(re.search(rb"auxC.{4}(?![^\0]*alpha)", header, re.DOTALL))
    for frame in _decode_with_pillow(image, content, bit_depth):
        yield _add_info(frame, cicp=cicp, has_auxiliary_images=has_auxiliary)


def _decode_gif(image: Any, content: bytes) -> Iterator[DecodedImage]:
    xmp = _find_xmp(content)
    return (_add_info(frame, **xmp) for frame in _decode_with_pillow(image, content))


def _decode_jpeg(image: Any, content: bytes) -> Iterator[DecodedImage]:
    """Decode the first image. An MPO's other images, such as previews and gain maps, stay in the trailer."""
    parts = split_jpeg(content)
    if not parts.pixel_data.endswith(JPEG_END):
        image = Image.open(io.BytesIO(_terminate_jpeg(content)))
    yield _add_info(_load_frame(image), bit_depth=8, has_trailer=bool(parts.trailer.strip(b"\0\xff")))


def _decode_jpeg2000(image: Any, content: bytes) -> Iterator[DecodedImage]:
    bit_depth = content[content.index(b"\xff\x4f\xff\x51") + 42] % 128 + 1
    if bit_depth > 8 and (bit_depth, image.mode) != (16, "I;16"):
        raise MediaError(f"JPEG 2000 with {bit_depth}-bit samples is supported only in 16-bit gray; convert it to TIFF")
    if content[4:8] == b"jP  " and (stream_count := sum(box.type == b"jp2c" for box in parse_boxes(content))) > 1:
        raise MediaError(f"JPEG 2000 with {stream_count} code streams is not supported; convert it to TIFF")
    frame = _add_info(_load_frame(image), bit_depth=bit_depth)
    yield _add_info(frame, **_find_xmp(content))


def _decode_png(image: Any, content: bytes) -> Iterator[DecodedImage]:
    bit_depth = content[PNG_BIT_DEPTH_OFFSET]
    chunks = {chunk[4:8]: chunk[8:-4] for chunk in split_png(content).metadata}
    if bit_depth == 16 and (image.mode != "I;16" or image.has_transparency_data) and not image.is_animated:
        frames = iter([DecodedImage(_decode_with_vips(content), _read_png_info(content))])
    else:
        frames = _decode_with_pillow(image, content)
    has_text = b"tEXt" in chunks or b"zTXt" in chunks
    for frame in frames:
        if frame.pixels.dtype == np.uint16 and chunks.get(b"sBIT"):
            frame = replace(frame, fixed_white_level=_find_png_white_level(frame, chunks[b"sBIT"][0]))
        yield _add_info(frame, bit_depth=bit_depth, has_text=has_text, cicp=tuple(chunks.get(b"cICP", b"")[:2]))


def _decode_ppm(image: Any, content: bytes) -> Iterator[DecodedImage]:
    if image.mode not in ("1", "F"):
        return decode_netpbm(content)
    if content.startswith(b"P4") and content[image.tile[0].offset + (image.width + 7) // 8 * image.height :].strip():
        raise MediaError("a PBM file with several images is not supported; split it, or convert it to TIFF")
    return _decode_with_pillow(image, content)


def _decode_tiff(image: Any, content: bytes) -> Iterator[DecodedImage]:
    frame_count = tiff.count_contiguous_frames(image)
    validate_pixel_count(image.width * image.height * frame_count)
    pixel_count = 0
    for index, page in enumerate(ImageSequence.Iterator(image)):
        pixel_count += page.width * page.height
        validate_pixel_count(pixel_count)
        if is_unbounded(page):
            yield _add_info(_load_frame(page), bit_depth=32)
        elif frame_count > 1:
            yield from tiff.decode_contiguous_frames(page, content, frame_count)
        else:
            yield tiff.decode_page(page, partial(_decode_with_vips, content, f"page={index}"))


# By Pillow's name for the format.
DECODERS: dict[str, Callable[[Any, bytes], Iterator[DecodedImage]]] = {
    "AVIF": _decode_avif,
    "BMP": _decode_with_pillow,
    "GIF": _decode_gif,
    "JPEG": _decode_jpeg,
    "JPEG2000": _decode_jpeg2000,
    "PNG": _decode_png,
    "PPM": _decode_ppm,
    "TIFF": _decode_tiff,
    "WEBP": _decode_with_pillow,
}


def _load_frame(frame: Any) -> DecodedImage:
    frame.load()
    if is_unbounded(frame):
        return DecodedImage(np.atleast_3d(np.nan_to_num(np.asarray(frame, np.float32), posinf=0, neginf=0)))
    return DecodedImage.from_pillow(frame)


def _decode_with_vips(content: bytes, options: str = "", fail_on: str = "error") -> Array:
    import pyvips

    try:
        return np.atleast_3d(pyvips.Image.new_from_buffer(content, options, fail_on=fail_on).numpy())
    except pyvips.Error as error:
        raise ValueError(" ".join(str(error).split())) from error


def _add_info(frame: DecodedImage, **info: Unpack[ImageInfo]) -> DecodedImage:
    return replace(frame, info=frame.info | info)


def _find_xmp(content: bytes) -> ImageInfo:
    return {"xmp": packet[0]} if (packet := XMP_PACKET.search(content)) else {}


def _read_png_info(content: bytes) -> ImageInfo:
    """Parse the chunks in a 1x1 copy, because Pillow reads those after the pixel data only when it decodes."""
    Image.new("RGB" if is_color_png(content) else "L", (1, 1)).save(file := io.BytesIO(), "PNG")
    return cast(ImageInfo, Image.open(io.BytesIO(copy_png_metadata(content, file.getvalue()))).info)


def _find_png_white_level(frame: DecodedImage, significant_bits: int) -> int:
    """Interpret sBIT. The standard scales the samples to the full range, but some cameras use the low bits."""
    if not 8 <= significant_bits < 16:
        return MAX_UINT16
    samples = frame.get_visible_colors()
    is_scaled = find_peak(samples) >= 2**significant_bits or (samples % 2 ** (16 - significant_bits) <= 1).all()
    return MAX_UINT16 if is_scaled else 2**significant_bits - 1


def _terminate_jpeg(content: bytes) -> bytes:
    """Append the missing end marker. Raises `ValueError` if scan data is missing too."""
    if content.endswith(bytes(16)):  # the padding of a camera's buffer
        content = content.rstrip(b"\0")
    content += JPEG_END
    try:
        _decode_with_vips(content, fail_on="warning")  # Pillow fills an incomplete scan with gray, and reports nothing
    except ValueError as error:
        raise ValueError(f"image file is truncated: {error}") from error
    if not _has_all_scans(split_jpeg(content).pixel_data):
        raise ValueError("image file is truncated: it has no end marker, and its scans are incomplete")
    return content


def _has_all_scans(content: bytes) -> bool:
    """Return whether the scan headers cover the last bit of each coefficient of each component."""
    coefficients: set[tuple[int, int]] = set()
    expected_count = None
    end = 2
    while marker := JPEG_MARKER.search(content, end):
        end = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
        segment = content[marker.end() + 2 : end]
        if marker[0] in JPEG_HUFFMAN_FRAMES:  # an arithmetic-coded scan has no detectable end
            expected_count = 64 * segment[5]
        elif marker[0] == b"\xff\xda" and segment[-1] % 16 == 0:
            coefficients.update(product(segment[1:-3:2], range(segment[-3], segment[-2] + 1)))
    return len(coefficients) == expected_count
