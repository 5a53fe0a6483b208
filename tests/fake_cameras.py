"""Synthetic camera frames, and an analyzer that does not depend on the weights."""

from functools import cache
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from skimage import data

from fdd import Restorer

WIDTH, HEIGHT, FRAME_RATE = 192, 112, 5


def analyze_brightness(pixels):
    """Report `low_light` for a mean below 40, and no other condition."""
    is_dark = pixels.mean() < 40
    return SimpleNamespace(
        damage=torch.tensor([0.9 if is_dark else 0.1]), conditions=[{"low_light": 0.9} if is_dark else {}]
    )


@pytest.fixture
def fake_analyzer(monkeypatch):
    monkeypatch.setattr(Restorer, "analyze", lambda self, pixels: analyze_brightness(pixels))


@cache
def load_scene(name="coffee", offset=0.0):
    """Return three quarters of a scikit-image sample, `offset` of that width from its left edge."""
    image = Image.fromarray(getattr(data, name)()).convert("RGB")
    width = 0.75 * image.width
    return np.asarray(image.resize((WIDTH, HEIGHT), box=(offset * width, 0, (1 + offset) * width, image.height)))


def add_sensor_noise(scenes, std=2.0):
    generator = np.random.default_rng(0)
    noisy_scenes = (scene + std * generator.standard_normal((*scene.shape[:2], 1)) for scene in scenes)
    return [np.rint(scene).clip(0, 255).astype(np.uint8) for scene in noisy_scenes]


def draw_clock(pixels, seconds):
    image = Image.fromarray(pixels)
    ImageDraw.Draw(image).text((4, 2), f"2027-01-08 06:00:{seconds:02}", "white")
    return np.asarray(image)


def write_video(path, frames, codec="libx264", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {name: str(value) for name, value in options.items()}
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, FRAME_RATE, options=options, width=WIDTH, height=HEIGHT)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    return path
