"""Videos as the data of `fdd evaluate` and `fdd adapt`."""

import os

import numpy as np
import pytest
import torch
from conftest import add_noise
from hypothesis import given, settings
from hypothesis import strategies as st
from test_video import write_video
from torch import nn

import fdd
from fdd.evaluation import run
from fdd.evaluation.scoring import Scorer
from fdd.media.orientation import apply_exif_orientation, read_header
from fdd.media.reading import read_image
from fdd.media.video_file import VideoFile
from fdd.media.video_sampling import open_image_directory, sample_frames
from fdd.restorer import Settings

pytestmark = pytest.mark.usefixtures("fake_backend")


def write_noisy_video(path, clean_image, seed=0):
    frames = [add_noise(clean_image[::2, ::2][:64, :64], seed=seed + index) for index in range(3)]
    return write_video(path, frames)


@pytest.mark.parametrize("suffix", [".mp4", ".ts", ".avi", ".h264"])
@settings(max_examples=4)
@given(total_count=st.integers(2, 60), frame_count=st.integers(1, 12), keyframe_interval=st.integers(1, 15))
def test_samples_equal_the_evenly_spaced_frames(tmp_path, suffix, total_count, frame_count, keyframe_interval):
    frames = [np.full((16, 16, 3), 4 * index, np.uint8) for index in range(total_count + 5)]
    video = VideoFile(write_video(tmp_path / f"in{suffix}", frames, gop_size=keyframe_interval))
    expected_frames = [video.get_pixels(frame) for frame in video.decode_frames()]
    samples = {index: video.get_pixels(frame) for index, frame in sample_frames(video, frame_count)}
    count = min(frame_count, len(frames))
    assert list(samples) == pytest.approx([(part + 0.5) * len(frames) / count - 0.5 for part in range(count)], abs=0.51)
    assert all(np.array_equal(pixels, expected_frames[index]) for index, pixels in samples.items())


@pytest.mark.parametrize(("pixel_format", "expected_white_level"), [("yuv420p10le", 65535), ("gray16le", 4095)])
def test_dark_frames_keep_the_bit_depth_of_the_video(tmp_path, pixel_format, expected_white_level):
    gradient = np.arange(256, dtype=np.uint16).reshape(16, 16)
    frames = (
        [gradient, 15 * gradient]
        if expected_white_level == 4095
        else [np.dstack([gradient // 16] * 3).astype(np.uint8)] * 2
    )
    input_path = write_video(tmp_path / "in.mkv", frames, "ffv1", pix_fmt=pixel_format)
    video = VideoFile(input_path)
    with open_image_directory(input_path, 2) as directory:
        for path, frame in zip(sorted(directory.iterdir()), video.decode_frames(), strict=True):
            image = read_image(path)
            assert image.white_level == expected_white_level
            assert np.array_equal(image.pixels, video.get_pixels(frame))
    assert not directory.exists()


@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_frames_keep_the_orientation_of_the_video(tmp_path, clean_image, degrees, is_flipped):
    input_path = write_video(
        tmp_path / "in.mp4",
        [clean_image[:16, :32]],
        add_streams=lambda _, stream: stream.set_display_rotation(degrees, hflip=is_flipped),
    )
    with open_image_directory(input_path, 1) as directory:
        (path,) = directory.iterdir()
        pixels = read_image(path).pixels
        displayed = apply_exif_orientation(pixels, read_header(path).orientation)
    rotated = np.rot90(pixels, degrees // 90)
    assert np.array_equal(displayed, rotated[:, ::-1] if is_flipped else rotated)


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_truncated_video_error_names_the_file(run_fdd, tmp_path, clean_image, fraction):
    input_path = write_noisy_video(tmp_path / "in.mkv", clean_image)
    content = input_path.read_bytes()
    input_path.write_bytes(content[: int(fraction * len(content))])
    for command in ("evaluate", "adapt"):
        status, output = run_fdd(command, input_path, "-o", tmp_path / "out")
        assert (status, f"{input_path}: " in output) == (1, True)


def test_evaluate_reuses_scores_until_the_video_changes(run_fdd, tmp_path, clean_image, monkeypatch):
    units = []
    score_units = Scorer._score

    def record_units(scorer, group):
        units.extend(group)
        return score_units(scorer, group)

    monkeypatch.setattr(Scorer, "_score", record_units)

    def count_scored_frames():
        units.clear()
        options = ("--method", "none", "--corruption", "none", "--limit", 2)
        status, output = run_fdd("evaluate", tmp_path / "in.mkv", "-o", tmp_path / "out", *options)
        assert (status, "in.mkv: 2 images (frames sampled from a video)" in output) == (0, True)
        return len({unit.sample.name for unit, _ in units})

    write_noisy_video(tmp_path / "in.mkv", clean_image)
    assert [count_scored_frames(), count_scored_frames()] == [2, 0]
    write_noisy_video(tmp_path / "in.mkv", clean_image, seed=5)
    assert count_scored_frames() == 2


def test_no_output_replaces_the_video(run_fdd, tmp_path, clean_image):
    input_path, clean_path = (write_noisy_video(tmp_path / name, clean_image) for name in ("in.mkv", "clean.mkv"))
    os.link(input_path, tmp_path / "report.html")
    for arguments in (
        ("evaluate", input_path, "-o", tmp_path),
        ("adapt", input_path, "-o", input_path),
        ("adapt", input_path, "--clean", clean_path, "-o", clean_path),
    ):
        assert "is an input" in run_fdd(*arguments, "--overwrite")[1]


def test_adapt_checkpoint_settings_identify_the_videos(tmp_path, clean_image, monkeypatch):
    def capture_settings(video_seed, clean_seed):
        """Return what a checkpoint must match to resume: the frames' names and the settings."""
        captured = []

        def interrupt_fit(_start, frames, _criterion, _clean, training_run, run_settings, _callback):
            captured.extend([[path.relative_to(training_run.image_directory) for path in frames.paths], run_settings])
            raise KeyboardInterrupt

        monkeypatch.setattr("fdd.jobs.adapt.fit_camera", interrupt_fit)
        input_path = write_noisy_video(tmp_path / "in.mkv", clean_image, video_seed)
        clean_path = write_noisy_video(tmp_path / "clean.mkv", clean_image, clean_seed)
        with pytest.raises(KeyboardInterrupt):
            fdd.adapt(input_path, model, clean=clean_path, steps=2, device="cpu")
        return captured

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(1, 4))
    expected = capture_settings(0, 0)
    assert len(expected[0]) == 3
    assert capture_settings(0, 0) == expected
    assert capture_settings(5, 0) != expected
    assert capture_settings(0, 5) != expected


def test_evaluate_on_ray_requires_no_gpu_on_the_driver(tmp_path, clean_image, monkeypatch):
    address, worker_devices = "local", []

    def map_on_cpu(make_scorer, units, _, device):
        benchmark, methods, options, label_prior, reference = make_scorer.args
        worker_devices.append((device, options.device, methods[1].restorer.device))
        assert all(image.path.is_relative_to(tmp_path / "out") for image in units[0].sample.images.values())
        return Scorer(run.LoadedBenchmark(benchmark, "cpu"), methods, options, label_prior, reference, address)(units)

    monkeypatch.setattr(run, "map_on_cluster", map_on_cpu)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    benchmark = fdd.Benchmark(write_noisy_video(tmp_path / "in.mkv", clean_image), limit=1)
    arguments = {"output": tmp_path / "out", "corruptions": ["none"], "ray": address}
    for _ in range(2):
        results = fdd.evaluate(benchmark, options=Settings(device="cuda"), **arguments)
    assert worker_devices == [("cuda",) * 3]  # the second run finds every score under the driver's keys
    assert results.metadata["Device"] == "cuda, on Ray workers"
    fdd.evaluate(benchmark, options=Settings(device="cpu"), **arguments)
    assert worker_devices[1:] == [("cpu",) * 3]
