"""Finding truncated and overwritten parts of a video container. FFmpeg skips them without an error."""

import io
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fdd.media.boxes import scan_boxes
from fdd.media.matroska import list_elements

TS_SYNC_BYTE, TS_PACKET_SIZES = 0x47, (188, 192, 204)
ZERO_TAIL_BYTES = 1024  # more than any padding of a stream
UNKNOWN_RIFF_SIZES = (0, 2**32 - 1)


def find_container_error(path: Path, demuxer: str) -> str | None:
    """Describe the truncation or corruption of a file that FFmpeg reads with `demuxer`, or return None."""
    checks = {"mov": _check_boxes, "matroska": _check_elements, "avi": _check_chunks, "mpegts": _check_packets}
    with path.open("rb") as file:
        return checks.get(demuxer, _check_tail)(file, path.stat().st_size)


def _check_boxes(file: BinaryIO, file_size: int) -> str | None:
    is_fragmented = False
    for span in scan_boxes(file):
        if span.type in (b"mdat", b"moof", b"moov") and span.end > file_size:
            return _describe_truncation(span.end, file_size)
        if is_fragmented and span.type == bytes(4):
            return _describe_corruption(span.start, file_size)
        is_fragmented |= span.type == b"moof"
    return None


def _check_elements(file: BinaryIO, file_size: int) -> str | None:
    for element in list_elements(file):
        if not element.id:
            return _describe_corruption(element.start, file_size)
        if element.end is not None and element.end > file_size:
            return _describe_truncation(element.end, file_size)
    return None


def _check_chunks(file: BinaryIO, file_size: int) -> str | None:
    start = riff_end = 0
    while start + 8 <= file_size:
        file.seek(start)
        chunk_id, size = struct.unpack("<4sI", file.read(8))
        if chunk_id == b"RIFF":
            riff_end = file_size if size in UNKNOWN_RIFF_SIZES else start + 8 + size
            if riff_end > file_size:
                return _describe_truncation(riff_end, file_size)
        elif start >= riff_end:
            break
        elif not (chunk_id.isascii() and chunk_id.decode().isprintable()):
            return _describe_corruption(start, file_size)
        start += 12 if chunk_id in (b"RIFF", b"LIST") else 8 + size + size % 2
    return None


def _check_packets(file: BinaryIO, file_size: int) -> str | None:
    """Check only the sync bytes, because a recording may start and end within a packet."""
    content = np.memmap(file, np.uint8, "r")
    for offset in np.flatnonzero(content[: max(TS_PACKET_SIZES)] == TS_SYNC_BYTE):
        for packet_size in TS_PACKET_SIZES:
            sync_bytes = content[offset::packet_size]
            if (sync_bytes[:5] == TS_SYNC_BYTE).all():
                invalid_indices = np.flatnonzero(sync_bytes != TS_SYNC_BYTE)
                if not len(invalid_indices):
                    return None
                return _describe_corruption(offset + packet_size * invalid_indices[0], file_size)
    return _check_tail(file, file_size)


def _check_tail(file: BinaryIO, file_size: int) -> str | None:
    file.seek(-min(file_size, ZERO_TAIL_BYTES), io.SEEK_END)
    return None if any(file.read()) else f"video is corrupt: its last {ZERO_TAIL_BYTES} or more bytes are zeros"


def _describe_truncation(declared_size: int, file_size: int) -> str:
    return f"video is truncated: the header declares {declared_size} bytes, the file has {file_size}"


def _describe_corruption(offset: int, file_size: int) -> str:
    return f"video is corrupt: the container has no valid header at byte {offset} of {file_size}"
