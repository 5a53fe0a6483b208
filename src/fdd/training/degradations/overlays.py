"""Overlays that are not degradations: timestamps, captions, lamps and borders."""

import string
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from fdd.ops.layout import convert_uint8_to_batch
from fdd.training.rng import Rng


def sample_overlay(like: Tensor, rng: Rng) -> tuple[Tensor, Tensor]:
    """Return the (1, 3, H, W) colors and the (1, 1, H, W) opacity of a random overlay for the batch `like`."""
    height, width = like.shape[-2:]
    canvas = Image.new("RGBA", (width, height))
    overlay_types = rng.host.choices(("caption", "lamps", "border"), (3, 2, 1.5), k=rng.host.choice((1, 1, 2)))
    if "lamps" in overlay_types:
        _draw_lamps(canvas, rng)
    if "border" in overlay_types:
        _draw_border(canvas, rng)
    if "caption" in overlay_types:
        _draw_caption(canvas, rng)
    colors, opacity = convert_uint8_to_batch(np.asarray(canvas), rng.device).split([3, 1], 1)
    return colors, opacity


@cache
def load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Load Pillow's default font at `size`."""
    return ImageFont.load_default(size)


def _draw_lamps(canvas: Image.Image, rng: Rng) -> None:
    for _ in range(rng.host.randint(1, 6)):
        center = rng.host.uniform(0, canvas.width), rng.host.uniform(0, 0.7 * canvas.height)
        radius = canvas.width * rng.host.uniform(0.008, 0.05)
        ImageDraw.Draw(canvas).circle(center, radius, (255, rng.host.randint(215, 255), rng.host.randint(150, 255)))


def _draw_border(canvas: Image.Image, rng: Rng) -> None:
    width, height = canvas.size
    gray_level = rng.host.choice((0, 0, 16, 114, 114, 128, 255))
    fraction = rng.host.uniform(0.02, 0.22)
    margins = (fraction * width, 0), (0, fraction * height), (fraction * width / 3, fraction * height / 3)
    left, top = map(round, rng.host.choice(margins))
    mask = Image.new("L", canvas.size, 255)
    mask.paste(0, (left, top, width - left, height - top))
    canvas.paste((gray_level, gray_level, gray_level, 255), mask=mask)


def _draw_caption(canvas: Image.Image, rng: Rng) -> None:
    text = "".join(rng.host.choices(string.digits * 3 + "CAM:-/  ", k=rng.host.randint(5, 22)))
    size = rng.host.uniform(0.035, 0.1)
    position = rng.host.uniform(0, 0.5) * canvas.width, rng.host.choice((0.02, 0.97 - 1.2 * size)) * canvas.height
    foreground, background = rng.host.choice((("white", "black"),) * 4 + (("yellow", "black"), ("black", "white")))
    font = load_font(max(5, round(size * canvas.height)))
    draw = ImageDraw.Draw(canvas)
    if rng.sample_bool(0.4):
        draw.rectangle(draw.textbbox(position, text, font, stroke_width=2), background)
    stroke_width = int(rng.sample_bool(0.3))
    stroke_color = rng.host.choice((foreground, background))
    draw.text(position, text, foreground, font, stroke_width=stroke_width, stroke_fill=stroke_color)
