"""Reading a video: its video stream, its frames, and the integrity of its container."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import dropwhile
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import numpy as np

from fdd.errors import MediaError, import_optional
from fdd.media import hdr
from fdd.media.decoders import MAX_PIXELS
from fdd.media.encoder import get_scaler_flags, select_packed_format
from fdd.media.image import Array, DecodedImage
from fdd.media.integrity import find_container_error
from fdd.media.lossless import is_lossless
from fdd.media.maps import is_map

# These have no index, and a recording of one may start at any frame and any timestamp.
STREAM_DEMUXERS = ("mpegts", "mpeg", "dhav", "h264", "hevc", "m4v", "mpegvideo")
# The content selects the demuxer. Playlist formats are excluded: FFmpeg would follow them to other files and addresses.
DEMUXERS = ("mov", "matroska", "avi", "asf", "flv", *STREAM_DEMUXERS)
REMUX_HINT = "remux it with: ffmpeg -i INPUT -c copy OUTPUT.mkv"
NO_FRAMES_MESSAGE = "the video has no frames"
ALLOW_LOSS_HINT = "pass --allow-loss to restore the decodable frames"


@contextmanager
def open_video_stream(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    """Yield a reader for `file`, and its first video stream that is not cover art."""
    av = import_optional("av", "video")
    file.seek(0)
    try:
        container = av.open(file, "r", container_options={"format_whitelist": ",".join(DEMUXERS)})
    except av.error.ArgumentError as error:
        raise MediaError(
            f"the content is not MP4, MOV, Matroska, AVI, MPEG-TS, MPEG-PS, ASF, FLV or raw H.264 or HEVC; {REMUX_HINT}"
        ) from error
    with container as reader:
        streams = [stream for stream in reader.streams.video if not is_cover_art(stream)]
        if not streams or not streams[0].codec_context:
            raise MediaError("the file has no decodable video stream")
        context = streams[0].codec_context
        if context.width * context.height > MAX_PIXELS:
            raise MediaError(
                f"the frame size {context.width}x{context.height} exceeds the limit of {MAX_PIXELS // 10**6} megapixels"
            )
        context.options = {"export_side_data": "venc_params"}  # for `is_lossless`
        yield reader, streams[0]


def is_cover_art(stream: Any) -> bool:
    """Return whether `stream` is a single attached image."""
    return bool(stream.disposition & type(stream.disposition).attached_pic)


def has_output_frame(packet: Any) -> bool:
    """Return whether `packet` holds a frame that the decoder outputs."""
    return bool(packet.size) and not packet.is_discard


class VideoFile:
    """A video file, which can be read more than once. With `allow_loss`, packets that do not decode are skipped."""

    def __init__(self, path: Path, allow_loss: bool = False) -> None:
        self.path, self.allow_loss = path, allow_loss
        self.skipped_packets: set[int] = set()  # by index in the video stream
        self.scaler = import_optional("av.video.reformatter", "video").VideoReformatter()
        self.dynamic_metadata: dict[int, hdr.DynamicMetadata] = {}  # by timestamp

    @contextmanager
    def open(self) -> Iterator[tuple[Any, Any]]:
        """Yield a new reader, and its video stream."""
        with self.path.open("rb") as file, open_video_stream(file) as streams:
            yield streams

    @cached_property
    def demuxer(self) -> str:
        """FFmpeg's name for the container that the content has, whatever the file's suffix."""
        with self.open() as (reader, _):
            return reader.format.name.split(",")[0]

    @cached_property
    def container_error(self) -> str | None:
        """A description of the truncated or corrupt part of the container, or None if it is complete."""
        return find_container_error(self.path, self.demuxer)

    @cached_property
    def frame_rate(self) -> float:
        """The nominal frames per second, or FFmpeg's default of 25."""
        with self.open() as (_, stream):
            return float(stream.guessed_rate or 25)

    def read_packets(self, reader: Any, stream: Any) -> Iterator[Any]:
        """Yield the packets of `stream`, and then an empty one that drains the decoder."""
        if self.demuxer in STREAM_DEMUXERS:  # the frames before the first keyframe have no reference frames
            return dropwhile(lambda packet: not packet.is_keyframe, reader.demux(stream))
        return reader.demux(stream)

    def decode_frames(self) -> Iterator[Any]:
        """Yield the decoded frames. Raises `MediaError` for a packet that does not decode, unless `allow_loss`."""
        return self._decode_packets(use_frame_threads=not self.allow_loss)

    def _decode_packets(self, use_frame_threads: bool) -> Iterator[Any]:
        """Yield the frames. With frame threads, an error is raised at a later packet, or never in the last few."""
        av = import_optional("av", "video")
        pending_count = 0
        with self.open() as (reader, stream):
            context = stream.codec_context
            context.thread_type = "AUTO" if use_frame_threads else "SLICE"
            for index, packet in enumerate(self.read_packets(reader, stream)):
                if context.name == "hevc" and packet.pts is not None:
                    is_annex_b = not (context.extradata or b"").startswith(b"\1")
                    if any(metadata := hdr.extract_dynamic_metadata(bytes(packet), is_annex_b)):
                        self.dynamic_metadata[packet.pts] = metadata
                try:
                    frames = packet.decode()
                except av.FFmpegError as error:
                    if isinstance(error, MemoryError):
                        raise
                    self._skip_packet(index, error.strerror)
                else:
                    if has_output_frame(packet):
                        pending_count += 1
                    pending_count -= len(frames)
                    yield from frames
        # Pending frames mean either an error that PyAV ignored, or several packets for one frame.
        if use_frame_threads and pending_count > 0:
            deque(self._decode_packets(use_frame_threads=False), maxlen=0)

    def _skip_packet(self, index: int, cause: str) -> None:
        if not self.allow_loss:
            raise MediaError(f"video is corrupt: decoding failed near packet {index} ({cause}); {ALLOW_LOSS_HINT}")
        self.skipped_packets.add(index)

    def get_dynamic_metadata(self, timestamp: int) -> hdr.DynamicMetadata:
        """Return the dynamic HDR metadata of the already decoded frame at `timestamp`."""
        return self.dynamic_metadata.get(timestamp, hdr.DynamicMetadata())

    def get_pixels(self, frame: Any) -> Array:
        """Return `frame` as uint8 or uint16 (H, W, C): grayscale, RGB or RGBA."""
        converted = self.scaler.reformat(
            frame, format=select_packed_format(frame.format), interpolation=get_scaler_flags("POINT")
        )
        return np.atleast_3d(converted.to_ndarray(copy=converted is frame or None))

    def is_map(self, name: PurePath) -> bool:
        """Return whether at least 3/4 of the non-blank frames are label or depth maps."""
        if (first_frame := next(self.decode_frames(), None)) is None:
            raise MediaError(NO_FRAMES_MESSAGE)
        with self.open() as (_, stream):
            image_format = "PNG" if is_lossless(stream, first_frame) else "H264"
        frame_count = natural_count = 0
        for pixels in map(self.get_pixels, self.decode_frames()):
            if (pixels[::4, ::4] != pixels[0, 0]).any():
                frame_count += 1
                if not is_map(DecodedImage(pixels, {"format": image_format}), name):
                    natural_count += 1
            if natural_count >= 3 and 4 * natural_count > frame_count:
                break
        return 4 * natural_count <= frame_count
