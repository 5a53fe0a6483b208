"""Contrast-limited adaptive histogram equalization, with the algorithm of OpenCV's `createCLAHE`.

It is written in PyTorch so that it needs no OpenCV, whose wheels overwrite each other.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

LEVEL_COUNT = 256
# From linear sRGB to XYZ, relative to the D65 white point.
RGB_TO_XYZ = ((0.433953, 0.376219, 0.189828), (0.212671, 0.715160, 0.072169), (0.017758, 0.109477, 0.872765))
LAB_DELTA = 6 / 29


@dataclass(frozen=True)
class Clahe:
    """Equalize the CIELAB lightness of (B, 3, H, W) images in [0, 1], on `tile_count` tiles along each axis."""

    clip_limit: float = 2.0
    tile_count: int = 8

    def __call__(self, images: Tensor) -> Tensor:
        matrix = images.new_tensor(RGB_TO_XYZ)
        linear = torch.where(images > 0.04045, ((images + 0.055) / 1.055) ** 2.4, images / 12.92)
        xyz = torch.einsum("ij,bjhw->bihw", matrix, linear)
        compressed = torch.where(xyz > LAB_DELTA**3, xyz ** (1 / 3), xyz / (3 * LAB_DELTA**2) + 4 / 29)
        lightness = 1.16 * compressed[:, 1] - 0.16
        equalized = torch.stack([self.equalize(levels) for levels in (255 * lightness).round().clamp(0, 255).long()])
        # a* and b* are differences between the three compressed channels, so a common offset changes L* alone.
        compressed = compressed + (equalized / 255 - lightness)[:, None] / 1.16
        xyz = torch.where(compressed > LAB_DELTA, compressed**3, 3 * LAB_DELTA**2 * (compressed - 4 / 29))
        linear = torch.einsum("ij,bjhw->bihw", matrix.inverse(), xyz).clamp(0, 1)
        return torch.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)

    def equalize(self, levels: Tensor) -> Tensor:
        """Map (H, W) integer `levels` from 0 to 255 to equalized float levels in the same range."""
        tiles = self._split_tiles(levels)
        tables = self._compute_lookup_tables(tiles.flatten(2).flatten(0, 1)).unflatten(0, tiles.shape[:2])
        # Each pixel interpolates between the tables of the four nearest tile centers.
        rows, columns = (
            (torch.arange(length, device=levels.device) / tile_length - 0.5).clamp(0, self.tile_count - 1)
            for length, tile_length in zip(levels.shape, tiles.shape[2:], strict=True)
        )
        upper, lower = (
            torch.lerp(
                tables[row.long()[:, None], columns.floor().long(), levels],
                tables[row.long()[:, None], columns.ceil().long(), levels],
                columns.frac(),
            )
            for row in (rows.floor(), rows.ceil())
        )
        return torch.lerp(upper, lower, rows.frac()[:, None]).round()

    def _split_tiles(self, levels: Tensor) -> Tensor:
        """Return (tile_count, tile_count, h, w). Like OpenCV, pad both axes if either is not divisible."""
        count, (height, width) = self.tile_count, levels.shape
        if height % count or width % count:
            padding = (0, count - width % count, 0, count - height % count)
            mode = "reflect" if min(height, width) > count else "replicate"
            levels = functional.pad(levels[None].float(), padding, mode)[0].long()
        return levels.unflatten(1, (count, -1)).unflatten(0, (count, -1)).transpose(1, 2)

    def _compute_lookup_tables(self, tiles: Tensor) -> Tensor:
        """Return the (T, 256) scaled cumulative histograms of (T, pixels) `tiles`, after clipping."""
        pixel_count = tiles.shape[1]
        histograms = tiles.new_zeros(len(tiles), LEVEL_COUNT).scatter_add_(1, tiles, torch.ones_like(tiles))
        histograms = histograms.clamp(max=max(1, int(self.clip_limit * pixel_count / LEVEL_COUNT)))
        excess = pixel_count - histograms.sum(1, keepdim=True)
        # Every bin gets an equal part of the excess, and evenly spaced bins get one count of the remainder.
        remainder, bins = excess % LEVEL_COUNT, torch.arange(LEVEL_COUNT, device=tiles.device)
        step = LEVEL_COUNT // remainder.clamp(min=1)
        histograms += excess // LEVEL_COUNT + ((bins % step == 0) & (bins // step < remainder))
        return (histograms.cumsum(1) * (255 / pixel_count)).round()
