"""A grid with degraded images in the top row and their restorations in the bottom row."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageOps


def render_comparison_grid(columns: Sequence[tuple[str, Image.Image, Image.Image]], size: tuple[int, int]) -> bytes:
    """Return a JPEG of `columns`, each (caption, degraded, restored). Images are fitted to `size`, (width, height)."""
    width, height = size
    grid = Image.new("RGB", (width * len(columns), 2 * height))
    draw = ImageDraw.Draw(grid)
    for column, (name, *images) in enumerate(columns):
        for row, (image, caption) in enumerate(zip(images, (name, "restored"), strict=True)):
            grid.paste(ImageOps.fit(image, size), (width * column, height * row))
            text_position = width * column + 8, height * (row + 1) - 30
            draw.text(text_position, caption, "white", font_size=20, stroke_width=2, stroke_fill="black")
    grid.save(file := io.BytesIO(), "JPEG", quality=88)
    return file.getvalue()
