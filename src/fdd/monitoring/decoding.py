"""Decoding video packets into samples, for files and live streams alike."""

from typing import Any

from fdd.errors import import_optional
from fdd.monitoring.samples import Coding, Sample

MAX_FINE_QUANTIZER = 20  # H.264 QP


class SampleDecoder:
    """Wraps a PyAV codec context, and accumulates the keyframes and errors between two samples."""

    def __init__(self, codec_context: Any) -> None:
        self._av = import_optional("av", "video")
        self._reformatter = import_optional("av.video.reformatter", "video").VideoReformatter()
        self._context = codec_context
        codec_context.options = {**codec_context.options, "export_side_data": "venc_params"}
        self._is_synchronized = False
        self._has_keyframe = False
        self.error = ""

    def decode_packet(self, packet: Any) -> list[Any]:
        """Return the frames that `packet` completes. A failure sets `error`."""
        # A recording or a connection can begin between keyframes, which is not corruption.
        self._is_synchronized |= packet.is_keyframe
        error = "the demuxer marked a packet as corrupt" if packet.is_corrupt else ""
        try:
            frames = self._context.decode(packet)
        except self._av.FFmpegError as exception:
            frames, error = [], f"a packet cannot be decoded: {exception.strerror}"
        if any(frame.is_corrupt for frame in frames):
            error = "the decoder concealed errors in a frame"
        if self._is_synchronized:
            self.error = self.error or error
        self._has_keyframe |= any(frame.key_frame for frame in frames)
        return frames

    def discard_buffered_frames(self) -> None:
        """Reset the decoder, before skipping to a keyframe."""
        self._context.flush_buffers()

    def create_sample(self, frame: Any, seconds: float, progress: float = 0.0) -> Sample:
        """Convert `frame` to RGB, and reset the accumulated state. With None, the sample carries only the error."""
        pixels, coding = None, Coding.KEYFRAME
        if frame is not None:
            pixels = self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            coding = Coding.KEYFRAME if self._has_keyframe else self._classify_predicted_frame(frame)
        sample = Sample(seconds, pixels, coding, self.error, progress=progress)
        self._has_keyframe = False
        self.error = ""
        return sample

    def _classify_predicted_frame(self, frame: Any) -> Coding:
        parameters = frame.side_data.get("VIDEO_ENC_PARAMS") if self._context.name == "h264" else None
        is_fine = parameters is not None and parameters.qp_map().mean() <= MAX_FINE_QUANTIZER
        return Coding.PREDICTED_FINE if is_fine else Coding.PREDICTED_COARSE
