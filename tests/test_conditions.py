"""The rule-based and sequence conditions, and their debouncing."""

import io

import numpy as np
import pytest
from fake_cameras import (
    FRAME_RATE,
    HEIGHT,
    WIDTH,
    add_sensor_noise,
    analyze_brightness,
    draw_clock,
    load_scene,
    write_video,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter

from fdd.monitoring.detection import ConditionDetector
from fdd.monitoring.events import HOLD_SAMPLES, ConditionTracker
from fdd.monitoring.inspection import inspect_samples
from fdd.monitoring.samples import Sample
from fdd.monitoring.sources import Source, read_samples

SCENE_NAMES = ("coffee", "astronaut", "chelsea", "rocket", "camera", "coins", "brick", "page", "immunohistochemistry")


def detect_events(samples):
    result = inspect_samples("camera", samples, ConditionDetector(analyze_brightness))
    return [(event.condition, event.state, event.seconds) for event in result.events]


def detect_frame_events(frames):
    return detect_events(Sample(index, frame) for index, frame in enumerate(frames))


def detect_video_events(directory, frames, **options):
    path = write_video(directory / "camera.mp4", frames, **options)
    return detect_events(read_samples(Source("camera", (path,)), 1.0))


@pytest.mark.parametrize("color", [(0, 0, 0), (128, 128, 128), (0, 0, 255), (255, 255, 255)])
@pytest.mark.parametrize("noise_std", [0, 5])
def test_flat_frames_with_noise_and_clock_are_only_no_signal(color, noise_std):
    frames = add_sensor_noise([np.full((HEIGHT, WIDTH, 3), color)] * 5, noise_std)
    assert detect_frame_events(map(draw_clock, frames, range(5))) == [("no_signal", "start", 0)]


def test_dark_scene_is_not_no_signal():
    assert detect_frame_events(add_sensor_noise([load_scene() / 12] * 5)) == [("low_light", "start", 0)]


def test_repeated_images_are_frozen_until_they_change():
    live = add_sensor_noise([load_scene()] * 8)
    frames = [*live[:4], *[live[3]] * 5, *live[4:]]
    assert detect_frame_events(frames) == [("frozen", "start", 4), ("frozen", "end", 9)]


def test_images_saved_twice_are_not_frozen():
    assert detect_frame_events(np.repeat(add_sensor_noise([load_scene()] * 6), 2, axis=0)) == []


def test_running_clock_is_not_frozen():
    assert detect_frame_events(draw_clock(load_scene(), seconds) for seconds in range(12)) == []


@pytest.mark.parametrize("quality", [30, 90])
def test_still_scene_in_jpegs_is_not_frozen(quality):
    def compress_jpeg(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=quality)
        return np.asarray(Image.open(file))

    assert detect_frame_events(map(compress_jpeg, add_sensor_noise([load_scene()] * 8, 1))) == []


@pytest.mark.parametrize("options", [{"crf": 23}, {"crf": 40}, {"crf": 23, "g": 5}, {"crf": 38, "g": 25}])
def test_still_scene_through_h264_is_not_frozen(tmp_path, options):
    assert detect_video_events(tmp_path, add_sensor_noise([load_scene()] * 12 * FRAME_RATE, 1), **options) == []


@pytest.mark.parametrize("options", [{"crf": 20}, {"crf": 23, "g": 5}, {"codec": "mpeg4", "g": 5, "qmax": 2}])
def test_repeated_frame_through_codec_is_frozen(tmp_path, options):
    live = add_sensor_noise([load_scene()] * 4 * FRAME_RATE)
    ((condition, state, seconds),) = detect_video_events(tmp_path, live + live[-1:] * 12 * FRAME_RATE, **options)
    assert (condition, state) == ("frozen", "start")
    assert 4 <= seconds <= 9


@pytest.mark.parametrize("new_view", [("coffee", 0.15), ("astronaut", 0.0)])
def test_changed_view_is_moved_until_original_view_returns(new_view):
    scenes = [load_scene()] * 10 + [load_scene(*new_view)] * 30 + [load_scene()] * 4
    assert detect_frame_events(add_sensor_noise(scenes)) == [("moved", "start", 10), ("moved", "end", 40)]


def test_covered_camera_is_obstructed_and_not_moved():
    cover = gaussian_filter(load_scene("astronaut") / 4 + 50, (20, 20, 0))
    assert detect_frame_events(add_sensor_noise([load_scene()] * 6 + [cover] * 6)) == [("lens_obstruction", "start", 6)]


@pytest.mark.parametrize(
    "change",
    [
        lambda scene: np.hstack([load_scene("astronaut")[:, : WIDTH // 2], scene[:, WIDTH // 2 :]]),
        lambda scene: 1.8 * scene,
        lambda scene: 255 - scene[..., [0, 0, 0]],
        lambda scene: load_scene("coffee", 0.02),
        lambda scene: gaussian_filter(scene, (2, 2, 0)),
    ],
    ids=["partial occlusion", "exposure", "infrared", "sway", "defocus"],
)
def test_same_view_is_not_moved(change):
    assert detect_frame_events(add_sensor_noise([load_scene()] * 10 + [change(load_scene())] * 10)) == []


def test_brief_full_occlusion_causes_no_event():
    scenes = [load_scene()] * 10 + [load_scene("rocket")] * (HOLD_SAMPLES - 1) + [load_scene()] * 5
    assert detect_frame_events(add_sensor_noise(scenes * 2)) == []


def test_illumination_changes_are_not_moved():
    dusk = [gain * load_scene() for gain in np.geomspace(1, 0.08, 20)]
    night = [load_scene("astronaut") / 12] * 10
    for scenes in (dusk + night, night + dusk):
        assert {event[0] for event in detect_frame_events(add_sensor_noise(scenes))} == {"low_light"}


@given(st.permutations(SCENE_NAMES), st.integers(1, 4))
def test_unrelated_images_are_not_moved(names, burst_length):
    scenes = [load_scene(name) for name in names[:1] * burst_length + names[1:] * 2]
    assert detect_frame_events(add_sensor_noise(scenes)) == []


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=5))
def test_frames_of_any_size_are_observed(shapes):
    detector = ConditionDetector(analyze_brightness)
    generator = np.random.default_rng(0)
    for index, shape in enumerate(shapes):
        observation = detector.observe(Sample(index, generator.integers(100, 256, (*shape, 3), np.uint8)))
        assert observation.degradation_score == pytest.approx(0.1)


@given(st.lists(st.booleans(), max_size=40))
def test_tracker_changes_state_after_consecutive_samples(detections):
    tracker, is_active = ConditionTracker("camera"), False
    for index, is_present in enumerate(detections):
        expected = []
        if detections[: index + 1][-HOLD_SAMPLES:] == [not is_active] * HOLD_SAMPLES:
            is_active = not is_active
            expected = [("start" if is_active else "end", index + 1 - HOLD_SAMPLES)]
        assert [(event.state, event.seconds) for event in tracker.update(index, {"fog": is_present})] == expected
        assert ("fog" in tracker.active) == is_active
