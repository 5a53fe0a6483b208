"""Rewriting a video's frames while preserving its timestamps, geometry, color tags, chapters and other tracks."""

import errno
import io
import struct
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from fdd.errors import MediaError, import_optional
from fdd.media import hdr, mp4
from fdd.media.bit_depth import MAX_UINT16, resolve_bit_depth
from fdd.media.encoder import VideoEncoder, get_bit_depth
from fdd.media.image import Array, DecodedImage
from fdd.media.inventory import list_video_features, validate_no_losses
from fdd.media.matroska import relabel_acm_tracks
from fdd.media.tracks import add_copied_track, describe_track
from fdd.media.video_file import (
    ALLOW_LOSS_HINT,
    NO_FRAMES_MESSAGE,
    REMUX_HINT,
    STREAM_DEMUXERS,
    VideoFile,
    open_video_stream,
)

CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mkv": "matroska", ".mov": "mov", ".avi": "avi"}
CONTAINERS |= dict.fromkeys((".ts", ".mts", ".m2ts", ".m2t", ".tts", ".trp"), "mpegts")
INPUT_ONLY_SUFFIXES = {".264", ".265", ".asf", ".dav", ".flv", ".h264", ".h265", ".hevc", ".m2v", ".mpeg", ".mpg"}
INPUT_ONLY_SUFFIXES |= {".vob", ".webm", ".wmv"}

Transform = Callable[[Iterator[Array]], Iterator[Array]]
FrameCallback = Callable[[Any, float], None]
TransformedFrames = Iterator[tuple[Any, Array | None]]  # each decoded frame, with its new pixels if they differ


class UnchangedError(Exception):
    """The transform changed no frame, so there is nothing to write."""


class _OutputStreams(NamedTuple):
    encoder: VideoEncoder
    copied_streams: dict[int, Any]  # by the index of the input stream
    dropped_tracks: set[str]  # the descriptions of those that the container does not support


def is_video(path: Path) -> bool:
    """Return whether `path` has the suffix of a video file."""
    return path.suffix.lower() in CONTAINERS or path.suffix.lower() in INPUT_ONLY_SUFFIXES


def select_container(output_path: Path) -> str:
    """Return FFmpeg's muxer for the suffix of `output_path`. Raises `MediaError` if that container is input-only."""
    if (suffix := output_path.suffix.lower()) not in CONTAINERS:
        raise MediaError(f"{suffix} video can be read but not written; restore it alone, with -o NAME.mkv or NAME.mp4")
    return CONTAINERS[suffix]


def is_map_video(path: Path, name: PurePath, allow_loss: bool = False) -> bool:
    """Return whether a video holds label or depth maps, by its content and by `name`, its path within the data set."""
    with _wrap_video_errors():
        return VideoFile(path, allow_loss).is_map(name)


def validate_container(path: Path) -> None:
    """Raise `MediaError` if the container is truncated or corrupt."""
    with _wrap_video_errors():
        if error := VideoFile(path).container_error:
            raise MediaError(f"{error}; {ALLOW_LOSS_HINT}")


def resolve_video_bit_depth(path: Path, bit_depth: int | None, allow_loss: bool = False) -> int | None:
    """Return `resolve_bit_depth` of all the frames of a 16-bit video, or None for any other pixel format."""
    with _wrap_video_errors():
        video = VideoFile(path, allow_loss)
        if all(get_bit_depth(frame.format) != 16 for frame in islice(video.decode_frames(), 1)):
            return None
        return resolve_bit_depth(
            (DecodedImage(video.get_pixels(frame)).get_visible_colors() for frame in video.decode_frames()), bit_depth
        )


def rewrite_video(
    input_path: Path,
    output_path: Path,
    container: str,
    transform: Transform,
    allow_loss: bool = False,
    if_changed: bool = False,
    bit_depth: int | None = None,
    frame_callback: FrameCallback | None = None,
) -> set[str]:
    """Stream a video through `transform`, and return the lost features. A loss raises `MediaError` unless `allow_loss`.

    `transform` yields one (H, W, C) frame for each that it takes. With `if_changed`, raises `UnchangedError` and
    writes nothing if it changes none of them. `bit_depth` is the number of significant bits in 16-bit samples.
    `frame_callback` receives each decoded frame and the nominal frame rate, before `transform` receives the pixels.
    """
    with _wrap_video_errors():
        video = VideoFile(input_path, allow_loss)
        white_level = 2**bit_depth - 1 if bit_depth else MAX_UINT16
        frames = _transform_frames(video, transform, white_level, frame_callback)
        if if_changed:
            frames = _require_changed_frame(video, frames)
        can_merge = container in ("mp4", "mov") and video.demuxer == "mov" and not video.container_error
        movie_box = mp4.read_movie_box(input_path) if can_merge else b""
        with video.open() as (_, stream):
            # FFmpeg's QuickTime muxer drops Dolby Vision, and its MP4 muxer does not support ProRes.
            muxer = "mp4" if movie_box and stream.codec_context.name != "prores" else container
        losses: set[str] = set()

        def record_losses(new_losses: set[str], hint: str = "") -> None:
            if not allow_loss:
                validate_no_losses(new_losses, container, hint)
            losses.update(new_losses)

        if predicted_losses := _predict_losses(video, muxer, movie_box):
            record_losses(predicted_losses, "" if allow_loss else _suggest_container(video, container))
        _write_video(video, output_path, muxer, movie_box, _check_geometry(frames, record_losses))
        if muxer != container:
            mp4.set_quicktime_brand(output_path)
        if video.skipped_packets:
            losses.add(f"undecodable video packets ({len(video.skipped_packets)})")
        if video.container_error:
            losses.add(f"the unreadable part ({video.container_error})")
        return losses


def stack_fields(pixels: Array) -> Array:
    """Return an interlaced frame with one field above the other, since they were captured at different times."""
    return np.concatenate([pixels[::2], pixels[1::2]])


def _interleave_fields(pixels: Array) -> Array:
    """Invert `stack_fields`."""
    return pixels[np.argsort(stack_fields(np.arange(len(pixels))))]


def _require_changed_frame(video: VideoFile, frames: TransformedFrames) -> TransformedFrames:
    """Consume `frames` up to the first changed one, and return all of them. Raises `UnchangedError` if there is none.

    The frames before the first change are decoded again rather than buffered.
    """
    for index, (frame, pixels) in enumerate(frames):
        if pixels is not None:
            unchanged_frames = ((unchanged, None) for unchanged in islice(video.decode_frames(), index))
            return chain(unchanged_frames, [(frame, pixels)], frames)
    raise UnchangedError


def _suggest_container(video: VideoFile, container: str) -> str:
    return "" if container == "matroska" or _predict_losses(video, "matroska", b"") else ", or name the output .mkv"


def _check_geometry(frames: TransformedFrames, record_losses: Callable[[set[str]], None]) -> TransformedFrames:
    """Pass `frames` through, recording each size and pixel format that the encoder converts to the first frame's."""
    first_geometry = None
    for frame, pixels in frames:
        geometry = f"{frame.width}x{frame.height} {frame.format.name.replace('yuvj', 'yuv')}"
        first_geometry = first_geometry or geometry
        if geometry != first_geometry:
            record_losses({f"the change of frame size or pixel format from {first_geometry} to {geometry}"})
        yield frame, pixels


@contextmanager
def _wrap_video_errors() -> Iterator[None]:
    """Convert FFmpeg's errors and parsing errors to `MediaError`, except for exhausted memory or disk space."""
    av = import_optional("av", "video")
    try:
        yield
    except (av.FFmpegError, ValueError, IndexError, struct.error) as error:
        if isinstance(error, MemoryError):
            raise
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(error.errno, error.strerror) from error
        raise MediaError(f"the video cannot be rewritten: {getattr(error, 'strerror', error)}") from error


def _transform_frames(
    video: VideoFile, transform: Transform, uint16_white_level: int, frame_callback: FrameCallback | None
) -> TransformedFrames:
    """Apply `transform` to the frames of `video`. `uint16_white_level` applies only to 16-bit pixel formats."""
    pending_inputs: deque[tuple[Any, Array, Array, int | None]] = deque()

    def generate_inputs() -> Iterator[Array]:
        for frame in video.decode_frames():
            pixels = samples = video.get_pixels(frame)
            white_level = None
            if samples.dtype == np.uint16:
                # Converted to floats, so that `transform` does not estimate a bit depth of its own.
                white_level = uint16_white_level if get_bit_depth(frame.format) == 16 else MAX_UINT16
                pixels = np.minimum(samples, white_level) / np.float32(white_level)
            if frame.interlaced_frame:
                pixels = stack_fields(pixels)
            if frame_callback:
                frame_callback(frame, video.frame_rate)
            pending_inputs.append((frame, samples, pixels, white_level))
            yield pixels

    for result in transform(generate_inputs()):
        frame, samples, pixels, white_level = pending_inputs.popleft()
        if np.array_equal(result, pixels):
            yield frame, None
            continue
        if frame.color_trc in hdr.HDR_TRANSFERS:
            result = hdr.match_tone(pixels, result, 255 if white_level is None else 1)
        if frame.interlaced_frame:
            result = _interleave_fields(result)
        if white_level is not None:
            result = np.where(samples > white_level, samples, np.rint(result * white_level).astype(np.uint16))
        yield frame, result


def _predict_losses(video: VideoFile, container: str, movie_box: bytes) -> set[str]:
    """Encode and decode one frame in memory, so that a long video is rejected before it is processed."""
    buffer = io.BytesIO()
    with video.open() as (reader, stream), _open_writer(buffer, video, reader, container, movie_box) as writer:
        first_frame = next(video.decode_frames(), None)
        if first_frame is None:
            raise MediaError(NO_FRAMES_MESSAGE)
        input_features = list_video_features(reader, stream, first_frame)
        outputs = _add_streams(video, stream, writer, first_frame, is_video_only=bool(movie_box))
        outputs.encoder.write_frame(first_frame, None)
        outputs.encoder.flush()
    with open_video_stream(buffer) as (reader, stream):
        losses = input_features - list_video_features(reader, stream, next(reader.decode(stream)))
    if movie_box:
        losses.discard("chapters")  # they are copied with the original's boxes
    elif video.demuxer == "mov" and mp4.has_gps_index(video.path):
        losses.add("the GPS records")
    return losses | outputs.dropped_tracks


def _write_video(
    video: VideoFile, output_path: Path, container: str, movie_box: bytes, frames: TransformedFrames
) -> None:
    """Write `frames`. Given the input's `movie_box`, FFmpeg writes only the video track, and the rest is merged in."""
    first_frame, first_pixels = next(frames)
    frames = chain([(first_frame, first_pixels)], frames)
    sample_ranges, sample_bytes = [], 0
    last_timestamps: dict[int, int] = {}
    # An absolute path, so that FFmpeg does not parse a directory name as a protocol.
    with (
        video.open() as (reader, stream),
        _open_writer(output_path.absolute(), video, reader, container, movie_box) as writer,
    ):
        track_id = stream.id
        encoder, copied_streams, _ = _add_streams(video, stream, writer, first_frame, is_video_only=bool(movie_box))
        for packet in (packet for packet in reader.demux() if packet.size):
            sample_bytes += packet.size
            if packet.stream.index == stream.index:
                if movie_box:
                    sample_ranges.append((packet.pos, packet.pos + packet.size))
                for frame, pixels in islice(frames, 1):
                    encoder.write_frame(frame, pixels)
            elif packet.stream.index in copied_streams:
                _validate_timestamp(packet, last_timestamps)
                packet.stream = copied_streams[packet.stream.index]
                writer.mux(packet)
        for frame, pixels in frames:
            encoder.write_frame(frame, pixels)
        encoder.flush()
    if movie_box:
        keep_offsets = mp4.may_hold_file_offsets(video.path, sample_bytes)
        mp4.merge_original_data(video.path, output_path, track_id, sample_ranges, keep_offsets)
    elif container == "matroska":
        relabel_acm_tracks(output_path)


def _validate_timestamp(packet: Any, last_timestamps: dict[int, int]) -> None:
    """Raise `MediaError` if `packet` precedes the last one of its track, and otherwise record its timestamp."""
    if packet.dts is None:
        return
    if packet.dts < last_timestamps.get(packet.stream.index, packet.dts):
        raise MediaError(
            f"the timestamps of {describe_track(packet.stream)} jump back to "
            f"{float(packet.dts * packet.time_base):.2f} s, as in concatenated recordings; {REMUX_HINT}"
        )
    last_timestamps[packet.stream.index] = packet.dts


def _open_writer(output: Path | io.BytesIO, video: VideoFile, reader: Any, container: str, movie_box: bytes) -> Any:
    options = {"strict": "unofficial"}  # otherwise Dolby Vision and 360 degree boxes are not written
    if movie_box:
        options |= {"movie_timescale": str(mp4.parse_timescale(movie_box)), "write_tmcd": "0"}
    if container == "matroska":
        options["write_crc32"] = "0"  # `relabel_acm_tracks` edits the header
    if video.demuxer in STREAM_DEMUXERS and container != "mpegts" and reader.start_time:
        options["output_ts_offset"] = f"{-reader.start_time}us"  # a stream's clock starts at an arbitrary time
    return import_optional("av", "video").open(output, "w", container, container_options=options)


def _add_streams(
    video: VideoFile, video_stream: Any, writer: Any, first_frame: Any, is_video_only: bool
) -> _OutputStreams:
    """Add an encoder for `video_stream` to `writer` and, unless `is_video_only`, the other tracks and the metadata."""
    reader = video_stream.container
    copied_streams, dropped_tracks = {}, set()
    for stream in [video_stream] if is_video_only else reader.streams:
        if stream.index == video_stream.index:
            encoder = VideoEncoder(writer, video_stream, first_frame, video.get_dynamic_metadata)
            output_stream = encoder.stream
        elif stream.type == "data" and reader.chapters() and stream.discard.name == "all":
            continue  # the text track that MP4 stores its chapters in
        elif stream.type == "data" and "timecode" in stream.metadata and writer.format.name != "avi":
            writer.metadata["timecode"] = stream.metadata["timecode"]  # the only content of such a track
            continue
        elif (output_stream := add_copied_track(writer, stream, video)) is None:
            dropped_tracks.add(describe_track(stream))
            continue
        elif output_stream.type != "attachment":
            copied_streams[stream.index] = output_stream
        output_stream.metadata.update(stream.metadata)
        output_stream.disposition = stream.disposition
    if not is_video_only:
        writer.metadata.update(reader.metadata)
        writer.set_chapters(reader.chapters())
    return _OutputStreams(encoder, copied_streams, dropped_tracks)
