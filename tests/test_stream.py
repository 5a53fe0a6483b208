import numpy as np
import pytest
import torch
from conftest import add_noise, stack_images

from fdd import Restorer
from fdd.errors import ImageError, SettingError
from fdd.fast.stream import FastStream


def test_clean_stream_is_unchanged(restorer, clean_image):
    assert np.array_equal(list(restorer.stream([clean_image] * 3)), [clean_image] * 3)


def test_stream_smooths_the_tone_as_brightness_crosses_the_threshold(restorer, clean_image):
    frames = [
        add_noise((clean_image * gain).astype(np.uint8), 0.004, seed)
        for seed, gain in enumerate(np.geomspace(0.6, 0.08, 40))
    ]
    stream_means = np.array([frame.mean() for frame in restorer.stream(frames)])
    single_frame_means = np.array([restorer(frame).mean() for frame in frames])
    assert stream_means[-1] > 2 * frames[-1].mean()
    assert np.abs(np.diff(stream_means)).max() < min(10, np.abs(np.diff(single_frame_means)).max() / 2)


def test_scene_cut_resets_the_stream(restorer, clean_image, noisy_image):
    next_scene = clean_image[::-1, ::-1].copy()
    *_, last = restorer.stream([noisy_image, noisy_image, next_scene])
    assert np.array_equal(last, next_scene)


def test_plan_change_is_cross_faded(restorer, clean_image):
    low_contrast = (70 + 0.3 * clean_image).astype(np.uint8)
    stream = FastStream(restorer.backend.network, restorer.threshold)
    strengths = []
    for index in range(40):
        stream(stack_images(add_noise(low_contrast, 0.05 if index >= 5 else 0, index)).to(restorer.device))
        strengths.append(stream.strengths[0].numpy())
    first, last = ([restorer.backend.network.families[index] for index in row.nonzero()[0]] for row in strengths[::39])
    assert (first, last) == (["light"], ["noise", "light"])
    assert np.abs(np.diff(strengths, axis=0)).max() < 0.07


def test_step_returns_the_pixels_and_the_analysis(restorer, clean_image, noisy_image):
    clean, degraded = restorer.open_stream().step(clean_image), restorer.open_stream().step(noisy_image)
    assert (clean.repaired, clean.conditions, np.array_equal(clean.image, clean_image)) == (False, {}, True)
    assert (degraded.repaired, list(degraded.conditions)) == (True, ["noise"])
    assert degraded.damage == restorer.damage(noisy_image).item()
    assert np.array_equal(degraded.image, restorer(noisy_image))


@pytest.mark.parametrize("options", [{"families": "noise"}, {"method": "none"}, {"method": "dda", "steps": 1}])
def test_step_analyzes_frames_for_a_method_with_no_gate(noisy_image, options):
    result = Restorer(**options).open_stream().step(noisy_image)
    assert (list(result.conditions), result.repaired) == (["noise"], options.get("method") != "none")


def test_bgr_frames_are_restored_as_rgb_and_returned_as_bgr(restorer, clean_image):
    dark = clean_image // 8
    expected = restorer.open_stream().step(dark)
    result = restorer.open_stream("bgr").step(dark[..., ::-1])
    assert np.array_equal(result.image, expected.image[..., ::-1])
    assert result[1:] == expected[1:]
    with pytest.raises(SettingError, match="channel_order"):
        restorer.open_stream("yuv")


@pytest.mark.parametrize(
    "invalid", [None, np.zeros((0, 4, 3), np.uint8), torch.full((3, 8, 8), torch.nan), torch.rand(2, 3, 8, 8)]
)
def test_invalid_frame_leaves_the_stream_unchanged(restorer, clean_image, invalid):
    frames, stream = [clean_image // 8, clean_image // 7], restorer.open_stream()
    stream.step(frames[0])
    with pytest.raises(ImageError):
        stream.step(invalid)
    assert np.array_equal(stream.step(frames[1]).image, list(restorer.stream(frames))[1])


def test_clean_float64_frame_is_returned_bit_for_bit(restorer, clean_image):
    frame = stack_images(clean_image).double() * 0.999
    assert torch.equal(restorer.open_stream().step(frame).image, frame)
