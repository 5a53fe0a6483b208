"""Re-encoding a video stream with the codec, pixel format and properties of the stream that it replaces."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from fdd.errors import import_optional
from fdd.media import hdr
from fdd.media.image import Array
from fdd.media.lossless import is_lossless

# The codecs that are preserved, each with the containers that support it. Any other becomes H.264, or FFV1 if lossless.
PRESERVED_CODECS = {
    "h264": ("mp4", "mov", "matroska", "avi", "mpegts"),
    "hevc": ("mp4", "mov", "matroska", "mpegts"),
    "ffv1": ("matroska", "avi"),
    "prores": ("mov", "matroska"),
}
PRORES_PROFILES = {"Proxy": "proxy", "LT": "lt", "Standard": "standard", "HQ": "hq", "4444": "4444", "XQ": "4444xq"}
STREAM_PROPERTIES = ("field_order", "chroma_sample_location")
FRAME_PROPERTIES = ("width", "height", "colorspace", "color_range", "color_primaries", "color_trc")
FIRST_FIELDS = {2: "top", 3: "bottom", 4: "top", 5: "bottom"}  # by FFmpeg's field order
BT709 = 1
LIMITED_RANGE, FULL_RANGE = 1, 2
UNKNOWN_LEVEL = -99


def get_scaler_flags(method: str) -> int:
    """Return accurate flags for `method`. With FFmpeg's defaults, an RGB round trip darkens a frame by one level."""
    flags = import_optional("av.video.reformatter", "video").Interpolation
    return flags[method] | flags.ACCURATE_RND | flags.FULL_CHR_H_INT


def get_bit_depth(pixel_format: Any) -> int:
    return max(component.bits for component in pixel_format.components)


def has_alpha(pixel_format: Any) -> bool:
    return len(pixel_format.components) > 1 and any(component.is_alpha for component in pixel_format.components)


def select_packed_format(pixel_format: Any) -> str:
    """Return the name of the packed format that holds the channels and the bit depth of `pixel_format`."""
    if pixel_format.name in ("gray", "gray16le"):
        return pixel_format.name
    if get_bit_depth(pixel_format) > 8:
        return "rgba64le" if has_alpha(pixel_format) else "rgb48le"
    return "rgba" if has_alpha(pixel_format) else "rgb24"


class VideoEncoder:
    """Adds to `writer` a stream like `input_stream`. `first_frame` supplies the properties that its header lacks.

    `get_dynamic_metadata` takes a frame's original timestamp.
    """

    def __init__(
        self,
        writer: Any,
        input_stream: Any,
        first_frame: Any,
        get_dynamic_metadata: Callable[[int], hdr.DynamicMetadata],
    ) -> None:
        self.av = import_optional("av", "video")
        self.writer = writer
        self.input_stream = input_stream
        self.get_dynamic_metadata = get_dynamic_metadata
        self.stream = self._add_stream(first_frame)
        self.scaler = self.av.video.reformatter.VideoReformatter()
        self.pending_frames: dict[int, tuple[int, hdr.DynamicMetadata]] = {}  # the duration and metadata by timestamp
        self.last_timestamp: int | None = None

    def write_frame(self, input_frame: Any, pixels: Array | None) -> None:
        """Encode a decoded frame. Unless None, (H, W, C) `pixels` in its packed format replace its own."""
        frame = self._convert_frame(input_frame)
        if pixels is not None:
            pixels = np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
            packed_frame = self.av.VideoFrame.from_numpy_buffer(pixels, select_packed_format(input_frame.format))
            self._replace_pixels(frame, packed_frame)
        metadata, duration = self.get_dynamic_metadata(input_frame.pts), input_frame.duration
        # AVI stores no presentation timestamps, and those that FFmpeg infers can decrease.
        is_avi = self.input_stream.container.format.name == "avi"
        timestamp = input_frame.dts if is_avi and input_frame.dts is not None else input_frame.pts
        if self.last_timestamp is not None and (timestamp is None or timestamp <= self.last_timestamp):
            timestamp = self.last_timestamp + max(duration, 1)
        self.last_timestamp = frame.pts = timestamp or 0
        frame.time_base = self.input_stream.time_base
        frame.pict_type = 0  # the encoder selects the frame type
        self.pending_frames[self.last_timestamp] = duration, metadata
        self._mux_packets(self.stream.encode(frame))

    def flush(self) -> None:
        """Write the frames that the encoder has buffered."""
        self._mux_packets(self.stream.encode(None))

    def _add_stream(self, first_frame: Any) -> Any:
        input_context, container = self.input_stream.codec_context, self.writer.format.name
        lossless = is_lossless(self.input_stream, first_frame)
        encoder_name = _select_encoder(input_context.name, container, first_frame.format, lossless)
        if encoder_name is None:
            # Only a template copies the container's side data: HDR, Dolby Vision, 360 degree and stereo layouts.
            stream = self.writer.add_stream_from_template(self.input_stream)
        else:
            stream = self.writer.add_stream(encoder_name)
            if matrix := input_context.coded_side_data.get("display_matrix"):
                stream.set_display_matrix(struct.unpack("9i", matrix))

        context = stream.codec_context
        for name in STREAM_PROPERTIES:
            setattr(context, name, getattr(input_context, name))
        for name in FRAME_PROPERTIES:
            setattr(context, name, getattr(first_frame, name))
        context.pix_fmt = _select_pixel_format(first_frame, context.codec)
        if _is_rgb(first_frame.format) and not context.format.is_rgb:
            context.colorspace, context.color_range = BT709, LIMITED_RANGE
        context.framerate = self.input_stream.average_rate or self.input_stream.guessed_rate or 25
        context.time_base = self.input_stream.time_base
        stream.time_base = 1 / context.framerate if container == "avi" else self.input_stream.time_base
        if self.input_stream.sample_aspect_ratio:
            context.sample_aspect_ratio = self.input_stream.sample_aspect_ratio

        context.bit_rate = 0
        context.level = UNKNOWN_LEVEL
        context.extradata = None
        context.thread_type = "AUTO"
        flags = self.av.codec.context.Flags
        context.flags = flags.interlaced_dct if first_frame.interlaced_frame else 0
        if container not in ("avi", "mpegts"):
            context.flags |= flags.global_header
        parameters = hdr.format_static_metadata(first_frame, context.name)
        if container == "avi":  # it stores frames in presentation order
            parameters.append("bframes=0")
        if first_frame.interlaced_frame and context.name.startswith("libx264"):
            parameters.append("bff=1" if FIRST_FIELDS.get(input_context.field_order) == "bottom" else "tff=1")
        context.options = _build_options(context.name, parameters, lossless, input_context.profile)
        if context.name == "libx265" and container in ("mp4", "mov"):
            context.codec_tag = "hvc1"  # the tag that Apple's players require
        context.open()
        return stream

    def _replace_pixels(self, frame: Any, packed_frame: Any) -> None:
        """Copy `packed_frame` into `frame`, because only a decoded frame can carry field flags and captions."""
        frame.make_writable()
        new_planes = _get_planes(self._convert_frame(packed_frame))
        if frame.color_range == FULL_RANGE and frame.format.name.startswith("yuv"):
            # In full range the scaler has an error of up to one level. A round trip of the old pixels measures it.
            packed_original = frame.reformat(format=packed_frame.format, interpolation=get_scaler_flags("POINT"))
            round_trip_planes = _get_planes(self._convert_frame(packed_original))
            bit_depth = get_bit_depth(frame.format)
            max_error = 2 ** (bit_depth - 8)
            for new_plane, plane, round_trip in zip(new_planes, _get_planes(frame), round_trip_planes, strict=True):
                error = (plane.astype(np.int32) - round_trip).clip(-max_error, max_error)
                new_plane[:] = (new_plane + error).clip(0, 2**bit_depth - 1)
        for plane, new_plane in zip(_get_planes(frame), new_planes, strict=True):
            plane[:] = new_plane

    def _convert_frame(self, frame: Any) -> Any:
        """Return `frame` in the size and pixel format of the output stream."""
        context = self.stream.codec_context
        if (frame.width, frame.height, frame.format.name) == (context.width, context.height, context.pix_fmt):
            return frame
        options = {"interpolation": get_scaler_flags("AREA")}
        if not context.format.is_rgb:
            options |= {"dst_colorspace": context.colorspace, "dst_color_range": context.color_range}
        return self.scaler.reformat(frame, context.width, context.height, context.pix_fmt, **options)

    def _mux_packets(self, packets: list[Any]) -> None:
        for encoded_packet in packets:
            duration, metadata = self.pending_frames.pop(encoded_packet.pts, (0, hdr.DynamicMetadata()))
            packet = encoded_packet
            if any(metadata):
                packet = self.av.Packet(metadata.prefix + bytes(encoded_packet) + metadata.suffix)
                for name in ("stream", "pts", "dts", "time_base", "is_keyframe"):
                    setattr(packet, name, getattr(encoded_packet, name))
            packet.duration = duration
            self.writer.mux(packet)


def _select_encoder(codec: str, container: str, pixel_format: Any, lossless: bool) -> str | None:
    """Return the encoder's name, or None for the default encoder of the input's `codec`."""
    is_preserved = container in PRESERVED_CODECS.get(codec, ())
    if is_preserved and codec == "prores":
        return "prores_ks"
    if is_preserved and not (codec == "h264" and lossless and _is_rgb(pixel_format)):
        return None
    if lossless and codec != "h264" and container in PRESERVED_CODECS["ffv1"]:
        return "ffv1"
    return "libx264rgb" if lossless and _is_rgb(pixel_format) else "libx264"


def _is_rgb(pixel_format: Any) -> bool:
    return pixel_format.is_rgb or pixel_format.has_palette


def _select_pixel_format(frame: Any, codec: Any) -> str:
    """Return the name of the pixel format closest to that of `frame` among those that `codec` encodes."""
    pixel_format = frame.format
    has_even_size = frame.width % 2 == frame.height % 2 == 0
    is_high_bit_depth = get_bit_depth(pixel_format) > 8
    alpha = "a" if has_alpha(pixel_format) else ""
    supported_names = {candidate.name for candidate in codec.video_formats if not candidate.name.startswith("nv")}
    # H.264 subsamples chroma only for even sizes.
    if pixel_format.name in supported_names and (has_even_size or codec.name != "libx264"):
        return pixel_format.name
    if codec.name == "libx264rgb":
        return "bgr0"
    if codec.name == "ffv1" and _is_rgb(pixel_format):
        return f"gbr{alpha}p16le" if is_high_bit_depth else f"bgr{alpha or 0}"
    if codec.name == "ffv1" and len(pixel_format.components) == 1:
        return "gray16le" if is_high_bit_depth else "gray"
    if codec.name == "prores_ks":
        return f"yuv{alpha}444p10le"
    subsampling = "444"
    if has_even_size and pixel_format.chroma_width(2) == 1:
        subsampling = "420" if pixel_format.chroma_height(2) == 1 else "422"
    return f"yuv{subsampling}p10le" if is_high_bit_depth else f"yuv{subsampling}p"


def _build_options(encoder_name: str, parameters: list[str], lossless: bool, profile: str | None) -> dict[str, str]:
    if encoder_name == "libx265":
        x265_parameters = ["log-level=none", *parameters, f"lossless={int(lossless)}"]
        return {"crf": "16", "preset": "superfast", "x265-params": ":".join(x265_parameters)}
    if encoder_name.startswith("libx264"):
        rate_control = {"qp": "0"} if lossless else {"crf": "16"}
        return rate_control | {"preset": "veryfast", "x264-params": ":".join(parameters)}
    if encoder_name == "prores_ks":
        return {"profile": PRORES_PROFILES.get(profile or "", "auto")}
    return {}


def _get_planes(frame: Any) -> list[Array]:
    """Return a view of each plane of `frame`, without its row padding."""
    dtype = np.dtype(np.uint16 if get_bit_depth(frame.format) > 8 else np.uint8)
    is_packed = len(frame.planes) == 1
    channel_count = frame.format.padded_bits_per_pixel // (8 * dtype.itemsize) if is_packed else 1
    return [
        np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width * channel_count]
        for plane in frame.planes
    ]
