"""Short clean sequences from video files, and the degradations that benchmarks/temporal.py applies to them."""

import io
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from fdd.evaluation.corruptions import Condition, corrupt_image

FRAME_RATE = 15
FOG_AIRLIGHT = 0.8


class Clip(NamedTuple):
    """A sequence that takes every `stride`-th frame of a file, from `start_seconds`."""

    file_name: str
    start_seconds: float
    stride: int = 1


def read_clip(directory: Path, clip: Clip, frame_count: int, size: tuple[int, int]) -> np.ndarray:
    """Return uint8 (frame_count, H, W, 3), resized to the (width, height) `size`."""
    with av.open(directory / clip.file_name) as container:
        container.seek(int(clip.start_seconds * av.time_base))
        frames = (frame for frame in container.decode(video=0) if frame.time >= clip.start_seconds)
        selected = islice(frames, 0, frame_count * clip.stride, clip.stride)
        return np.stack([frame.reformat(*size, "rgb24", interpolation="AREA").to_ndarray() for frame in selected])


def apply_corruption(frames: np.ndarray, name: str, severity: int) -> np.ndarray:
    """Apply an ImageNet-C corruption, with a different seed for each frame."""
    return np.stack([corrupt_image(frame, Condition(name, severity), seed) for seed, frame in enumerate(frames)])


def add_sensor_noise(values: np.ndarray, std: float) -> np.ndarray:
    """Return uint8 frames from `values` in [0, 1], with independent Gaussian noise."""
    noisy = values + std * np.random.default_rng(0).standard_normal(values.shape, np.float32)
    return np.rint(255 * noisy.clip(0, 1)).astype(np.uint8)


def add_fog(frames: np.ndarray) -> np.ndarray:
    """Add static fog that is denser at the top of the frame, and sensor noise of 2 gray levels."""
    transmission = np.linspace(0.2, 0.45, frames.shape[1], dtype=np.float32)[:, None, None]
    return add_sensor_noise(frames / np.float32(255) * transmission + FOG_AIRLIGHT * (1 - transmission), 2 / 255)


def reduce_exposure(frames: np.ndarray) -> np.ndarray:
    """Scale the values by 0.15, and add sensor noise of 4 gray levels."""
    return add_sensor_noise(frames * np.float32(0.15 / 255), 4 / 255)


def compress_h264(frames: np.ndarray, crf: int) -> np.ndarray:
    """Encode and decode as a camera's stream: x264 in 4:2:0, with one keyframe and no B-frames."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", "h264") as container:
        options = {"crf": str(crf), "preset": "veryfast", "tune": "zerolatency", "threads": "1"}
        stream = container.add_stream("libx264", FRAME_RATE, options, width=frames.shape[2], height=frames.shape[1])
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    buffer.seek(0)
    with av.open(buffer, "r", "h264") as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


add_shot_noise = partial(apply_corruption, name="shot_noise", severity=5)
add_gaussian_noise = partial(apply_corruption, name="gaussian_noise", severity=2)

DEGRADATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "shot noise 5": add_shot_noise,
    "Gaussian noise 2": add_gaussian_noise,
    "Gaussian noise 2, CRF 23": lambda frames: compress_h264(add_gaussian_noise(frames), 23),
    "Gaussian noise 2, CRF 30": lambda frames: compress_h264(add_gaussian_noise(frames), 30),
    "shot noise 5, CRF 30": lambda frames: compress_h264(add_shot_noise(frames), 30),
    "low light": reduce_exposure,
    "low light, CRF 23": lambda frames: compress_h264(reduce_exposure(frames), 23),
    "static fog": add_fog,
    "static fog, CRF 23": lambda frames: compress_h264(add_fog(frames), 23),
}
