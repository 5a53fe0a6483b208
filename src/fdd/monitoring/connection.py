"""Receiving a live stream, with timeouts and reconnection, and decoding only the packets that a sample needs."""

import random
import time
from collections import deque
from threading import Condition
from typing import Any

from fdd.errors import FddError, import_optional
from fdd.media.decoders import MAX_PIXELS
from fdd.monitoring.decoding import SampleDecoder
from fdd.monitoring.samples import Sample

OPEN_OPTIONS = {
    "protocol_whitelist": "rtsp,rtsps,http,https,tcp,tls,rtp,crypto",  # a playlist cannot name a local file
    "analyzeduration": "500000",  # microseconds
    "fpsprobesize": "0",
}
# UDP loses packets, which would be reported as the camera's corruption.
RTSP_OPTIONS = {"rtsp_transport": "tcp", "allowed_media_types": "video"}
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 1.0, 30.0
MAX_BUFFERED_BYTES = 32 * 2**20
# Fractions of the sampling interval. A spacing below 1 lets the schedule recover from a late sample.
MAX_KEYFRAME_WAIT, MIN_SAMPLE_SPACING = 0.5, 0.9


class StreamError(FddError):
    """A connection failed. The message never contains the URL."""


class StreamConnection:
    """Connects two threads: `receive_packets` only demultiplexes, and `read_sample` decodes.

    Each keyframe replaces the buffered packets, so a slow consumer drops frames and never falls behind.
    """

    def __init__(self, url: str, interval: float, timeout: float) -> None:
        self._av = import_optional("av", "monitor")
        self._url = url
        self._interval = interval
        self._timeout = timeout
        self._changed = Condition()  # guards the six attributes below
        self._packets: deque[tuple[SampleDecoder, Any]] = deque()
        self._buffered_bytes = 0
        self._has_new_keyframe = False
        self._keyframe_times = deque([-float("inf"), 0.0], maxlen=2)
        self._failure: str | None = None
        self._is_closed = False
        self._next_sample_time = 0.0

    def close(self) -> None:
        """Make both threads return. A blocked network call first runs to its timeout."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def receive_packets(self) -> None:
        """Buffer the stream's packets until `close`, and reconnect with exponential backoff."""
        retry_seconds = MIN_RETRY_SECONDS
        while not self._is_closed:
            try:
                self._receive_until_end()
                retry_seconds = delay = MIN_RETRY_SECONDS
            except StreamError as error:
                with self._changed:
                    self._failure = str(error)
                    self._clear_packets()
                    self._changed.notify_all()
                delay = retry_seconds
                retry_seconds = min(2 * retry_seconds, MAX_RETRY_SECONDS)
            with self._changed:
                # Jitter keeps the cameras behind one recorder from reconnecting simultaneously.
                self._changed.wait_for(lambda: self._is_closed, delay * random.uniform(0.8, 1.0))

    def read_sample(self) -> Sample | None:
        """Block until the next sample, whose `seconds` is on the monotonic clock. Returns None after `close`.

        Raises `StreamError` once for each connection failure.
        """
        with self._changed:
            self._changed.wait_for(self._is_interrupted, self._next_sample_time - time.monotonic())
            # Decoding a keyframe alone costs a fraction of decoding every frame since the previous one.
            if self._keyframe_times[1] - self._keyframe_times[0] <= (1 + MAX_KEYFRAME_WAIT) * self._interval:
                self._changed.wait_for(
                    lambda: self._has_new_keyframe or self._is_interrupted(), MAX_KEYFRAME_WAIT * self._interval
                )
        # A decoder that reorders frames returns a keyframe only after the next few packets.
        awaits_frame = False
        while (batch := self._take_packets(single=awaits_frame)) is not None:
            start_time = time.monotonic()
            decoder, packets, skips_to_keyframe = batch
            if skips_to_keyframe:
                decoder.discard_buffered_frames()
            frame = None
            for packet in packets:
                frame = next(reversed(decoder.decode_packet(packet)), frame)
            if frame is not None or decoder.error:
                earliest_time = start_time + MIN_SAMPLE_SPACING * self._interval
                self._next_sample_time = max(self._next_sample_time + self._interval, earliest_time)
                return decoder.create_sample(frame, start_time)
            awaits_frame = True
        return None

    def _take_packets(self, single: bool) -> tuple[SampleDecoder, list[Any], bool] | None:
        """Remove a new keyframe, else a `single` packet or all of them. Returns (decoder, packets, is a keyframe)."""
        with self._changed:
            self._changed.wait_for(lambda: self._packets or self._is_interrupted())
            if self._is_closed:
                return None
            if self._failure is not None:
                message, self._failure = self._failure, None
                raise StreamError(message)
            skips_to_keyframe, self._has_new_keyframe = self._has_new_keyframe, False
            decoder = self._packets[0][0]
            count = 1 if single or skips_to_keyframe else len(self._packets)
            packets = [self._packets.popleft()[1] for _ in range(count)]
            self._buffered_bytes -= sum(packet.size for packet in packets)
            return decoder, packets, skips_to_keyframe

    def _is_interrupted(self) -> bool:
        return self._is_closed or self._failure is not None

    def _receive_until_end(self) -> None:
        """Buffer the packets of one connection. Raises `StreamError` if it stalls, or ends with no video packet."""
        last_packet_time = time.monotonic()
        has_packets = False
        reason = "the stream ended before any video packet"
        options = OPEN_OPTIONS | (RTSP_OPTIONS if self._url.startswith("rtsp") else {})
        try:
            with self._av.open(self._url, container_options=options, timeout=self._timeout) as container:
                stream = container.streams.best("video")
                if stream is None or stream.codec_context is None:
                    raise StreamError("the stream has no decodable video track")
                decoder = self._create_decoder(stream.codec_context)
                needs_keyframe = True
                last_packet_time = time.monotonic()
                # All tracks are read, so that audio without video also times out.
                for packet in container.demux():
                    if packet.stream_index == stream.index and packet.size:
                        last_packet_time = time.monotonic()
                        has_packets = True
                        if packet.is_keyframe or not needs_keyframe:
                            needs_keyframe = not self._buffer_packet(decoder, packet)
                    if self._is_closed or time.monotonic() - last_packet_time >= self._timeout:
                        break
        except self._av.FFmpegError as error:
            reason = error.strerror  # str(error) contains the URL
        if time.monotonic() - last_packet_time >= self._timeout:
            raise StreamError(f"no video packet within the timeout of {self._timeout:g} s")
        if not has_packets:
            raise StreamError(reason)

    def _create_decoder(self, parameters: Any) -> SampleDecoder:
        """Return a single-threaded decoder that is independent of the container, which the receiver closes."""
        context = self._av.CodecContext.create(parameters.name, "r")
        context.extradata = parameters.extradata
        context.thread_count = 1
        context.options = {"max_pixels": str(MAX_PIXELS)}
        return SampleDecoder(context)

    def _buffer_packet(self, decoder: SampleDecoder, packet: Any) -> bool:
        """Return False if the buffer is full, in which case no packet before the next keyframe can be decoded."""
        with self._changed:
            if packet.is_keyframe:
                self._clear_packets()
                self._has_new_keyframe = True
                self._keyframe_times.append(time.monotonic())
            elif self._buffered_bytes > MAX_BUFFERED_BYTES:
                return False
            self._packets.append((decoder, packet))
            self._buffered_bytes += packet.size
            if len(self._packets) == 1:
                self._changed.notify_all()
        return True

    def _clear_packets(self) -> None:
        self._packets.clear()
        self._buffered_bytes = 0
        self._has_new_keyframe = False
