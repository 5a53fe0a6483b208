"""Finding the sources among images, directories and videos, and sampling their frames."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fdd.errors import MediaError, import_optional
from fdd.media.directories import is_image, walk_files
from fdd.media.reading import read_image
from fdd.media.video import is_video
from fdd.media.video_file import VideoFile
from fdd.monitoring.cameras import is_url
from fdd.monitoring.decoding import SampleDecoder
from fdd.monitoring.samples import Sample
from fdd.runtime.prefetch import prefetch_map

TIMESTAMP_TOLERANCE = 1e-3  # seconds; Matroska rounds timestamps to milliseconds
MAX_REORDER_SECONDS = 1.0  # a timestamp that decreases by more is a discontinuity


@dataclass(frozen=True)
class Source:
    """A video, or one or more images in order."""

    name: str
    paths: tuple[Path, ...]


def find_sources(inputs: Iterable[Path]) -> tuple[list[Source], list[str]]:
    """Return the distinct sources in `inputs`, and an error message for each input that has none."""
    sources: dict[str, Source] = {}
    errors = []
    for path in inputs:
        try:
            sources |= {source.name: source for source in _find_input_sources(path)}
        except MediaError as error:
            errors.append(str(error))
        except OSError as error:
            errors.append(f"{format_path(error.filename or path)}: {error.strerror}")
    return list(sources.values()), errors


def read_samples(source: Source, interval: float, keyframes_only: bool = False) -> Iterator[Sample]:
    """Yield a video's frames `interval` seconds apart, or every image. Read errors become samples with an `error`."""
    if is_video(source.paths[0]):
        return _read_video_samples(source.paths[0], interval, keyframes_only)
    return prefetch_map(lambda index: _read_image_sample(source.paths, index, interval), range(len(source.paths)))


def format_path(path: str | Path) -> str:
    """Return `path` as printable text, with control characters and undecodable bytes escaped."""
    text = os.fsencode(path).decode(errors="backslashreplace")
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def get_natural_key(path: Path) -> list[str | int]:
    """Return a sort key that orders the numbers in a file name by value.

    >>> [path.name for path in sorted(map(Path, ["f10.jpg", "F9.jpg"]), key=get_natural_key)]
    ['F9.jpg', 'f10.jpg']
    """
    parts = re.split(r"([0-9]+)", path.name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _find_input_sources(path: Path) -> list[Source]:
    name = format_path(path)
    if not path.exists():
        if is_url(path):
            raise MediaError("expected a file or a directory, got a URL; use `fdd monitor` for a stream")
        raise MediaError(f"{name}: no such file or directory")
    if not path.is_dir():
        if not (is_image(path) or is_video(path)):
            raise MediaError(f"{name}: the suffix {format_path(path.suffix)!r} is not that of an image or a video")
        return [Source(name, (path,))]
    groups: dict[Path, list[Path]] = {}
    for file in walk_files(path):
        if is_image(file) or is_video(file):
            groups.setdefault(file if is_video(file) else file.parent, []).append(file)
    if not groups:
        raise MediaError(f"{name}: the directory contains no images or videos")
    return [Source(format_path(key), tuple(sorted(files, key=get_natural_key))) for key, files in groups.items()]


def _read_image_sample(paths: Sequence[Path], index: int, interval: float) -> Sample:
    path = paths[index]
    pixels = None
    message = ""
    try:
        image = read_image(path).to_uint8()
        pixels = image.pixels if image.pixels.shape[2] == 3 else image.to_rgb8()  # the latter always copies
    except MediaError as error:
        message = format_path(str(error).removeprefix(f"{path}: "))
    return Sample(
        index * interval, pixels, error=message, file_name=format_path(path.name), progress=(index + 1) / len(paths)
    )


def _read_video_samples(path: Path, interval: float, keyframes_only: bool) -> Iterator[Sample]:
    av = import_optional("av", "video")
    video_file = VideoFile(path)
    clock = VideoClock()
    try:
        with video_file.open() as (reader, stream):
            stream.codec_context.thread_type = "AUTO"
            decoder = SampleDecoder(stream.codec_context)
            file_size = path.stat().st_size
            next_seconds = 0.0
            for packet in reader.demux(stream):
                # The last packet is empty, and drains the decoder.
                if keyframes_only and packet.size and not packet.is_keyframe:
                    continue
                for frame in decoder.decode_packet(packet):
                    seconds = clock.advance(frame, stream.guessed_rate) + TIMESTAMP_TOLERANCE
                    if seconds >= next_seconds:
                        next_seconds = (math.floor(seconds / interval) + 1) * interval
                        yield decoder.create_sample(frame, clock.seconds, (packet.pos or file_size) / file_size)
        message = video_file.container_error or decoder.error
        if not message and not next_seconds:
            message = "the video has no decodable frames"
    except (av.FFmpegError, MediaError, OSError, IndexError) as error:
        message = f"the video cannot be read: {getattr(error, 'strerror', None) or error}"
    if message:
        yield Sample(clock.seconds, None, error=message, progress=1.0)


class VideoClock:
    """Seconds since the first frame. It never decreases, even where timestamps are absent, reordered or reset."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._origin: float | None = None

    def advance(self, frame: Any, frame_rate: Any) -> float:
        """Advance to the timestamp of the next decoded PyAV `frame`, and return `seconds`."""
        step = 0.0 if self._origin is None else 1 / float(frame_rate or 25)
        timestamp = (self._origin or 0.0) + self.seconds + step if frame.time is None else frame.time
        if self._origin is None or timestamp - self._origin < self.seconds - MAX_REORDER_SECONDS:
            self._origin = timestamp - self.seconds - step
        self.seconds = max(self.seconds, timestamp - self._origin)
        return self.seconds
