"""Temporal fusion. Most tests wrap a mock backend, so that they do not depend on the pretrained weights."""

import shutil
import sys
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from conftest import ROOT, add_noise, compute_psnr, save_image, stack_images
from hypothesis import given
from hypothesis import strategies as st
from test_video import write_video
from torch.nn import functional

from fdd import Settings
from fdd.backend import Analysis, StreamStep
from fdd.errors import ImageError, MissingExtraError
from fdd.fast.conditions import CONDITIONS
from fdd.fast.temporal import TemporalStream
from fdd.ops.pyramid import blur_image, downsample


def make_analysis(condition):
    probabilities = torch.tensor([[float(name == condition) for name in CONDITIONS]])
    return Analysis(torch.ones(1), [{condition: 1.0}], probabilities)


class MockBackend:
    """Restores with the function `restore`, and reports `condition`. With no `condition`, a frame is clean."""

    def __init__(self, restore=blur_image, condition="noise"):
        self.restore, self.condition = restore, condition

    def __call__(self, frame):
        if self.condition is None:
            return StreamStep(frame, False, None)
        return StreamStep(self.restore(frame), True, make_analysis(self.condition))


def fuse_frames(frames, restore=blur_image):
    stream = TemporalStream(MockBackend(restore), None)
    return torch.cat([stream(frame[None]).frame for frame in frames])


def add_frame_noise(frames, std=0.08):
    return (frames + std * torch.randn_like(frames)).clamp(0, 1)


def compute_gain(fused, single, clean):
    """Return the PSNR of `fused` minus that of `single`, in dB."""
    return float(10 * (functional.mse_loss(single, clean) / functional.mse_loss(fused, clean)).log10())


@pytest.fixture(scope="module")
def scene(clean_image):
    return stack_images(clean_image)


@pytest.fixture(scope="module")
def static_frames(scene):
    return scene[..., 20:116, 40:168].repeat(12, 1, 1, 1)


def test_static_scene_gains_more_than_an_average_of_restorations(static_frames, device):
    clean = static_frames.to(device)
    frames = add_frame_noise(clean)
    fused, single = fuse_frames(frames), blur_image(frames)
    assert torch.equal(fused[0], single[0])
    assert compute_gain(fused[-1], single[-1], clean[-1]) > 3
    assert compute_gain(fused[-1], single.mean(0), clean[-1]) > 0.5


@pytest.mark.parametrize(
    ("offsets", "min_gain"),
    [(range(0, 24, 3), 1), ([0, 2, 4, 6, 8, 30], -0.3), ([0, 0, 0, 0, 0, 90], -0.3)],
    ids=["pan", "dropped frames", "jump"],
)
def test_camera_motion_is_compensated_or_rejected(scene, offsets, min_gain):
    clean = torch.cat([scene[..., 20:116, offset : offset + 128] for offset in offsets])
    frames = add_frame_noise(clean)
    assert compute_gain(fuse_frames(frames)[-1], blur_image(frames)[-1], clean[-1]) > min_gain


def test_small_fast_object_is_kept_and_leaves_no_ghost(static_frames):
    clean = 0.5 * static_frames[:8] + 0.1
    for index in range(4, 8):
        clean[index, :, 40:45, 25 * index - 90 : 25 * index - 85] += 0.4
    frames, background = add_frame_noise(clean, 0.05), clean[0]
    fused, single = fuse_frames(frames)[-1] - background, blur_image(frames)[-1] - background
    assert fused[:, 40:45, 85:90].mean() > 0.9 * single[:, 40:45, 85:90].mean()
    assert fused[:, 40:45, 60:65].mean().abs() < 0.03


def test_moving_texture_under_impulse_noise_is_not_blurred(static_frames):
    clean = static_frames[:6].clone()
    clean[:, :, 30:60, 40:80] += 0.1 * torch.randn(6, 1, 30, 40)
    frames = torch.where(torch.rand_like(clean) < 0.3, torch.rand_like(clean).round(), clean)
    restorations = add_frame_noise(clean, 0.01)
    remaining = iter(restorations.split(1))
    assert compute_gain(fuse_frames(frames, lambda _: next(remaining))[-1], restorations[-1], clean[-1]) > -0.3


def test_exposure_change_does_not_lag(static_frames):
    frames = add_frame_noise(0.6 * static_frames + torch.linspace(0.1, 0.25, 12)[:, None, None, None])
    assert (fuse_frames(frames)[-1].mean() - frames[-1].mean()).abs() < 0.005


def test_restored_fog_has_less_temporal_noise_than_the_input(static_frames):
    frames = add_frame_noise(0.4 * static_frames + 0.5, 2 / 255)
    fused = fuse_frames(frames, lambda frame: ((frame - 0.5) / 0.4).clamp(0, 1))
    assert fused[-4:].diff(dim=0).std() < frames[-4:].diff(dim=0).std()


def test_duplicate_frames_do_not_reintroduce_noise(static_frames):
    frames = add_frame_noise(static_frames[:1]).repeat(6, 1, 1, 1)
    assert torch.allclose(fuse_frames(frames), blur_image(frames), atol=1e-4)


@pytest.mark.parametrize("event", ["cut", "size", "clean frame", "precipitation"])
def test_history_is_reset(static_frames, event):
    frames, backend = add_frame_noise(static_frames[:5]).split(1), MockBackend()
    stream = TemporalStream(backend, None)
    for frame in frames[:3]:
        assert stream(frame).is_restored
    if event in ("clean frame", "precipitation"):
        backend.condition = None if event == "clean frame" else event
        assert torch.equal(stream(frames[3]).frame, backend(frames[3]).frame)
        backend.condition = "noise"
    last = {"cut": 1 - frames[4], "size": frames[4][..., :-1]}.get(event, frames[4])
    assert torch.equal(stream(last).frame, blur_image(last))


def test_gray_and_letterbox_padding_are_kept(static_frames):
    gray = add_frame_noise(static_frames[:4, :1]).expand(-1, 3, -1, -1)
    frames = functional.pad(gray, (0, 0, 60, 60), value=0.5)
    fused = fuse_frames(frames, torch.clone)[-1]
    assert (fused[:, :60] == 0.5).all() and (fused[:, -60:] == 0.5).all()
    assert (fused == fused[:1]).all()
    assert compute_gain(fused[0, 60:-60], gray[-1, 0], static_frames[0, 0]) > 3


def test_caller_may_reuse_frame_memory(static_frames):
    frames, buffer = add_frame_noise(static_frames[:3]), torch.empty_like(static_frames[:1])
    stream = TemporalStream(MockBackend(), None)
    for frame, expected in zip(frames, fuse_frames(frames), strict=True):
        result = stream(buffer.copy_(frame)).frame
        assert torch.equal(result[0], expected)
        result.zero_()


@given(
    height=st.sampled_from([1, 31, 32, 33, 75]),
    width=st.sampled_from([1, 32, 47, 1100]),
    levels=st.lists(st.sampled_from([0.0, 0.5, 1.0]), min_size=3, max_size=3),
    std=st.sampled_from([0.0, 0.01, 0.5]),
)
def test_output_is_in_range_and_state_has_constant_size(height, width, levels, std):
    torch.manual_seed(0)
    stream, state_sizes = TemporalStream(MockBackend(), None), set()
    for level in levels:
        frame = add_frame_noise(torch.full((1, 3, height, width), level), std)
        fused = stream(frame).frame
        assert fused.shape == frame.shape and fused.min() >= 0 and fused.max() <= 1
        assert (fused.mean() - frame.mean()).abs() < 0.1
        *maps, variances = stream.history or [()]
        state_sizes.add(sum(tensor.numel() for tensor in (*maps, *variances)))
    assert len(state_sizes) == 1


def test_step_without_analysis_is_analyzed(static_frames):
    frames = add_frame_noise(static_frames[:2])
    stream = TemporalStream(lambda frame: StreamStep(blur_image(frame), True, None), lambda _: make_analysis("noise"))
    assert torch.equal(torch.cat([stream(frame[None]).frame for frame in frames]), fuse_frames(frames))


@pytest.fixture(scope="module")
def noisy_frames(clean_image):
    return [add_noise(clean_image[40:104, 60:156], seed=seed) for seed in range(4)]


def test_restorer_fuses_causally_and_skips_an_invalid_frame(restorer, clean_image, noisy_frames):
    fused, single = (list(restorer.stream(noisy_frames, temporal=temporal)) for temporal in (True, False))
    assert compute_psnr(fused[-1], clean_image[40:104, 60:156]) > compute_psnr(single[-1], clean_image[40:104, 60:156])
    stream = restorer.open_stream("bgr", temporal=True)
    for frame, expected in zip(noisy_frames[:2], fused, strict=False):
        assert np.array_equal(stream.step(frame[..., ::-1]).image[..., ::-1], expected)
        with pytest.raises(ImageError):
            stream.step(None)


def test_clean_frames_are_returned_bit_for_bit(restorer, clean_image):
    frames = [clean_image, np.roll(clean_image, 1, 1)]
    assert np.array_equal(list(restorer.stream(frames, temporal=True)), frames)


@pytest.mark.parametrize("options", [(), ("--family", "noise")])
@pytest.mark.usefixtures("fake_backend")
def test_restore_command_fuses_and_records_the_option(run_fdd, tmp_path, noisy_frames, options):
    source, output_path = write_video(tmp_path / "in.mkv", noisy_frames), tmp_path / "out.mkv"
    last_frames = []
    for temporal in ((), ("--temporal",)):
        assert "1 restored" in run_fdd("restore", source, "-o", output_path, *options, *temporal)[1]
        with av.open(output_path) as container:
            last_frames.append(list(container.decode(video=0))[-1].to_ndarray(format="rgb24"))
    assert not np.array_equal(*last_frames)
    assert "1 up to date" in run_fdd("restore", source, "-o", output_path, *options, "--temporal")[1]


def test_only_temporal_settings_get_a_new_fingerprint(run_fdd, tmp_path):
    settings = Settings("none")
    assert replace(settings, temporal=True).fingerprint() != settings.fingerprint()
    directory = shutil.copytree(ROOT / "tests/stored/journal-1", tmp_path / "journal")
    output = run_fdd("restore", directory / "in", "-o", directory / "untreated", "--method", "none", "--temporal")[1]
    assert "1 unchanged" in output


def test_missing_opencv_is_a_one_line_error(run_fdd, restorer, tmp_path, clean_image, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(MissingExtraError, match="requires OpenCV"):
        restorer.stream([], temporal=True)
    status, output = run_fdd(
        "restore", save_image(tmp_path / "in.png", clean_image), "-o", tmp_path / "out.png", "--temporal"
    )
    assert (status, len(output.strip().splitlines()), "opencv-python-headless" in output) == (1, 1, True)
    assert not (tmp_path / "out.png").exists()


@given(height=st.integers(1, 8), width=st.integers(1, 8))
def test_downsample_equals_blur_then_average_pooling(height, width):
    image = torch.rand(1, 3, 2 * height, 2 * width)
    assert torch.allclose(downsample(image), functional.avg_pool2d(blur_image(image), 2), atol=1e-6)
