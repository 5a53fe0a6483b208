"""PGM and PPM files, with their declared maximum and all their images. Pillow rescales samples and reads one image."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from fdd.media.image import DecodedImage

HEADER = re.compile(rb"P([2356])" + 3 * rb"(?:\s|#[^\r\n]*+)++(\d+)" + rb"(?:#[^\r\n]*+)?\s")
MAGIC_NUMBER = re.compile(rb"\s*(?=P[1-7]\s)")
COMMENT = re.compile(rb"#[^\r\n]*")


def decode_netpbm(content: bytes) -> Iterator[DecodedImage]:
    """Yield each image of a P2, P3, P5 or P6 file. Raises `ValueError` if one is malformed."""
    offset: int | None = 0
    while offset is not None:
        if not (header := HEADER.match(content, offset)):
            raise ValueError(f"the image at byte {offset} has no PGM or PPM header")
        file_type, width, height, max_value = map(int, header.groups())
        if not (width and height and 0 < max_value < 65536):
            raise ValueError(f"invalid header at byte {offset}: width={width}, height={height}, maxval={max_value}")
        shape = height, width, 3 if file_type in (3, 6) else 1
        sample_count = height * width * shape[2]
        dtype = np.dtype(np.uint16 if max_value > 255 else np.uint8)
        if file_type in (2, 3):
            content = COMMENT.sub(b"", content[header.end() :])
            tokens = content.split(maxsplit=sample_count)
            samples = np.array(tokens[:sample_count]).astype(np.int64)
            content, end = b"".join(tokens[sample_count:]), 0
        else:
            samples = np.frombuffer(content, dtype.newbyteorder(">"), sample_count, header.end())
            end = header.end() + samples.nbytes
        pixels = samples.clip(0, max_value).astype(dtype).reshape(shape)
        yield DecodedImage(pixels, {"bit_depth": max_value.bit_length()}, fixed_white_level=max_value)
        offset = padding.end() if (padding := MAGIC_NUMBER.match(content, end)) else None


def encode_netpbm(frames: Sequence[DecodedImage]) -> bytes:
    """Return a binary file with one image for each of the `frames`."""
    parts = []
    for frame in frames:
        height, width, channel_count = frame.pixels.shape
        parts.append(b"P%d\n%d %d\n%d\n" % (5 if channel_count == 1 else 6, width, height, frame.white_level))
        dtype = ">u2" if frame.white_level > 255 else "u1"
        parts.append(np.minimum(frame.pixels, frame.white_level).astype(dtype).tobytes())
    return b"".join(parts)
