"""The nested boxes of the ISO base media file format, which MP4, QuickTime, AVIF and JPEG 2000 share."""

import io
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple


class Box(NamedTuple):
    """A box's four-character type and its payload."""

    type: bytes
    payload: bytes


class BoxSpan(NamedTuple):
    """A box's type and byte offsets. In a truncated file, `end` exceeds the file size."""

    type: bytes
    start: int
    payload_start: int
    end: int


def scan_boxes(file: BinaryIO) -> Iterator[BoxSpan]:
    """Yield the top-level boxes of `file`, without reading their payloads."""
    start, file_size = 0, file.seek(0, io.SEEK_END)
    while start + 8 <= file_size:
        file.seek(start)
        size, box_type = struct.unpack(">I4s", file.read(8))
        header_size = 8
        if size == 1:  # a 64-bit size follows
            header_size, size = 16, int.from_bytes(file.read(8))
        elif size == 0:  # the box extends to the end of the file
            size = file_size - start
        end = start + max(size, header_size)
        yield BoxSpan(box_type, start, start + header_size, end)
        start = end


def parse_boxes(content: bytes) -> list[Box]:
    """Return the consecutive boxes in `content`.

    >>> parse_boxes(serialize_boxes([Box(b"free", b"!")]))
    [Box(type=b'free', payload=b'!')]
    """
    return [Box(span.type, content[span.payload_start : span.end]) for span in scan_boxes(io.BytesIO(content))]


def serialize_boxes(boxes: Iterable[Box]) -> bytes:
    """Concatenate `boxes` with their headers. This is the inverse of `parse_boxes`."""
    return b"".join(struct.pack(">I4s", 8 + len(box.payload), box.type) + box.payload for box in boxes)


def find_payload(content: bytes, *type_path: bytes) -> bytes:
    """Return the payload of the first box at the nested `type_path`, or empty bytes if there is none."""
    for box_type in type_path:
        content = next((box.payload for box in parse_boxes(content) if box.type == box_type), b"")
    return content


def replace_payload(content: bytes, type_path: tuple[bytes, ...], payload: bytes) -> bytes:
    """Return `content` with `payload` in each box at the nested `type_path`."""
    if not type_path:
        return payload
    return serialize_boxes(
        Box(box.type, replace_payload(box.payload, type_path[1:], payload)) if box.type == type_path[0] else box
        for box in parse_boxes(content)
    )
