"""Adding the tracks that are copied unchanged to a video's output."""

from typing import Any

from fdd.media.matroska import find_wave_format
from fdd.media.video_file import VideoFile, is_cover_art

# FFmpeg's MPEG-TS muxer accepts any codec, and writes any not listed here as private data that no player decodes.
MPEGTS_CODECS = {"aac", "aac_latm", "ac3", "dts", "eac3", "mp2", "mp3", "opus", "truehd"}
MPEGTS_CODECS |= {"h264", "hevc", "mpeg2video", "mpeg4", "dvb_subtitle", "dvb_teletext", "klv", "timed_id3"}


def add_copied_track(writer: Any, stream: Any, video: VideoFile) -> Any:
    """Add a track for the unchanged packets of `stream` to `writer`. Returns None if its container cannot hold them."""
    container = writer.format.name
    if is_cover_art(stream) and container == "matroska":
        with video.open() as (reader, _):
            image = bytes(next(reader.demux(stream.index)))
        image_type = "png" if stream.name == "png" else "jpeg"
        return writer.add_attachment(f"cover.{image_type}", f"image/{image_type}", image)
    if is_cover_art(stream) and container != "mp4":
        return None
    if container == "mpegts":
        is_supported = _get_codec_name(stream) in MPEGTS_CODECS
    else:
        is_supported = stream.codec_context is not None
        is_supported |= (stream.type, container) == ("attachment", "matroska")
        is_supported |= (stream.name, container) == ("bin_data", "mp4")
    try:
        return writer.add_stream_from_template(stream, opaque=True) if is_supported else None
    except ValueError:
        return _add_acm_track(writer, stream, video) if (stream.type, container) == ("audio", "matroska") else None


def describe_track(stream: Any) -> str:
    """Return the name of `stream` in a list of losses."""
    codec = f", {_get_codec_name(stream)}" if stream.type == "audio" else ""
    return f"track {stream.index} ({stream.type}{codec})"


def _add_acm_track(writer: Any, stream: Any, video: VideoFile) -> Any:
    """Add a track that `matroska.relabel_acm_tracks` completes after muxing."""
    if (wave_format := find_wave_format(video.path, stream)) is None:
        return None
    track = writer.add_stream("pcm_u8", stream.codec_context.sample_rate, layout=stream.codec_context.layout)
    track.codec_context.extradata = wave_format
    return track


def _get_codec_name(stream: Any) -> str:
    return stream.codec_context.codec.canonical_name if stream.codec_context else stream.name
