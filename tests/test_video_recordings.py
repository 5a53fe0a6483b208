"""Video from cameras and editors: corrupt, misnamed, indexed by file offset, or lossless."""

import struct

import av
import numpy as np
import pytest
from conftest import add_noise, compute_psnr
from test_video import (
    add_audio_track,
    decode_video,
    flip_frames,
    get_planes,
    read_other_tracks,
    read_rgb_frames,
    write_video,
)

from fdd.errors import MediaError
from fdd.media.boxes import Box, find_payload, parse_boxes, serialize_boxes
from fdd.media.matroska import relabel_acm_tracks
from fdd.media.video import CONTAINERS, rewrite_video

pytestmark = pytest.mark.usefixtures("fake_backend")

DENOISE_OPTIONS = ("--family", "noise")


@pytest.fixture(scope="module")
def frames(clean_image):
    return [add_noise(clean_image[::2, ::2][:48, :64], seed=seed) for seed in range(8)]


def flip_video(input_path, output_path, allow_loss=False):
    """Rewrite a video with its frames flipped vertically, and return the losses."""
    container = CONTAINERS[output_path.suffix]
    return rewrite_video(input_path, output_path, container, flip_frames, allow_loss)


def list_packets(path, stream_type="video"):
    with av.open(path) as reader:
        return [packet for packet in reader.demux(**{stream_type: 0}) if packet.size]


def read_samples(path):
    """Return the frames' planes as stored, except that all RGB layouts become rgb24."""
    frames = decode_video(path)
    if frames[0].format.is_rgb:
        return read_rgb_frames(path)
    return np.concatenate([plane for frame in frames for plane in get_planes(frame)], axis=None)


def zero_bytes(path, start, end):
    content = bytearray(path.read_bytes())
    content[start:end] = bytes(len(content[start:end]))
    path.write_bytes(content)


@pytest.mark.parametrize("is_tail", [True, False])
@pytest.mark.parametrize(
    ("suffix", "codec", "muxer_options"),
    [
        (".mkv", "libx264", None),
        (".mkv", "libx264", {"live": "1"}),
        (".avi", "mpeg4", None),
        (".ts", "libx264", None),
        (".mp4", "libx264", {"movflags": "faststart"}),
        (".mp4", "libx265", {"movflags": "faststart"}),
        (".mp4", "mpeg4", {"movflags": "faststart"}),
        (".mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
    ],
)
def test_zeroed_video_requires_allow_loss(run_fdd, tmp_path, frames, suffix, codec, muxer_options, is_tail):
    input_path = write_video(tmp_path / f"in{suffix}", frames, codec, options={"g": "1"}, muxer_options=muxer_options)
    offsets = [packet.pos for packet in list_packets(input_path)]
    output_path = tmp_path / f"out{suffix}"
    zero_bytes(input_path, offsets[4] - 20, None if is_tail else offsets[6] - 20)
    status, output = run_fdd("restore", input_path, "-o", output_path, "--method", "none")
    assert (status, output_path.exists()) == (1, False)
    assert "video is corrupt" in output
    assert flip_video(input_path, output_path, allow_loss=True)
    assert 3 <= len(decode_video(output_path)) < 8


@pytest.mark.parametrize("packet_index", [0, 3, 7])
def test_allow_loss_skips_only_the_undecodable_packet(run_fdd, tmp_path, frames, packet_index):
    input_path = write_video(tmp_path / "in.mp4", frames, options={"g": "1"})
    output_path = tmp_path / "out.mp4"
    content = bytearray(input_path.read_bytes())
    expected_times = [frame.time for frame in decode_video(input_path)]
    struct.pack_into(">I", content, list_packets(input_path)[packet_index].pos, 2**31 - 1)
    input_path.write_bytes(content)
    assert "pass --allow-loss" in run_fdd("restore", input_path, "-o", output_path, *DENOISE_OPTIONS)[1]
    assert (
        "undecodable video packets (1)"
        in run_fdd("restore", input_path, "-o", output_path, *DENOISE_OPTIONS, "--allow-loss")[1]
    )
    del expected_times[packet_index]
    assert [frame.time for frame in decode_video(output_path)] == pytest.approx(expected_times, abs=1e-3)


@pytest.mark.parametrize(("height", "pixel_format"), [(32, "yuv420p"), (48, "yuv420p10le")])
def test_geometry_change_requires_allow_loss(tmp_path, frames, height, pixel_format):
    first = write_video(tmp_path / "first.h264", frames[:3])
    second = write_video(tmp_path / "second.h264", [frame[:height] for frame in frames[:3]], pix_fmt=pixel_format)
    input_path, output_path = tmp_path / "in.h264", tmp_path / "out.mkv"
    input_path.write_bytes(first.read_bytes() + second.read_bytes())
    with pytest.raises(MediaError, match=f"from 64x48 yuv420p to 64x{height} {pixel_format}"):
        flip_video(input_path, output_path)
    assert len(flip_video(input_path, output_path, allow_loss=True)) == 1
    assert read_rgb_frames(output_path).shape == (6, 48, 64, 3)


@pytest.mark.parametrize("codec", ["pcm_alaw", "pcm_mulaw"])
def test_g711_audio_is_copied_to_matroska(tmp_path, frames, codec):
    input_path = write_video(tmp_path / "in.mov", frames, add_streams=lambda writer, _: add_audio_track(writer, codec))
    expected_audio = b"".join(map(bytes, list_packets(input_path, "audio")))
    for output_path in (tmp_path / "first.mkv", tmp_path / "second.mkv"):
        assert not flip_video(input_path, output_path)
        assert read_other_tracks(output_path)[0] == [("audio", codec)]
        assert b"".join(map(bytes, list_packets(output_path, "audio"))) == expected_audio
        input_path = output_path
    with pytest.raises(MediaError, match=rf"track 1 \(audio, {codec}\).*or name the output \.mkv"):
        flip_video(input_path, tmp_path / "out.ts")


def test_any_acm_audio_in_matroska_is_copied(tmp_path, frames):
    def add_g726_track(writer, _):
        track = writer.add_stream("pcm_u8", 8000, layout="mono")
        track.codec_context.extradata = struct.pack("<HHIIHHH", 0x45, 1, 8000, 4000, 1, 4, 0)
        packet = av.Packet(bytes(range(160)))
        packet.stream = track
        packet.pts = packet.dts = 0
        return [packet]

    input_path = write_video(
        tmp_path / "in.mkv", frames, add_streams=add_g726_track, muxer_options={"write_crc32": "0"}
    )
    relabel_acm_tracks(input_path)
    assert not flip_video(input_path, tmp_path / "out.mkv")
    assert read_other_tracks(tmp_path / "out.mkv") == read_other_tracks(input_path)
    assert read_other_tracks(input_path)[0] == [("audio", "g726")]


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [(".ts", "libx264"), (".mpg", "libx264"), (".mpg", "mpeg2video"), (".h264", "libx264"), (".hevc", "libx265")],
)
def test_misnamed_video_is_restored(run_fdd, tmp_path, frames, suffix, codec):
    input_path = write_video(tmp_path / f"in{suffix}", frames, codec).rename(tmp_path / "in.mp4")
    assert "1 restored" in run_fdd("restore", input_path, "-o", tmp_path / "out.mp4", *DENOISE_OPTIONS)[1]
    assert parse_boxes((tmp_path / "out.mp4").read_bytes())[0].type == b"ftyp"
    assert [frame.time for frame in decode_video(tmp_path / "out.mp4")] == pytest.approx(np.arange(8) / 25, abs=1e-3)


@pytest.mark.parametrize(
    ("input_suffix", "output_suffix", "codec"),
    [(".ts", ".ts", "libx264"), (".m2t", ".mp4", "libx264"), (".ts", ".mts", "libx265"), (".ts", ".mkv", "libx265")],
)
def test_transport_stream_keeps_frames_and_audio(tmp_path, frames, input_suffix, output_suffix, codec):
    input_path = write_video(
        tmp_path / f"in{input_suffix}", frames, codec, add_streams=lambda writer, _: add_audio_track(writer)
    )
    output_path = tmp_path / f"out{output_suffix}"
    assert not flip_video(input_path, output_path)
    assert compute_psnr(read_rgb_frames(output_path)[:, ::-1], read_rgb_frames(input_path)) > 22
    with av.open(input_path) as input_reader, av.open(output_path) as output_reader:
        assert output_reader.streams.video[0].name == input_reader.streams.video[0].name
        expected, actual = (
            np.hstack([frame.to_ndarray() for frame in reader.decode(audio=0)])
            for reader in (input_reader, output_reader)
        )
    assert np.array_equal(actual[:, -4000:], expected[:, -4000:])


def test_transport_stream_may_start_between_keyframes(run_fdd, tmp_path, frames):
    input_path = write_video(tmp_path / "in.ts", frames, options={"g": "4", "bf": "0", "sc_threshold": "0"})
    input_path.write_bytes(input_path.read_bytes()[list_packets(input_path)[1].pos + 7 :])
    assert "1 restored" in run_fdd("restore", input_path, "-o", tmp_path / "out", *DENOISE_OPTIONS)[1]
    assert len(decode_video(tmp_path / "out/in.ts")) == 4


def test_timestamp_reset_error_suggests_remuxing(tmp_path, frames):
    input_path = write_video(tmp_path / "in.ts", frames, add_streams=lambda writer, _: add_audio_track(writer))
    input_path.write_bytes(input_path.read_bytes() * 2)
    with pytest.raises(MediaError, match=r"track 1 \(audio, aac\) jump back .* remux it"):
        flip_video(input_path, tmp_path / "out.mkv")


def test_input_only_container_error_suggests_another_suffix(run_fdd, tmp_path, frames):
    input_path = write_video(tmp_path / "in.h264", frames)
    assert "with -o NAME.mkv" in run_fdd("restore", input_path, "-o", tmp_path / "out", *DENOISE_OPTIONS)[1]
    assert "1 restored" in run_fdd("restore", input_path, "-o", tmp_path / "out.mkv", *DENOISE_OPTIONS)[1]


def test_unsupported_container_error_suggests_remuxing(run_fdd, tmp_path, frames):
    input_path = write_video(tmp_path / "in.nut", frames).rename(tmp_path / "in.mp4")
    assert "remux it with: ffmpeg" in run_fdd("restore", input_path, "-o", tmp_path / "out.mp4")[1]


@pytest.mark.parametrize("records_are_top_level", [False, True])
@pytest.mark.parametrize(("index_type", "parent"), [(b"gps ", None), (b"gps ", b"moov"), (b"IDX0", b"moov")])
def test_absolute_file_offsets_stay_valid(tmp_path, frames, index_type, parent, records_are_top_level):
    input_path = write_video(tmp_path / "in.mp4", frames, add_streams=lambda writer, _: add_audio_track(writer))
    *header, media, movie = parse_boxes(input_path.read_bytes())
    records = [Box(b"free", b"GPS record %d" % index) for index in range(3)]
    data = [media, *records] if records_are_top_level else [Box(b"mdat", media.payload + serialize_boxes(records))]
    content = serialize_boxes([*header, *data])
    offsets = [content.index(serialize_boxes([record])) for record in records]
    index = serialize_boxes([Box(index_type, struct.pack(">3I", *offsets))])
    content += serialize_boxes([Box(b"moov", movie.payload + index)]) if parent else serialize_boxes([movie]) + index
    input_path.write_bytes(content + b"\xff" * 12 + b"trailer")
    output_path = tmp_path / "out.mp4"
    assert not flip_video(input_path, output_path)
    result = output_path.read_bytes()
    actual_offsets = struct.unpack(">3I", find_payload(result, *filter(None, [parent, index_type])))
    assert [parse_boxes(result[offset:])[0] for offset in actual_offsets] == records
    assert result.endswith(b"trailer")
    assert read_other_tracks(output_path) == read_other_tracks(input_path)
    assert compute_psnr(read_rgb_frames(output_path)[:, ::-1], read_rgb_frames(input_path)) > 22
    if index_type == b"gps ":
        with pytest.raises(MediaError, match="the GPS records"):
            flip_video(input_path, tmp_path / "out.mkv")


@pytest.mark.parametrize(
    ("codec", "pixel_format", "options", "input_suffix", "output_suffix", "expected_codec"),
    [
        ("libx264", "yuv420p", {"crf": "0"}, ".mkv", ".mkv", "h264"),
        ("libx264", "yuv422p10le", {"qp": "0", "crf": "-1"}, ".mp4", ".mp4", "h264"),
        ("libx264rgb", "rgb24", {"qp": "0"}, ".mp4", ".mp4", "h264"),
        ("libx265", "yuv420p", {"x265-params": "log-level=none:lossless=1"}, ".mp4", ".mp4", "hevc"),
        ("libx265", "yuv420p", {"x265-params": "log-level=none:lossless=1"}, ".ts", ".mkv", "hevc"),
        ("libvpx-vp9", "yuv420p", {"lossless": "1"}, ".mkv", ".mkv", "ffv1"),
        ("huffyuv", "yuv422p", {}, ".avi", ".avi", "ffv1"),
        ("rawvideo", "bgr24", {}, ".avi", ".mkv", "ffv1"),
        ("png", "rgb24", {}, ".mov", ".mov", "h264"),
        ("ffv1", "yuv420p", {}, ".mkv", ".mp4", "h264"),
    ],
)
def test_lossless_video_stays_lossless(
    tmp_path, frames, codec, pixel_format, options, input_suffix, output_suffix, expected_codec
):
    input_path = write_video(tmp_path / f"in{input_suffix}", frames[:2], codec, options=options, pix_fmt=pixel_format)
    output_path = tmp_path / f"out{output_suffix}"
    assert not rewrite_video(input_path, output_path, CONTAINERS[output_suffix], lambda inputs: inputs)
    assert np.array_equal(read_samples(output_path), read_samples(input_path))
    with av.open(output_path) as reader:
        assert reader.streams.video[0].name == expected_codec
    assert not flip_video(input_path, output_path)
    assert compute_psnr(read_rgb_frames(output_path)[:, ::-1], read_rgb_frames(input_path)) > (
        25 if pixel_format.startswith("yuv") else 100
    )


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9"])
def test_lossy_video_stays_lossy(tmp_path, frames, codec):
    input_path = write_video(tmp_path / "in.mkv", frames[:2], codec)
    output_path = tmp_path / "out.mkv"
    rewrite_video(input_path, output_path, "matroska", lambda inputs: inputs)
    assert not np.array_equal(read_rgb_frames(output_path), read_rgb_frames(input_path))


@pytest.mark.parametrize(("profile", "pixel_format"), [("hq", "yuv422p10le"), ("4444", "yuva444p10le")])
def test_prores_keeps_its_profile(tmp_path, frames, profile, pixel_format):
    input_path = write_video(
        tmp_path / "in.mov", frames[:2], "prores_ks", options={"profile": profile}, pix_fmt=pixel_format
    )
    output_path = tmp_path / "out.mov"
    assert not flip_video(input_path, output_path)
    with av.open(input_path) as input_reader, av.open(output_path) as output_reader:
        expected, actual = (reader.streams.video[0].codec_context for reader in (input_reader, output_reader))
        assert (actual.name, actual.codec_tag, actual.pix_fmt) == ("prores", expected.codec_tag, expected.pix_fmt)
    assert compute_psnr(read_rgb_frames(output_path)[:, ::-1], read_rgb_frames(input_path)) > 30
    with pytest.raises(MediaError, match="the intermediate codec prores"):
        flip_video(input_path, tmp_path / "out.mp4")
