"""Video containers, codecs and metadata, through `fdd restore` and `rewrite_video`."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import Interpolation
from conftest import add_noise, compute_psnr
from full_disk import simulate_full_disk

from fdd import Restorer
from fdd.media.boxes import Box, find_payload, parse_boxes, replace_payload, serialize_boxes
from fdd.media.encoder import FULL_RANGE, LIMITED_RANGE
from fdd.media.video import rewrite_video

pytestmark = pytest.mark.usefixtures("fake_backend")

DENOISE_OPTIONS = ("--family", "noise")
CODEC_OPTIONS = {"libx264": {"crf": "5"}, "libx265": {"x265-params": "log-level=none:crf=5"}}
ACCURATE_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
DOLBY_VISION_BOX = Box(b"dvvC", b"\1\0\x10\x25\x40".ljust(24, b"\0"))  # profile 8.4
HDR10_PARAMETERS = (
    ":master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50):max-cll=1000,400"
)


@pytest.fixture(scope="module")
def clean_frame(clean_image):
    return np.ascontiguousarray(clean_image[::2, ::2][:64, :96])


@pytest.fixture(scope="module")
def frames(clean_frame):
    return [add_noise(clean_frame, seed=seed) for seed in range(4)]


def write_video(
    path, frames, codec="libx264", times=None, add_streams=None, options=None, muxer_options=None, **properties
):
    """Encode `frames` at `times`, in 25ths of a second. `properties` are set on the codec context.

    `add_streams(writer, video_stream)` may add streams, and return their packets.
    """
    with av.open(path, "w", container_options=muxer_options) as writer:
        stream = writer.add_stream(codec, 25, CODEC_OPTIONS.get(codec, {}) | (options or {}))
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.bit_rate = 10**8 if codec == "mpeg4" else 0
        for name, value in properties.items():
            setattr(context, name, value)
        other_packets = add_streams(writer, stream) if add_streams else None
        for pixels, time in zip(frames, times or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(pixels), "rgb24" if pixels.ndim == 3 else context.pix_fmt
            )
            if pixels.ndim == 3:
                frame = frame.reformat(
                    format=context.pix_fmt, dst_colorspace=context.colorspace, dst_color_range=context.color_range
                )
            frame.pts, frame.time_base = time, Fraction(1, 25)
            writer.mux(stream.encode(frame))
        writer.mux([*stream.encode(None), *(other_packets or [])])
    return path


def add_audio_track(writer, codec="aac"):
    stream = writer.add_stream(codec, 16000, layout="mono")
    frame = av.AudioFrame.from_ndarray((9000 * np.sin(np.arange(8000) / 9)).astype(np.int16)[None], "s16", "mono")
    frame.sample_rate, frame.pts = 16000, 0
    return [*stream.encode(frame), *stream.encode(None)]


def add_data_track(writer):
    stream = writer.add_data_stream("bin_data")
    stream.time_base = Fraction(1, 25)
    packets = [av.Packet(b"gyro %d" % index) for index in range(4)]
    for index, packet in enumerate(packets):
        packet.stream, packet.time_base = stream, Fraction(1, 25)
        packet.pts = packet.dts = index
        packet.duration = 1
    return packets


def decode_video(path):
    with av.open(path) as reader:
        return list(reader.decode(video=0))


def read_rgb_frames(path):
    return np.stack([frame.to_ndarray(format="rgb24", interpolation=ACCURATE_SCALING) for frame in decode_video(path)])


def get_planes(frame):
    """Return each plane of `frame`, without its row padding."""
    dtype = np.uint8 if frame.format.components[0].bits == 8 else np.uint16
    return [np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width] for plane in frame.planes]


def compute_plane_means(path):
    """Return the mean of each plane over all frames, on an 8-bit scale."""
    frames = decode_video(path)
    means = np.mean([[plane.mean() for plane in get_planes(frame)] for frame in frames], axis=0)
    return means / 2 ** (frames[0].format.components[0].bits - 8)


def read_other_tracks(path):
    """Return (type, codec) for each stream after the first, and (index, seconds, content) for their packets."""
    with av.open(path) as reader:
        packets = [
            (packet.stream.index, float(packet.pts * packet.time_base), bytes(packet))
            for packet in reader.demux()
            if packet.size and packet.stream.index
        ]
        return [(stream.type, stream.name) for stream in reader.streams][1:], sorted(packets)


def denoise_pixels(pixels):
    """Return the result that `DENOISE_OPTIONS` gives for an array, without any file format."""
    return Restorer(families="noise", device="cpu")(pixels)


def flip_frames(frames):
    return (pixels[::-1] for pixels in frames)


@pytest.mark.parametrize(
    ("suffix", "rotation", "width"), [(".mp4", 90, 96), (".mkv", 0, 95), (".mov", -90, 96), (".avi", 0, 96)]
)
def test_restore_preserves_timestamps_rotation_and_audio(run_fdd, tmp_path, clean_frame, suffix, rotation, width):
    def add_streams(writer, stream):
        if rotation:
            stream.set_display_rotation(rotation)
        return add_audio_track(writer, "pcm_s16le" if suffix == ".avi" else "aac")

    def read_times_and_rotations(path):
        return [
            ((frame.dts if suffix == ".avi" else frame.pts) * frame.time_base, frame.rotation)
            for frame in decode_video(path)
        ]

    clean_frame = clean_frame[:, :width]
    input_path, output_path = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    times = [0, 1, 2, 4, 5, 9, 10, 11]
    codec = "mpeg4" if suffix == ".avi" else "libx264"
    pixel_format = "yuv444p" if width % 2 else "yuv420p"
    write_video(
        input_path,
        [add_noise(clean_frame, seed=time) for time in times],
        codec,
        times,
        add_streams,
        pix_fmt=pixel_format,
    )
    assert "1 restored" in run_fdd("restore", input_path, "-o", output_path, *DENOISE_OPTIONS)[1]
    original, restored = read_times_and_rotations(input_path), read_times_and_rotations(output_path)
    assert restored == original
    assert (len(restored), restored[0][1]) == (len(times), rotation)
    assert read_other_tracks(output_path) == read_other_tracks(input_path)
    assert compute_psnr(read_rgb_frames(output_path)[-1], denoise_pixels(read_rgb_frames(input_path)[-1])) > 27
    assert "1 up to date" in run_fdd("restore", input_path, "-o", output_path, *DENOISE_OPTIONS)[1]


def test_unchanged_video_is_copied(run_fdd, tmp_path, frames):
    input_path = write_video(tmp_path / "in.mp4", frames)
    assert "1 unchanged" in run_fdd("restore", input_path, "-o", tmp_path / "out.mp4", "--threshold", 1)[1]
    assert (tmp_path / "out.mp4").read_bytes() == input_path.read_bytes()


def test_frames_before_the_first_change_are_written_too(tmp_path, frames):
    def flip_last_frame(inputs):
        return (pixels[::-1] if index == 3 else pixels for index, pixels in enumerate(inputs))

    input_path = write_video(tmp_path / "in.mp4", frames)
    rewrite_video(input_path, tmp_path / "out.mp4", "mp4", flip_last_frame, if_changed=True)
    assert (
        compute_psnr(
            read_rgb_frames(tmp_path / "out.mp4"), np.stack(list(flip_last_frame(read_rgb_frames(input_path))))
        )
        > 27
    )


@pytest.mark.parametrize(
    ("pixel_format", "colorspace", "color_range"),
    [
        ("yuv420p", 2, 0),
        ("yuv420p", 1, 1),
        ("yuv420p", 6, 2),
        ("yuv422p10le", 9, 1),
        ("yuv420p10le", 1, 2),
        ("gray", 2, 2),
    ],
)
def test_rgb_round_trip_preserves_plane_means(tmp_path, clean_frame, pixel_format, colorspace, color_range):
    input_path = write_video(
        tmp_path / "in.mp4",
        [clean_frame // 2 + 64] * 2,
        pix_fmt=pixel_format,
        colorspace=colorspace,
        color_range=color_range,
    )
    rewrite_video(input_path, tmp_path / "out.mp4", "mp4", flip_frames)
    assert compute_plane_means(tmp_path / "out.mp4") == pytest.approx(compute_plane_means(input_path), abs=0.25)
    assert compute_psnr(read_rgb_frames(tmp_path / "out.mp4")[:, ::-1], read_rgb_frames(input_path)) > 32
    (original, _), (restored, _) = decode_video(input_path), decode_video(tmp_path / "out.mp4")
    assert (restored.format.name, restored.colorspace, restored.color_range) == (
        original.format.name,
        original.colorspace,
        original.color_range,
    )


@pytest.mark.parametrize(
    ("codec", "pixel_format"),
    [("ffv1", "bgr0"), ("rawvideo", "bgr24"), ("mjpeg", "yuvj422p"), ("libvpx-vp9", "yuv420p")],
)
def test_other_codecs_preserve_colors(tmp_path, clean_frame, codec, pixel_format):
    color_range = LIMITED_RANGE if codec == "libvpx-vp9" else FULL_RANGE
    input_path = write_video(
        tmp_path / "in.avi", [clean_frame] * 2, codec, pix_fmt=pixel_format, color_range=color_range
    )
    rewrite_video(input_path, tmp_path / "out.mkv", "matroska", flip_frames)
    assert compute_psnr(read_rgb_frames(tmp_path / "out.mkv")[:, ::-1], read_rgb_frames(input_path)) > 30


def test_twelve_bit_lossless_video_keeps_its_white_level(run_fdd, tmp_path, frames):
    input_path = write_video(
        tmp_path / "in.mkv", [frame[..., 1] * np.uint16(16) for frame in frames], "ffv1", pix_fmt="gray16le"
    )
    assert "1 restored" in run_fdd("restore", input_path, "-o", tmp_path / "out.mkv", *DENOISE_OPTIONS)[1]
    original, restored = (
        np.stack([frame.to_ndarray() for frame in decode_video(path)]) for path in (input_path, tmp_path / "out.mkv")
    )
    assert restored.max() <= 4095
    assert restored.std(0).mean() < original.std(0).mean() / 2
    assert (
        "would lose: more than 10 bits"
        in run_fdd("restore", input_path, "-o", tmp_path / "out.mp4", *DENOISE_OPTIONS)[1]
    )


@pytest.mark.parametrize(
    ("codec", "pixel_format", "label_step"), [("ffv1", "gray", 1), ("ffv1", "gray16le", 900), ("libx264", "gray", 40)]
)
def test_label_video_is_copied_and_fade_from_black_is_restored(
    run_fdd, tmp_path, frames, codec, pixel_format, label_step
):
    labels = label_step * np.random.default_rng(0).integers(0, 6, (4, 4, 6)).repeat(16, 1).repeat(16, 2)
    labels[0] = 0
    input_path = write_video(
        tmp_path / "in.mkv", list(labels.astype("u2" if label_step > 255 else "u1")), codec, pix_fmt=pixel_format
    )
    assert "1 copied as data" in run_fdd("restore", input_path, "-o", tmp_path / "out.mkv", *DENOISE_OPTIONS)[1]
    assert (tmp_path / "out.mkv").read_bytes() == input_path.read_bytes()
    assert "keep its container" in run_fdd("restore", input_path, "-o", tmp_path / "out.mp4", *DENOISE_OPTIONS)[1]
    fade_path = write_video(tmp_path / "masks.mkv", [0 * frames[0], *frames])
    assert "1 restored" in run_fdd("restore", fade_path, "-o", tmp_path / "fade.mkv", *DENOISE_OPTIONS)[1]


@pytest.mark.parametrize(("codec", "suffix"), [("libx264", ".mp4"), ("libx264", ".mkv"), ("mpeg4", ".mkv")])
def test_restore_preserves_flip_and_sample_aspect_ratio(run_fdd, tmp_path, frames, codec, suffix):
    input_path, output_path = tmp_path / "in.mp4", tmp_path / f"out{suffix}"
    write_video(
        input_path,
        frames,
        codec,
        add_streams=lambda _, stream: stream.set_display_rotation(0, hflip=True),
        sample_aspect_ratio=Fraction(4, 3),
    )
    assert "1 restored" in run_fdd("restore", input_path, "-o", output_path, *DENOISE_OPTIONS)[1]
    assert len({bytes(decode_video(path)[0].side_data["DISPLAYMATRIX"]) for path in (input_path, output_path)}) == 1
    with av.open(output_path) as reader:
        assert reader.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


@pytest.mark.parametrize("field_order", ["tff", "bff"])
def test_interlaced_fields_are_restored_separately_and_keep_their_order(run_fdd, tmp_path, clean_frame, field_order):
    def read_field_order(path):
        with av.open(path) as reader:
            return reader.streams.video[0].codec_context.field_order, next(reader.decode(video=0)).interlaced_frame

    interlaced = clean_frame.copy()
    input_path, output_path = tmp_path / "in.mp4", tmp_path / "out.mp4"
    interlaced[1::2] = np.roll(clean_frame, 9, 1)[1::2]
    write_video(input_path, [add_noise(interlaced)], options={"flags": "+ildct", "x264-params": f"{field_order}=1"})
    assert "1 restored" in run_fdd("restore", input_path, "-o", output_path, *DENOISE_OPTIONS)[1]
    assert read_field_order(output_path) == read_field_order(input_path) == ({"tff": 2, "bff": 3}[field_order], True)
    (input_frame,), (output_frame,) = read_rgb_frames(input_path), read_rgb_frames(output_path)
    for field in (np.s_[::2], np.s_[1::2]):
        assert compute_psnr(output_frame[field], denoise_pixels(input_frame[field])) > 27


@pytest.mark.parametrize(("transfer", "suffix"), [(16, ".mp4"), (18, ".mkv")])
def test_hdr_keeps_its_metadata_and_its_brightness(run_fdd, tmp_path, clean_frame, transfer, suffix):
    input_path, output_path = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    options = {"x265-params": CODEC_OPTIONS["libx265"]["x265-params"] + HDR10_PARAMETERS}
    write_video(
        input_path,
        [clean_frame // 3] * 2,
        "libx265",
        options=options,
        pix_fmt="yuv420p10le",
        color_trc=transfer,
        color_primaries=9,
        colorspace=9,
    )
    assert "1 restored" in run_fdd("restore", input_path, "-o", output_path, "--family", "light")[1]
    (original, _), (restored, _) = decode_video(input_path), decode_video(output_path)
    assert (restored.color_trc, restored.color_primaries, restored.format.name) == (transfer, 9, "yuv420p10le")
    for key in ("MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL"):
        assert bytes(restored.side_data[key]) == bytes(original.side_data[key])
    assert compute_plane_means(output_path) == pytest.approx(compute_plane_means(input_path), abs=0.5)
    assert compute_psnr(read_rgb_frames(output_path), read_rgb_frames(input_path)) > 33


def add_phone_metadata(path):
    """Add Dolby Vision, vendor metadata, and a sample description for the data track that FFmpeg cannot write."""
    descriptions_path = (b"mdia", b"minf", b"stbl", b"stsd")
    header, video_track, *other_boxes = parse_boxes(find_payload(path.read_bytes(), b"moov"))
    descriptions = find_payload(video_track.payload, *descriptions_path)
    ((codec, entry),) = parse_boxes(descriptions[8:])
    descriptions = descriptions[:8] + serialize_boxes([Box(codec, entry + serialize_boxes([DOLBY_VISION_BOX]))])
    video_track = Box(b"trak", replace_payload(video_track.payload, descriptions_path, descriptions))
    intermediate_path = path.with_name("intermediate.mp4")
    intermediate_path.write_bytes(
        replace_payload(path.read_bytes(), (b"moov",), serialize_boxes([header, video_track, *other_boxes]))
    )
    with (
        av.open(intermediate_path) as reader,
        av.open(
            path, "w", "mp4", container_options={"movflags": "faststart+use_metadata_tags", "strict": "unofficial"}
        ) as writer,
    ):
        writer.metadata["com.apple.quicktime.make"] = "Maker"
        output_streams = [writer.add_stream_from_template(stream, opaque=True) for stream in reader.streams]
        for packet in (packet for packet in reader.demux() if packet.size):
            content = bytes(packet)
            if packet.stream.type == "video":  # a Dolby Vision NAL unit that differs for each frame
                content += struct.pack(">IHBq", 12, 62 << 9 | 1, 25, ~packet.pts) + b"\x80"
            output_packet = av.Packet(content)
            output_packet.stream = output_streams[packet.stream.index]
            for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
                setattr(output_packet, name, getattr(packet, name))
            writer.mux(output_packet)
    path.write_bytes(
        path.read_bytes().replace(b"gpmd", b"mebx") + serialize_boxes([Box(b"uuid", b"vendor-specific data")])
    )


@pytest.mark.parametrize("suffix", [".mov", ".mp4"])
def test_phone_video_keeps_dolby_vision_motion_data_and_tags(run_fdd, tmp_path, frames, suffix):
    input_path, output_path = tmp_path / "in.mp4", tmp_path / f"out{suffix}"
    write_video(
        input_path,
        frames,
        "libx265",
        add_streams=lambda writer, _: [*add_audio_track(writer), *add_data_track(writer)],
        pix_fmt="yuv420p10le",
        color_trc=18,
    )
    add_phone_metadata(input_path)
    assert "1 restored" in run_fdd("restore", input_path, "-o", output_path, *DENOISE_OPTIONS)[1]
    assert read_other_tracks(output_path) == read_other_tracks(input_path)
    original, restored = (
        [(frame.time, bytes(frame.side_data["DOVI_RPU_BUFFER"])) for frame in decode_video(path)]
        for path in (input_path, output_path)
    )
    assert restored == original
    assert read_rgb_frames(output_path).std(0).mean() < read_rgb_frames(input_path).std(0).mean() / 1.5
    content = output_path.read_bytes()
    assert content[8:12] == (b"qt  " if suffix == ".mov" else b"isom")
    assert b"mebx" in content
    assert serialize_boxes([DOLBY_VISION_BOX]) in content
    assert find_payload(content, b"moov", b"udta") == find_payload(input_path.read_bytes(), b"moov", b"udta") != b""
    assert parse_boxes(content)[-1] == Box(b"uuid", b"vendor-specific data")
    assert len(content) < input_path.stat().st_size  # the original video samples are removed
    assert (
        "would lose: track 2 (data)" in run_fdd("restore", input_path, "-o", tmp_path / "out.mkv", *DENOISE_OPTIONS)[1]
    )
    assert "omitted:" in run_fdd("restore", input_path, "-o", tmp_path / "out.mkv", *DENOISE_OPTIONS, "--allow-loss")[1]


@pytest.mark.parametrize(
    ("input_suffix", "output_suffix"), [(".mkv", ".mkv"), (".mp4", ".mp4"), (".mp4", ".mkv"), (".mkv", ".mp4")]
)
def test_restore_preserves_chapters_fonts_and_other_video_streams(
    run_fdd, tmp_path, frames, input_suffix, output_suffix
):
    def add_streams(writer, _):
        chapter = {"id": 1, "start": 0, "end": 2, "time_base": Fraction(1, 25), "metadata": {"title": "One"}}
        writer.set_chapters([chapter])
        writer.metadata["title"] = "Cup"
        second_stream = writer.add_stream("mpeg4", 25, width=96, height=64)
        if input_suffix == output_suffix == ".mkv":
            writer.add_attachment("wedge.ttf", "font/ttf", b"glyphs")
        return [*second_stream.encode(av.VideoFrame.from_ndarray(frames[0])), *second_stream.encode(None)]

    input_path, output_path = (
        write_video(tmp_path / f"in{input_suffix}", frames, add_streams=add_streams),
        tmp_path / f"out{output_suffix}",
    )
    assert "1 restored" in run_fdd("restore", input_path, "-o", output_path, *DENOISE_OPTIONS)[1]
    with av.open(input_path) as original, av.open(output_path) as restored:
        assert [chapter["metadata"] for chapter in restored.chapters()] == [{"title": "One"}]
        assert restored.metadata["title"] == "Cup"
        assert [font.data for font in restored.streams.attachments] == [
            font.data for font in original.streams.attachments
        ]
        assert bytes(next(restored.demux(video=1))) == bytes(next(original.demux(video=1)))


def test_fragmented_mp4_keeps_audio_and_data_tracks(run_fdd, tmp_path, frames):
    input_path = write_video(
        tmp_path / "in.mp4",
        frames,
        add_streams=lambda writer, _: [*add_audio_track(writer), *add_data_track(writer)],
        muxer_options={"movflags": "frag_keyframe+empty_moov"},
    )
    assert "1 restored" in run_fdd("restore", input_path, "-o", tmp_path / "out.mp4", *DENOISE_OPTIONS)[1]
    original, restored = (
        [content for *_, content in read_other_tracks(path)[1]] for path in (input_path, tmp_path / "out.mp4")
    )
    assert restored == original


@pytest.mark.parametrize("suffix", [".mkv", ".mp4", ".avi"])
def test_truncated_video_requires_allow_loss(run_fdd, tmp_path, frames, suffix):
    input_path = write_video(
        tmp_path / f"in{suffix}", frames * 2, muxer_options={"movflags": "faststart"} if suffix == ".mp4" else None
    )
    input_path.write_bytes(input_path.read_bytes()[: input_path.stat().st_size * 3 // 4])
    status, output = run_fdd("restore", input_path, "-o", tmp_path / "out", *DENOISE_OPTIONS)
    assert status == 1
    assert f"in{suffix}: video is truncated" in output
    assert run_fdd("restore", input_path, "-o", tmp_path / "out", *DENOISE_OPTIONS, "--allow-loss")[0] == 0
    assert 0 < len(decode_video(tmp_path / "out" / input_path.name)) < 8


@pytest.mark.parametrize("suffix", [".mkv", ".mp4"])
def test_full_disk_is_reported_and_leaves_no_partial_output(run_fdd, tmp_path, frames, suffix):
    input_path = write_video(tmp_path / f"in{suffix}", frames * 24)
    with simulate_full_disk():
        status, output = run_fdd("restore", input_path, "-o", tmp_path / "out", *DENOISE_OPTIONS)
    assert (status, len(output.splitlines())) == (1, 2), output
    assert f"out/in{suffix}: File too large" in output
    assert not list((tmp_path / "out").iterdir())


def test_invalid_video_is_reported_and_leaves_no_output(run_fdd, tmp_path):
    (tmp_path / "in.mp4").write_bytes(b"not a video")
    status, output = run_fdd("restore", tmp_path / "in.mp4", "-o", tmp_path / "out.mp4")
    assert status == 1
    assert "in.mp4: the video cannot be rewritten" in output
    assert [path.name for path in tmp_path.iterdir()] == ["in.mp4"]
