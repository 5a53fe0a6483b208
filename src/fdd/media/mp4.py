"""Replacing the video track of an MP4 or QuickTime file while all other data is copied byte for byte.

FFmpeg cannot write a phone's motion, location and spatial audio tracks, but they can be copied without parsing.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fdd.media.boxes import Box, BoxSpan, find_payload, parse_boxes, replace_payload, scan_boxes, serialize_boxes
from fdd.media.image import Array
from fdd.runtime.atomic import replace_atomically

ByteRange = tuple[int, int]
OffsetMap = Callable[[Array], Array]  # from old file offsets to new ones

SAMPLE_TABLE_PATH = (b"mdia", b"minf", b"stbl")
MEDIA_BOXES = (b"edts", b"mdia")  # the children of `trak` that depend on the encoded samples
STRUCTURAL_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")
TRAILER_BOXES = (b"sefd", b"inst")  # Samsung's and Insta360's, which are read from the end of the file
STANDARD_BOXES = {*STRUCTURAL_BOXES, b"mvhd", b"trak", b"iods", b"udta", b"meta", b"chpl", b"loci", b"XMP_"}
GPS_INDEX = b"gps "
MAX_UNINDEXED_BYTES = 16  # QuickTime leaves two empty box headers in `mdat`
COPY_BLOCK_BYTES = 2**22


def read_movie_box(path: Path) -> bytes:
    """Return the payload of the `moov` box, or empty bytes if there is none or it does not index every sample."""
    with path.open("rb") as file:
        for span in scan_boxes(file):
            if span.type == b"moov":
                file.seek(span.payload_start)
                movie_box = file.read(span.end - span.payload_start)
                is_fragmented = bool(find_payload(movie_box, b"mvex"))
                return b"" if is_fragmented or not find_payload(movie_box, b"mvhd") else movie_box
    return b""


def parse_timescale(movie_box: bytes) -> int:
    """Return the ticks per second of the movie's edit lists."""
    return _parse_field_after_dates(find_payload(movie_box, b"mvhd"))


def has_gps_index(path: Path) -> bool:
    """Return whether the file has a dashcam's `gps ` box, which lists the file offsets of its records."""
    return GPS_INDEX in _list_box_types(path)


def may_hold_file_offsets(path: Path, sample_bytes: int) -> bool:
    """Return whether a box other than a track's sample table may hold absolute file offsets.

    That is a known index, or a vendor's box in a file whose data exceeds `sample_bytes`, the total of all its tracks.
    """
    with path.open("rb") as file:
        data_bytes = sum(span.end - span.payload_start for span in scan_boxes(file) if _has_data(file, span))
    box_types = _list_box_types(path)
    has_vendor_index = bool(box_types - STANDARD_BOXES) and data_bytes - sample_bytes > MAX_UNINDEXED_BYTES
    return has_vendor_index or not box_types.isdisjoint((GPS_INDEX, b"iloc"))


def merge_original_data(
    original_path: Path, encoded_path: Path, track_id: int, sample_ranges: Sequence[ByteRange], keep_offsets: bool
) -> None:
    """Add all data of the original, except the samples of `track_id`, to an encoded file of only the new video track.

    With `keep_offsets`, all that data stays at its offset, and the file keeps the space of the `sample_ranges`.
    """
    encoded_track = find_payload(read_movie_box(encoded_path), b"trak")
    media_boxes = [box for box in parse_boxes(encoded_track) if box.type in MEDIA_BOXES]
    if keep_offsets:
        _append_to_original(original_path, encoded_path, track_id, sample_ranges, media_boxes)
        return
    movie_box = read_movie_box(original_path)
    with original_path.open("rb") as original_file, encoded_path.open("r+b") as output_file:
        spans = list(scan_boxes(original_file))
        output_file.seek(next(span.start for span in scan_boxes(output_file) if span.type == b"moov"))
        output_file.truncate()
        retained_ranges = [
            byte_range
            for span in spans
            if span.type == b"mdat"
            for byte_range in _subtract_ranges(span.payload_start, span.end, sample_ranges)
        ]
        map_offsets = _append_samples(original_file, retained_ranges, output_file)
        output_file.write(
            _rebuild_movie_box(movie_box, track_id, media_boxes, lambda track: _relocate_chunks(track, map_offsets))
        )
        other_ranges = [(span.start, span.end) for span in spans if span.type not in STRUCTURAL_BOXES]
        _copy_ranges(original_file, other_ranges, output_file)


def set_quicktime_brand(path: Path) -> None:
    """Convert an MP4 to a QuickTime file in place. The two share their structure, so only the `ftyp` box changes."""
    with path.open("r+b") as file:
        span = next(scan_boxes(file))
        if span.type != b"ftyp":  # an old QuickTime file, whose layout was kept
            return
        compatible_brand_count = (span.end - span.payload_start - 8) // 4
        file.seek(span.payload_start)
        file.write(b"qt  \0\0\0\0" + b"qt  " * compatible_brand_count)


def _append_to_original(
    original_path: Path,
    encoded_path: Path,
    track_id: int,
    sample_ranges: Sequence[ByteRange],
    media_boxes: Sequence[Box],
) -> None:
    """Replace the encoded file with a copy of the original, with `sample_ranges` zeroed and a new `mdat` and `moov`.

    A trailer is located from the end of the file, so it stays last.
    """
    movie_box = read_movie_box(original_path)
    file_size = original_path.stat().st_size

    def precedes_trailer(span: BoxSpan) -> bool:
        return span.end <= file_size and min(span.type) >= ord(" ") and span.type not in TRAILER_BOXES

    with (
        replace_atomically(encoded_path) as temporary_path,
        temporary_path.open("wb") as output_file,
        original_path.open("rb") as original_file,
        encoded_path.open("rb") as encoded_file,
    ):
        spans = list(takewhile(precedes_trailer, scan_boxes(original_file)))
        trailer_start = spans[-1].end
        for start, end in _subtract_ranges(0, trailer_start, sample_ranges):
            output_file.seek(start)
            _copy_ranges(original_file, [(start, end)], output_file)
        for span in spans:
            # The size is rewritten because it may be 0, "to the end of the file". 1 means that a 64-bit size follows.
            size = 1 if span.payload_start - span.start == 16 else span.end - span.start
            output_file.seek(span.start)
            output_file.write(struct.pack(">I4s", size, b"free" if span.type == b"moov" else span.type))
        output_file.seek(trailer_start)
        encoded_ranges = [(span.payload_start, span.end) for span in scan_boxes(encoded_file) if span.type == b"mdat"]
        map_offsets = _append_samples(encoded_file, encoded_ranges, output_file)
        relocated_boxes = parse_boxes(_relocate_chunks(serialize_boxes(media_boxes), map_offsets))
        output_file.write(_rebuild_movie_box(movie_box, track_id, relocated_boxes, lambda track: track))
        _copy_ranges(original_file, [(trailer_start, file_size)], output_file)


def _rebuild_movie_box(
    movie_box: bytes, track_id: int, media_boxes: Sequence[Box], update_track: Callable[[bytes], bytes]
) -> bytes:
    """Return a `moov` box in which `track_id` has the `media_boxes`, with `update_track` applied to other tracks."""

    def rebuild_track(track: bytes) -> bytes:
        if _parse_field_after_dates(find_payload(track, b"tkhd")) != track_id:
            return update_track(track)
        header, *other_boxes = (box for box in parse_boxes(track) if box.type not in MEDIA_BOXES)
        return serialize_boxes([header, *media_boxes, *other_boxes])

    boxes = (Box(b"trak", rebuild_track(box.payload)) if box.type == b"trak" else box for box in parse_boxes(movie_box))
    return serialize_boxes([Box(b"moov", serialize_boxes(boxes))])


def _has_data(file: BinaryIO, span: BoxSpan) -> bool:
    """Return whether a top-level box is `mdat`, or padding that is not zeros."""
    file.seek(span.payload_start)
    is_padding = span.type in (b"free", b"skip")
    return span.type == b"mdat" or (is_padding and any(file.read(min(span.end - span.payload_start, 256))))


def _list_box_types(path: Path) -> set[bytes]:
    """Return the types at the top level, in `moov`, in its user data, and in a top-level `meta` box."""
    box_types: set[bytes] = set()
    with path.open("rb") as file:
        for span in scan_boxes(file):
            box_types.add(span.type)
            if span.type in (b"moov", b"meta", b"udta"):
                file.seek(span.payload_start + (4 if span.type == b"meta" else 0))
                payload = file.read(max(0, span.end - file.tell()))
                boxes = parse_boxes(payload) + parse_boxes(find_payload(payload, b"udta"))
                box_types.update(box.type for box in boxes)
    return {box_type for box_type in box_types if not box_type.startswith(b"\xa9")}  # text, such as the title


def _append_samples(input_file: BinaryIO, ranges: Sequence[ByteRange], output_file: BinaryIO) -> OffsetMap:
    """Write the `ranges` of `input_file` as one `mdat` box, and return the map from their old offsets to the new."""
    starts, ends = np.array(ranges, np.int64).reshape(-1, 2).T
    output_file.write(struct.pack(">I4sQ", 1, b"mdat", 16 + (ends - starts).sum()))
    shifts = output_file.tell() + np.cumsum(ends - starts) - ends
    _copy_ranges(input_file, ranges, output_file)
    return lambda offsets: offsets + shifts[starts.searchsorted(offsets, "right") - 1]


def _parse_field_after_dates(header: bytes) -> int:
    """Return the field after the creation and modification times: the timescale in `mvhd`, or the ID in `tkhd`."""
    version = header[0]
    return struct.unpack_from(">I", header, 20 if version else 12)[0]


def _subtract_ranges(start: int, end: int, excluded_ranges: Sequence[ByteRange]) -> Iterator[ByteRange]:
    """Yield the parts of [`start`, `end`) outside the `excluded_ranges` that begin within it."""
    for excluded_start, excluded_end in sorted(pair for pair in excluded_ranges if start <= pair[0] < end):
        if excluded_start > start:
            yield start, excluded_start
        start = max(start, excluded_end)
    yield min(start, end), end


def _relocate_chunks(track: bytes, map_offsets: OffsetMap) -> bytes:
    """Return the payload of a `trak` box with `map_offsets` applied to its chunk offsets, which become 64-bit."""

    def update_offset_table(box: Box) -> Box:
        if box.type not in (b"stco", b"co64"):
            return box
        dtype = ">u4" if box.type == b"stco" else ">u8"
        offsets = np.frombuffer(box.payload, dtype, count=int.from_bytes(box.payload[4:8]), offset=8)
        return Box(b"co64", box.payload[:8] + map_offsets(offsets.astype(np.int64)).astype(">u8").tobytes())

    tables = parse_boxes(find_payload(track, *SAMPLE_TABLE_PATH))
    return replace_payload(track, SAMPLE_TABLE_PATH, serialize_boxes(map(update_offset_table, tables)))


def _copy_ranges(input_file: BinaryIO, ranges: Sequence[ByteRange], output_file: BinaryIO) -> None:
    for start, end in ranges:
        input_file.seek(start)
        while block := input_file.read(min(COPY_BLOCK_BYTES, end - input_file.tell())):
            output_file.write(block)
