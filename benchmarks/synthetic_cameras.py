"""Simulated fixed cameras for camera_health.py: a still image, a moving object, sensor noise and H.264.

A fault starts at 4 s. The faults share no code with the degradations that the gate was trained on.
"""

import io
from collections.abc import Callable, Iterator
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from scipy import ndimage

WIDTH, HEIGHT = 640, 360
FRAME_RATE = 3
FRAME_COUNT = 12 * FRAME_RATE
FAULT_INDEX = 4 * FRAME_RATE
PAN_PIXELS = WIDTH // 5  # of the variant "moved"
NOISE = np.random.default_rng(0).standard_normal((2 * HEIGHT, WIDTH, 3), np.float32)
ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)

Scene = np.ndarray  # float32 (HEIGHT, WIDTH, 3) in [0, 255]
Effect = Callable[[Scene, np.random.Generator], Scene]


def convert_to_image(scene: Scene) -> Image.Image:
    return Image.fromarray(np.rint(scene).clip(0, 255).astype(np.uint8))


def convert_to_scene(image: Image.Image) -> Scene:
    return np.asarray(image, np.float32)


def sample_noise(generator: np.random.Generator) -> Scene:
    return NOISE[generator.integers(HEIGHT) :][:HEIGHT]


def sample_field(generator: np.random.Generator, column_count: int) -> np.ndarray:
    """Return a smooth (HEIGHT, WIDTH, 1) random field with a standard deviation of about 1."""
    grid = generator.standard_normal((column_count * HEIGHT // WIDTH, column_count), np.float32)
    return convert_to_scene(Image.fromarray(grid).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))[..., None]


def blur_scene(scene: Scene, radius: float) -> Scene:
    return convert_to_scene(convert_to_image(scene).filter(ImageFilter.GaussianBlur(radius)))


def compress_scene(scene: Scene, generator: np.random.Generator) -> Scene:
    file = io.BytesIO()
    convert_to_image(scene).save(file, "JPEG", quality=8)
    return convert_to_scene(Image.open(file))


def pixelate_scene(scene: Scene, generator: np.random.Generator) -> Scene:
    return convert_to_scene(convert_to_image(scene).reduce(5).resize((WIDTH, HEIGHT), Image.Resampling.NEAREST))


def warp_scene(scene: Scene, generator: np.random.Generator) -> Scene:
    rows, columns = (axis + 2 * sample_field(generator, 80)[..., 0] for axis in (ROWS, COLUMNS))
    return scene[rows.round().clip(0, HEIGHT - 1).astype(int), columns.round().clip(0, WIDTH - 1).astype(int)]


def add_rain(scene: Scene, generator: np.random.Generator) -> Scene:
    streaks = ndimage.uniform_filter1d((sample_noise(generator)[..., :1] > 2.5).astype(np.float32), 21, 0)
    return scene + (230 - scene) * (10 * streaks).clip(0, 0.8)


def add_mud(scene: Scene, generator: np.random.Generator) -> Scene:
    opacity = (1.5 * sample_field(np.random.default_rng(1), 9) + 0.2).clip(0, 0.95)
    return scene + opacity * (np.float32([70, 55, 40]) - scene)


def cover_lens(scene: Scene, generator: np.random.Generator) -> Scene:
    return np.repeat(70 + 12 * sample_field(np.random.default_rng(1), 4), 3, axis=2)


def add_fog(scene: Scene, generator: np.random.Generator) -> Scene:
    return 200 + (scene - 200) * (0.15 + 0.4 * ROWS[..., None] / HEIGHT)


def add_truck(scene: Scene, generator: np.random.Generator) -> Scene:
    return np.hstack([scene[::-1, ::-1][:, : WIDTH // 2], scene[:, WIDTH // 2 :]])


# Keys are the expected condition, or a healthy variant.
EFFECTS: dict[str, Effect] = {
    "noise": lambda scene, generator: scene + 20 * sample_noise(generator),
    "interference": lambda scene, generator: scene + 25 * np.sin(0.9 * ROWS + generator.uniform(0, 6))[..., None],
    "compression": compress_scene,
    "low_resolution": pixelate_scene,
    "processing": lambda scene, _: scene + 4 * (scene - blur_scene(scene, 2)),
    "defocus": lambda scene, _: blur_scene(scene, 3),
    "motion_blur": lambda scene, _: ndimage.uniform_filter1d(scene, 17, 1),
    "distortion": warp_scene,
    "precipitation": add_rain,
    "lens_obstruction": add_mud,
    "lens_obstruction, covered": cover_lens,
    "fog": add_fog,
    "low_light": lambda scene, _: 0.15 * scene,
    "overexposure": lambda scene, _: 3 * scene + 20,
    "low_contrast": lambda scene, _: 110 + 0.25 * (scene - scene.mean()),
    "color_cast": lambda scene, _: scene * np.float32([0.5, 1.0, 1.2]),
    "no_signal": lambda scene, _: np.full_like(scene, 16),
    "healthy, parked truck": add_truck,
    "healthy, exposure": lambda scene, _: 0.7 * scene,
    "healthy, infrared": lambda scene, _: np.repeat(scene @ np.float32([[0.6], [0.5], [-0.1]]), 3, axis=2),
}
VARIANTS = ("healthy", "healthy, empty", "healthy, clock", *EFFECTS, "frozen", "moved", "corrupt")


def generate_frames(background: Image.Image, variant: str) -> Iterator[np.ndarray]:
    """Yield the uint8 frames of one camera."""
    generator = np.random.default_rng(0)
    panorama = convert_to_scene(ImageOps.fit(background, (WIDTH + PAN_PIXELS, HEIGHT), Image.Resampling.LANCZOS))
    for index in range(FRAME_COUNT):
        has_fault = index >= FAULT_INDEX
        left = PAN_PIXELS if has_fault and variant == "moved" else 0
        scene = panorama[:, left : left + WIDTH].copy()
        if variant not in ("healthy, empty", "healthy, clock"):
            scene[170:320, 15 * index : 15 * index + 50] = panorama[:150, :50][::-1]
        if has_fault and variant in EFFECTS:
            scene = EFFECTS[variant](scene, generator)
        if not (has_fault and variant == "frozen"):
            image = convert_to_image(scene + 1.5 * sample_noise(generator)[..., :1])
        if variant in ("healthy, clock", "no_signal"):
            ImageDraw.Draw(image).text((10, 8), f"2027-01-08 12:00:{index // FRAME_RATE:02}", "white", font_size=18)
        yield np.asarray(image)


def write_camera(path: Path, background: Image.Image, variant: str) -> None:
    """Encode one camera, with a keyframe every two seconds. The variant "corrupt" loses the end of one packet."""
    options = {"crf": "20", "preset": "veryfast", "g": str(2 * FRAME_RATE), "threads": "1"}
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, options=options, width=WIDTH, height=HEIGHT)
        for frame in generate_frames(background, variant):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    if variant == "corrupt":
        with av.open(path) as container:
            position, size = [(packet.pos, packet.size) for packet in container.demux()][FAULT_INDEX + 1]
        with path.open("r+b") as file:
            file.seek(position + size // 2)
            file.write(bytes(size - size // 2))
