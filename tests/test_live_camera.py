"""examples/live_camera.py."""

import runpy
from itertools import islice
from threading import Event
from unittest.mock import Mock

import cv2
import numpy as np
import onnx
import pytest
from conftest import ROOT


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(ROOT / "examples/live_camera.py")


class FakeCapture:
    """Returns one frame for each of `levels`. After the first, it blocks until `resumed` is set."""

    def __init__(self, levels):
        self.levels = levels
        self.read_count = 0
        self.resumed = Event()
        self.released = Event()

    def read(self):
        if self.read_count:
            self.resumed.wait()
        if self.read_count == len(self.levels):
            return False, None
        self.read_count += 1
        return True, np.full((4, 4, 3), self.levels[self.read_count - 1], np.uint8)

    def release(self):
        self.released.set()


def test_slow_consumer_receives_latest_frame(example):
    capture = FakeCapture(range(1, 11))
    frames = example["read_latest_frames"](lambda: capture, reconnect=False)
    first = next(frames)
    capture.resumed.set()
    capture.released.wait()
    assert [frame[0, 0, 0] for frame in (first, *frames)] == [1, 10]


def test_failed_capture_is_reopened_with_backoff(example):
    captures = [FakeCapture(levels) for levels in ([1], [], [], [2], [3])]
    for capture in captures:
        capture.resumed.set()
    stopped = Mock(**{"is_set.return_value": False})
    frames = example["read_frames"](iter(captures).__next__, True, stopped)
    assert [frame[0, 0, 0] for frame in islice(frames, 3)] == [1, 2, 3]
    assert [call.args[0] for call in stopped.wait.call_args_list] == [1, 2, 4, 1]
    assert all(capture.released.is_set() for capture in captures[:4])


@pytest.mark.usefixtures("fake_backend")
def test_video_frames_are_resized_to_model_input(example, tmp_path, noisy_image, capsys):
    writer = cv2.VideoWriter(str(tmp_path / "in.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 25, (64, 48))
    writer.write(np.ascontiguousarray(noisy_image[:48, :64]))
    writer.release()
    graph = "same (float[1, 3, 24, 32] x) => (float[1, 3, 24, 32] y) { y = Identity(x) }"
    text = f'<ir_version: 8, opset_import: ["" : 17]> {graph}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    example["main"](str(tmp_path / "in.avi"), str(tmp_path / "model.onnx"))
    assert capsys.readouterr().out.startswith("(1, 3, 24, 32)")
