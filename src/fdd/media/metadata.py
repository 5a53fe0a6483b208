"""Copying a file's metadata to re-encoded pixels byte for byte, which preserves data that no library parses."""

import re
import struct
from typing import NamedTuple

from fdd.media.boxes import find_payload, parse_boxes, replace_payload

PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT", b"hIST", b"iDOT")
PNG_HEADER_BYTES = 33
PNG_BIT_DEPTH_OFFSET, PNG_COLOR_TYPE_OFFSET = 24, 25
PNG_PALETTE_COLOR_TYPE = 3
JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
JPEG_END = b"\xff\xd9"
JPEG_APP0, JPEG_APP2, JPEG_APP14 = 0xE0, 0xE2, 0xEE
MPF_ENTRY_TAG = 0xB002


class FileParts(NamedTuple):
    """A file's metadata chunks or segments, its encoded pixels, and the bytes after its end marker."""

    metadata: list[bytes]
    pixel_data: bytes
    trailer: bytes


def split_png(content: bytes) -> FileParts:
    chunks, start, chunk_type = [], 8, b""
    while chunk_type != b"IEND" and start + 12 <= len(content):
        size, chunk_type = struct.unpack_from(">I4s", content, start)
        chunks.append(content[start : start + size + 12])
        start += size + 12
    pixel_data = content[:8] + b"".join(chunk for chunk in chunks if chunk[4:8] in PNG_PIXEL_CHUNKS)
    return FileParts([chunk for chunk in chunks if chunk[4:8] not in PNG_PIXEL_CHUNKS], pixel_data, content[start:])


def split_jpeg(content: bytes) -> FileParts:
    """Split a JPEG. Phones store gain maps, depth maps and motion clips in the trailer."""
    metadata, pixel_parts = [], []
    part_start, end = 0, 2
    while (marker := JPEG_MARKER.search(content, end)) and marker[0] != JPEG_END:
        start, end = marker.start(), marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
        # APP14 declares the color transform, so it belongs to the pixel data.
        if marker[0][1] >= JPEG_APP0 and marker[0][1] != JPEG_APP14:
            metadata.append(content[start:end])
            pixel_parts.append(content[part_start:start])
            part_start = end
    end = marker.end() if marker else len(content)
    return FileParts(metadata, b"".join([*pixel_parts, content[part_start:end]]), content[end:])


def is_color_png(content: bytes) -> bool:
    """Return whether a PNG's color type is RGB, RGBA or palette."""
    return bool(content[PNG_COLOR_TYPE_OFFSET] & 2)


def copy_png_metadata(original: bytes, encoded: bytes) -> bytes:
    """Return a PNG with the pixels of `encoded`, and the other chunks and the trailer of `original`."""
    metadata, _, trailer = split_png(original)
    pixel_data = split_png(encoded).pixel_data
    # bKGD and sBIT depend on the bit depth, the color type and any palette.
    sample_format = slice(PNG_BIT_DEPTH_OFFSET, PNG_COLOR_TYPE_OFFSET + 1)
    if original[sample_format] != encoded[sample_format] or encoded[PNG_COLOR_TYPE_OFFSET] == PNG_PALETTE_COLOR_TYPE:
        metadata = [chunk for chunk in metadata if chunk[4:8] not in (b"bKGD", b"sBIT")]
    if is_color_png(original) != is_color_png(encoded):  # an ICC profile describes either grayscale or color
        metadata = [chunk for chunk in metadata if chunk[4:8] != b"iCCP"]
    return b"".join([pixel_data[:PNG_HEADER_BYTES], *metadata, pixel_data[PNG_HEADER_BYTES:], trailer])


def copy_jpeg_metadata(original: bytes, encoded: bytes, keep_profile: bool) -> bytes:
    """Return a JPEG with the pixels of `encoded`, and the metadata segments and the trailer of `original`."""
    metadata, _, trailer = split_jpeg(original)
    pixel_data = split_jpeg(encoded).pixel_data
    metadata = [segment for segment in metadata if keep_profile or segment[4:16] != b"ICC_PROFILE\0"]
    content = bytearray(b"".join([pixel_data[:2], *metadata, pixel_data[2:], trailer]))
    for segment in metadata:
        if segment[1] == JPEG_APP2 and segment[4:8] == b"MPF\0":
            old_distance, new_distance = (len(file) - file.index(segment) for file in (original, content))
            first_image_size = len(content) - len(trailer)
            _update_mpf_index(content, content.index(segment) + 8, first_image_size, new_distance - old_distance)
    return bytes(content)


def copy_jpeg2000_metadata(original: bytes, encoded: bytes) -> bytes:
    """Return a JPEG 2000 file with the code stream of `encoded`, and the other boxes of `original`."""
    if original[4:8] != b"jP  ":
        return find_payload(encoded, b"jp2c")  # a bare code stream
    header = dict(parse_boxes(find_payload(original, b"jp2h")))
    # Pillow has converted a palette, CMYK (12) or sYCC (18) to RGB.
    if b"pclr" in header or header.get(b"colr", b"")[3:] in (b"\0\0\0\x0c", b"\0\0\0\x12"):
        original = replace_payload(original, (b"jp2h",), find_payload(encoded, b"jp2h"))
    return replace_payload(original, (b"jp2c",), find_payload(encoded, b"jp2c"))


def _update_mpf_index(content: bytearray, origin: int, first_image_size: int, shift: int) -> None:
    """Update the multi-picture index (CIPA DC-007) at `origin`, after the later images moved by `shift` bytes."""
    byte_order = "<" if content[origin : origin + 2] == b"II" else ">"
    directory_start = origin + struct.unpack_from(byte_order + "I", content, origin + 4)[0]
    for field_index in range(struct.unpack_from(byte_order + "H", content, directory_start)[0]):
        field_start = directory_start + 2 + 12 * field_index
        tag, _, table_size, table_offset = struct.unpack_from(byte_order + "HHII", content, field_start)
        if tag != MPF_ENTRY_TAG:
            continue
        for entry_start in range(origin + table_offset, origin + table_offset + table_size, 16):
            size, offset = struct.unpack_from(byte_order + "II", content, entry_start + 4)
            if offset:
                offset += shift
            else:
                size = first_image_size
            struct.pack_into(byte_order + "II", content, entry_start + 4, size, offset)
