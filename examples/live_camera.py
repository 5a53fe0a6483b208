"""Restore the frames of a live camera, and pass them to an ONNX model that takes RGB in [0, 1].

    python examples/live_camera.py 0 model.onnx
    python examples/live_camera.py rtsp://camera/stream model.onnx

A thread keeps only the latest frame, so a slow model drops frames and never falls behind. A camera that fails or
stalls is reopened, with exponential backoff. A video file is read once.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Condition, Event

import cv2
import numpy as np
import onnxruntime

import fdd

TIMEOUT_MILLISECONDS = 10_000
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 1.0, 30.0


def open_capture(source: str) -> cv2.VideoCapture:
    """Open a device index, a URL or a file."""
    if source.isdigit():
        return cv2.VideoCapture(int(source))
    timeouts = [
        cv2.CAP_PROP_OPEN_TIMEOUT_MSEC,
        TIMEOUT_MILLISECONDS,
        cv2.CAP_PROP_READ_TIMEOUT_MSEC,
        TIMEOUT_MILLISECONDS,
    ]
    return cv2.VideoCapture(source, cv2.CAP_FFMPEG, timeouts)


def read_frames(connect: Callable[[], cv2.VideoCapture], reconnect: bool, stopped: Event) -> Iterator[np.ndarray]:
    """Yield every BGR frame until `stopped` is set or, without `reconnect`, until the capture ends."""
    retry_seconds = MIN_RETRY_SECONDS
    while not stopped.is_set():
        capture = connect()
        try:
            while not stopped.is_set() and (frame := capture.read()[1]) is not None:
                retry_seconds = MIN_RETRY_SECONDS
                yield frame
        finally:
            capture.release()
        if stopped.is_set() or not reconnect:
            return
        # The URL can hold a password, so it is not printed.
        print(f"no frame from the camera; reconnecting in {retry_seconds:g} s", file=sys.stderr)
        stopped.wait(retry_seconds)
        retry_seconds = min(2 * retry_seconds, MAX_RETRY_SECONDS)


def read_latest_frames(connect: Callable[[], cv2.VideoCapture], reconnect: bool) -> Iterator[np.ndarray]:
    """Yield the latest BGR frame that has not been yielded yet."""
    latest: deque[np.ndarray] = deque(maxlen=1)
    changed = Condition()
    stopped = Event()

    def receive_frames() -> None:
        try:
            for frame in read_frames(connect, reconnect, stopped):
                with changed:
                    latest.append(frame)
                    changed.notify()
        finally:
            with changed:
                stopped.set()
                changed.notify()

    with ThreadPoolExecutor(1) as executor:
        receiver = executor.submit(receive_frames)
        try:
            while True:
                with changed:
                    changed.wait_for(lambda: latest or stopped.is_set())
                    if not latest:
                        return receiver.result()
                    frame = latest.pop()
                yield frame
        finally:
            stopped.set()


def main(source: str, model_path: str) -> None:
    """Print the shape of the model's output, and the conditions, for each frame that is processed."""
    is_live = source.isdigit() or "://" in source
    if not is_live and not (Path(source).is_file() and open_capture(source).isOpened()):
        sys.exit("error: the source must be a device index, a URL or a readable video file")
    stream = fdd.Restorer().open_stream(channel_order="bgr")
    model = onnxruntime.InferenceSession(model_path)
    (model_input,) = model.get_inputs()
    # For a dynamic input shape, a size of 0 makes blobFromImage keep the frame's size.
    height, width = (size if isinstance(size, int) else 0 for size in model_input.shape[2:])
    with closing(read_latest_frames(lambda: open_capture(source), reconnect=is_live)) as frames:
        for frame in frames:
            result = stream.step(frame)
            batch = cv2.dnn.blobFromImage(result.image, 1 / 255, (width, height), swapRB=True)
            print(model.run(None, {model_input.name: batch})[0].shape, *result.conditions)


if __name__ == "__main__":
    main(*sys.argv[1:])
