"""Synthetic clean images that the default method must not change: documents, screenshots and barcodes."""

import random
import string

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from fdd.ops.layout import convert_uint8_to_batch
from fdd.training.degradations.fields import convolve_image, make_gaussian_kernel, sample_smooth_field
from fdd.training.degradations.overlays import load_font
from fdd.training.rng import Rng

Color = tuple[int, ...]

CHARACTERS = string.ascii_letters + string.digits + " " * 14 + ".-"  # repeated spaces give word-length runs


def sample_graphics(count: int, size: int, rng: Rng) -> Tensor:
    """Return (count, 3, size, size) graphics in [0, 1], as rendered, scanned or photographed."""
    render = rng.host.choices((_render_page, _render_screen, _render_barcode), (5, 1.5, 3))[0]
    pixels = [np.asarray(render(size, rng.host)) for _ in range(count)]
    images = convert_uint8_to_batch(np.stack(pixels), rng.device)
    if render is _render_screen or rng.sample_bool(0.25):
        return images
    if render is _render_barcode and rng.sample_bool(0.7):
        return _simulate_phone_capture(images, rng)
    paper = sample_smooth_field(images, size * rng.sample_uniform(0.05, 0.4, images), rng)
    paper = paper * rng.sample_uniform(0, 1, images) ** 3
    lighting = 1 - rng.sample_mask(0.2, images) * rng.sample_uniform(0, 0.45, images) + 0.05 * paper
    return (convolve_image(images, make_gaussian_kernel(rng.sample_uniform(0.3, 1.1, images))) * lighting).clamp(0, 1)


def _simulate_phone_capture(images: Tensor, rng: Rng) -> Tensor:
    """Blur, lower the contrast and light unevenly. A barcode reader tolerates that better than an expert's output."""
    blurred = convolve_image(images, make_gaussian_kernel(rng.sample_uniform(0.4, 2.2, images)))
    shade = sample_smooth_field(images, images.shape[-1] * rng.sample_uniform(0.15, 0.4, images), rng)
    light = rng.sample_uniform(0.5, 0.95, images) * (1 + rng.sample_uniform(0, 0.2, images) * shade)
    tint = 1 + rng.sample_mask(0.5, images) * rng.sample_uniform(-0.1, 0.1, images, channels=3)
    black_level = rng.sample_uniform(0, 0.4, images)
    return (torch.lerp(black_level, torch.ones_like(blurred), blurred) * light * tint).clamp(0, 1)


def _render_page(size: int, host_rng: random.Random) -> Image.Image:
    white = host_rng.choice((255, 255, host_rng.randint(222, 255)))
    paper_color = white, white - host_rng.randint(0, 3), white - host_rng.choice((0, 0, 4, 12))
    page = Image.new("RGB", (size, size), paper_color)
    gray = round(host_rng.random() ** 1.5 * 190)
    text_color = (gray, gray, gray + host_rng.choice((0, 0, 0, 50)))
    _draw_text(ImageDraw.Draw(page), size, text_color, host_rng)
    if host_rng.random() < 0.5:  # a small document on a larger, blank scanner bed
        document = page.resize([round(size * host_rng.uniform(0.25, 0.9)) for _ in range(2)], Image.Resampling.BOX)
        page.paste((white,) * 3, (0, 0, size, size))
        page.paste(document, (host_rng.randint(0, size - document.width), host_rng.randint(0, size - document.height)))
    elif host_rng.random() < 0.4:  # creases, and the shadow of an edge
        for _ in range(host_rng.randint(1, 4)):
            endpoints = [host_rng.choice((0, size * host_rng.random(), size)) for _ in range(4)]
            line_level = host_rng.choice((host_rng.randint(0, 200), white - 25))
            ImageDraw.Draw(page).line(endpoints, (line_level,) * 3, host_rng.randint(1, 3))
    angle = host_rng.choice((0, host_rng.uniform(-3, 3)))
    return page.rotate(angle, Image.Resampling.BILINEAR, fillcolor=(white,) * 3)


def _render_screen(size: int, host_rng: random.Random) -> Image.Image:
    background, text_color = host_rng.choice(((host_rng.randint(0, 45), 220), (host_rng.randint(235, 255), 30)))
    screen = Image.new("RGB", (size, size), (background,) * 3)
    draw = ImageDraw.Draw(screen)
    for _ in range(host_rng.randint(0, 8)):
        left, top = host_rng.uniform(-0.2, 0.9) * size, host_rng.uniform(-0.2, 0.9) * size
        deviation = host_rng.choice((20, 20, 200))
        color = tuple(min(255, abs(background + host_rng.randint(-deviation, deviation))) for _ in range(3))
        draw.rectangle(
            (left, top, left + size * host_rng.random(), top + size * host_rng.random() / 2), color, (128,) * 3
        )
    _draw_text(draw, size, (text_color,) * 3, host_rng)
    return screen


def _render_barcode(size: int, host_rng: random.Random) -> Image.Image:
    """Render a 1-D or 2-D barcode on a label."""
    cell_count = host_rng.randint(21, 70)
    shape = (cell_count, host_rng.choice((1, cell_count)))
    code = Image.frombytes("L", shape, bytes(host_rng.choices((host_rng.randint(0, 70), 250), k=shape[0] * shape[1])))
    width = round(size * host_rng.uniform(0.4, 0.95))
    height = width if shape[1] > 1 else round(width * host_rng.uniform(0.3, 0.8))
    label = Image.new("RGB", (size, size), (250,) * 3)
    if host_rng.random() < 0.5:
        _draw_text(ImageDraw.Draw(label), size, (30,) * 3, host_rng)
    label.paste(code.resize((width, height), Image.Resampling.NEAREST), ((size - width) // 2, (size - height) // 2))
    angle = host_rng.choice((0, 90, host_rng.uniform(-20, 20)))
    return label.rotate(angle, Image.Resampling.BILINEAR, fillcolor=(250,) * 3)


def _draw_text(draw: ImageDraw.ImageDraw, size: int, text_color: Color, host_rng: random.Random) -> None:
    height = round(6 * 5 ** host_rng.random())
    line_probability = host_rng.uniform(0.15, 1)
    for top in range(host_rng.randint(0, size // 4), size, round(height * host_rng.uniform(1.15, 2))):
        if host_rng.random() < line_probability:
            line = "".join(host_rng.choices(CHARACTERS, k=2 * size // height))
            start = size * host_rng.choice((0.03, 0.1, host_rng.random() / 2))
            draw.text((start, top), line[: host_rng.randint(3, max(3, len(line)))], text_color, load_font(height))
