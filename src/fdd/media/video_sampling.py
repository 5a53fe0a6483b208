"""Sampling a video's frames into image files, for the commands that take a directory of images."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from fdd.errors import MediaError, import_optional
from fdd.media.bit_depth import resolve_bit_depth
from fdd.media.encoder import get_bit_depth
from fdd.media.image import DecodedImage
from fdd.media.metadata import PNG_COLOR_TYPE_OFFSET, PNG_HEADER_BYTES
from fdd.media.orientation import IDENTITY_ORIENTATION, parse_display_matrix
from fdd.media.video import is_video, stack_fields
from fdd.media.video_file import NO_FRAMES_MESSAGE, REMUX_HINT, VideoFile, has_output_frame
from fdd.media.writing import encode_image

PNG_CHANNEL_COUNTS = {0: 1, 2: 3, 4: 2, 6: 4}  # by color type


@contextmanager
def open_image_directory(
    path: Path, frame_count: int, parent_directory: Path | None = None, separate_fields: bool = False
) -> Iterator[Path]:
    """Yield `path` or, for a video file, a temporary directory of the same name with up to `frame_count` frames.

    The frames are evenly spaced, lossless, and named by their index. The same video always gives the same files.
    `separate_fields` stacks the fields of an interlaced frame, as restoration does.
    """
    if not is_video(path) or path.is_dir():
        yield path
        return
    av = import_optional("av", "video")
    if parent_directory is not None:
        parent_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".fdd-frames-", dir=parent_directory) as temporary_directory:
        directory = Path(temporary_directory, path.name)
        directory.mkdir()
        try:
            _write_frames(VideoFile(path), frame_count, directory, separate_fields)
        except av.FFmpegError as error:
            raise MediaError(f"{path}: the video cannot be decoded: {error.strerror}") from error
        except MediaError as error:
            raise MediaError(f"{path}: {error}") from error
        yield directory


def sample_frames(video: VideoFile, frame_count: int) -> Iterator[tuple[int, Any]]:
    """Yield the index and the decoded frame at the center of each of up to `frame_count` equal parts of `video`.

    Packets are counted, because seeking needs an index and monotonic timestamps, which many recordings lack.
    """
    keyframe_indices, total_count = [], 0
    with video.open() as (reader, stream):
        for packet in video.read_packets(reader, stream):
            if has_output_frame(packet):
                if packet.is_keyframe or not total_count:
                    keyframe_indices.append(total_count)
                total_count += 1
    count = min(frame_count, total_count)
    indices = [(2 * part + 1) * total_count // (2 * count) for part in range(count)]
    return _decode_frames(video, indices, keyframe_indices)


def _decode_frames(
    video: VideoFile, indices: Sequence[int], keyframe_indices: Sequence[int]
) -> Iterator[tuple[int, Any]]:
    """Decode each of the ascending `indices` from the preceding keyframe, and skip all other packets.

    The decoder drops the leading frames of an open GOP after a skip, so a frame can be that much later than its index.
    """
    pending_indices = list(reversed(indices))
    packet_index = frame_index = 0
    with video.open() as (reader, stream):
        stream.codec_context.thread_type = "SLICE"  # with frame threads, PyAV ignores some decoding errors
        for packet in video.read_packets(reader, stream):
            if not pending_indices:
                return
            keyframe_index = keyframe_indices[bisect_right(keyframe_indices, pending_indices[-1]) - 1]
            if packet_index >= keyframe_index:
                for frame in packet.decode():
                    if pending_indices and frame_index == pending_indices[-1]:
                        yield pending_indices.pop(), frame
                    frame_index += 1
            elif frame_index != keyframe_index:
                stream.codec_context.flush_buffers()
                frame_index = keyframe_index
            if has_output_frame(packet):
                packet_index += 1


def _write_frames(video: VideoFile, frame_count: int, directory: Path, separate_fields: bool) -> None:
    if video.container_error:
        raise MediaError(f"{video.container_error}; {REMUX_HINT}")
    exif = _build_exif(video)
    paths = []
    bit_depth = 0
    for index, frame in sample_frames(video, frame_count):
        pixels = video.get_pixels(frame)
        if separate_fields and frame.interlaced_frame:
            pixels = stack_fields(pixels)
        if pixels.dtype == np.uint16:
            # Formats of 9 to 15 bits are converted to the full range. A 16-bit format may use only its low bits.
            estimate = resolve_bit_depth([DecodedImage(pixels).get_visible_colors()], None)
            bit_depth = max(bit_depth, estimate if get_bit_depth(frame.format) == 16 else 16)
        paths.append(directory / f"frame-{index:08}.png")
        paths[-1].write_bytes(encode_image([DecodedImage(pixels, {"exif": exif})], "PNG"))
    if not paths:
        raise MediaError(NO_FRAMES_MESSAGE)
    if bit_depth:
        for path in paths:
            _declare_bit_depth(path, bit_depth)


def _build_exif(video: VideoFile) -> bytes:
    """Return EXIF data with the orientation of the video's display matrix, or empty bytes if it has no effect."""
    with video.open() as (_, stream):
        matrix = stream.codec_context.coded_side_data.get("display_matrix")
    orientation = parse_display_matrix(matrix) if matrix else IDENTITY_ORIENTATION
    if orientation == IDENTITY_ORIENTATION:
        return b""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def _declare_bit_depth(path: Path, bit_depth: int) -> None:
    """Add an sBIT chunk to the PNG file, or readers would estimate a lower bit depth for a dark frame."""
    content = path.read_bytes()
    channel_count = PNG_CHANNEL_COUNTS[content[PNG_COLOR_TYPE_OFFSET]]
    with path.open("wb") as file:
        file.write(content[:PNG_HEADER_BYTES])
        PngImagePlugin.putchunk(file, b"sBIT", bytes([bit_depth] * channel_count))
        file.write(content[PNG_HEADER_BYTES:])
