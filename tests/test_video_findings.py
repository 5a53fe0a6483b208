"""What `fdd restore --verbose` reports: a video's conditions over time, and the reason that a file is unchanged."""

import re
from unittest.mock import Mock

import pytest
import torch
from conftest import add_noise, save_image
from test_video import write_video

from fdd.backend import Analysis, Restoration
from fdd.restorer import FrameResult, FrameStream, Restorer


@pytest.fixture(scope="module")
def pixels(clean_image):
    return clean_image[::2, ::2][:64, :96]


def mock_conditions(monkeypatch, conditions_by_frame):
    """Make `step` report these conditions and restore nothing."""
    remaining = iter(conditions_by_frame)

    def analyze_frame(_, frame):
        conditions = dict.fromkeys(next(remaining), 0.9)
        return FrameResult(frame, False, 0.75 if conditions else 0.125, conditions)

    monkeypatch.setattr(FrameStream, "step", analyze_frame)


@pytest.mark.usefixtures("fake_backend")
@pytest.mark.parametrize("suffix", [".mkv", ".ts"])
def test_spans_use_timestamps_and_omit_single_frames(run_fdd, tmp_path, pixels, monkeypatch, suffix):
    fog, noise = ["fog"], ["noise"]
    mock_conditions(monkeypatch, [[], ["defocus"], fog, fog, fog, [], fog, noise, noise, noise])
    times = [100 + time for time in (0, 1, 25, 26, 27, 28, 29, 100, 101, 102)]
    input_path = write_video(tmp_path / f"in{suffix}", [pixels] * 10, times=times)
    status, output = run_fdd("restore", input_path, "-o", tmp_path / f"out{suffix}", "-v")
    assert status == 0
    assert re.findall(r"  (\S+ s to .*)", output) == ["1.00 s to 4.00 s: fog", "4.00 s to 4.12 s: noise"]
    assert "unchanged, damage 0.75: degraded (fog, noise), but no expert is expected to help" in output
    assert "damage: median 0.75, highest 0.75" in output
    assert "`fdd adapt`" in output


def test_pretrained_gate_reports_noise_in_short_video(run_fdd, tmp_path, pixels):
    input_path = write_video(tmp_path / "in.mkv", [add_noise(pixels, seed=seed) for seed in range(2)])
    output = run_fdd("restore", input_path, "-o", tmp_path / "out.mkv", "-v")[1]
    assert "restored, damage" in output
    assert "0.00 s to 0.08 s: noise" in output


@pytest.mark.usefixtures("fake_backend")
@pytest.mark.parametrize("options", [("--method", "none"), ("--family", "noise")])
def test_ungated_video_is_analyzed_only_if_verbose(run_fdd, tmp_path, pixels, monkeypatch, options):
    analyze = Mock(return_value=Analysis(torch.tensor([0.75]), [{"fog": 0.9}], torch.zeros(1, 15)))
    monkeypatch.setattr(Restorer, "analyze", analyze)
    input_path = write_video(tmp_path / "in.mkv", [pixels])
    assert run_fdd("restore", input_path, "-o", tmp_path / "quiet.mkv", *options)[0] == 0
    analyze.assert_not_called()
    output = run_fdd("restore", input_path, "-o", tmp_path / "verbose.mkv", *options, "-v")[1]
    assert "0.00 s to 0.04 s: fog" in output
    assert "fdd adapt" not in output


@pytest.mark.usefixtures("fake_backend")
@pytest.mark.parametrize(
    ("score", "expected_reason"),
    [
        (0.449, "damage 0.44: below the threshold 0.45"),
        (0.75, "damage 0.75: degraded (fog), but no expert is expected to help"),
    ],
)
def test_unrestored_image_reports_the_reason(run_fdd, tmp_path, pixels, monkeypatch, score, expected_reason):
    scores = torch.tensor([score])
    monkeypatch.setattr(
        Restorer, "restore", lambda _, images: Restoration(images, torch.tensor([False]), scores, ["light"], [()])
    )
    monkeypatch.setattr(Restorer, "analyze", lambda *_: Analysis(scores, [{"fog": 0.9}], torch.zeros(1, 15)))
    arguments = ("restore", save_image(tmp_path / "in.png", pixels), "--threshold", 0.45, "-o")
    assert f"unchanged, {expected_reason}" in run_fdd(*arguments, tmp_path / "verbose.png", "-v")[1]
    assert ("--family NAME" in run_fdd(*arguments, tmp_path / "quiet.png")[1]) == (score > 0.45)
