"""Padding and tiling, to apply a function with a fixed or limited input size to an image of any size."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

ImageFunction = Callable[[Tensor], Tensor]

TILE_SIZE = 896
HALO_SIZE = 128  # pixels of context on each side of a tile
ALIGNMENT = 16  # the stride of a U-Net's coarsest level


def reflect_pad(image: Tensor, height: int, width: int, top: int = 0, left: int = 0) -> Tensor:
    """Pad (B, C, H, W) by reflection: by `top` and `left`, then down and right to at least `height` by `width`.

    >>> reflect_pad(torch.tensor([[[[1.0, 2.0, 3.0]]]]), 1, 7, left=1).flatten().tolist()
    [2.0, 1.0, 2.0, 3.0, 2.0, 1.0, 2.0]
    """
    rows, columns = image.shape[-2:]
    bottom, right = torch.sym_max(height - top - rows, 0), torch.sym_max(width - left - columns, 0)
    # An exported graph with dynamic sizes takes the general path below, which is slower.
    if isinstance(rows + columns, int) and max(top, bottom) < rows and max(left, right) < columns:
        margins = (left, int(right), top, int(bottom))
        return functional.pad(image, margins, mode="reflect") if any(margins) else image
    for axis, length, before, after in ((2, rows, top, bottom), (3, columns, left, right)):
        indices = torch.arange(-before, length + after, device=image.device)
        image = image.index_select(axis, reflect_indices(indices, length))
    return image


def reflect_indices(indices: Tensor, length: Tensor | int, repeat_edge: bool = False) -> Tensor:
    """Map any `indices` into `range(length)` by reflection. `repeat_edge` selects NumPy's "symmetric" mode.

    >>> reflect_indices(torch.arange(-2, 5), 3).tolist(), reflect_indices(torch.arange(-2, 5), 3, True).tolist()
    ([2, 1, 0, 1, 2, 1, 0], [1, 0, 0, 1, 2, 2, 1])
    """
    offset = int(repeat_edge)
    period = (torch.zeros_like(indices) + 2 * (length - 1 + offset)).clamp(min=1)
    indices = torch.maximum(indices, -offset - indices) % period
    return torch.minimum(indices, period - offset - indices)


def reflect_pad_to_multiple(image: Tensor, multiple: int) -> Tensor:
    """Pad (B, C, H, W) by reflection until `multiple` divides H and W."""
    return reflect_pad(image, round_up(image.shape[-2], multiple), round_up(image.shape[-1], multiple))


def round_up(length: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `length`."""
    return (length + multiple - 1) // multiple * multiple


def blend_tiles(function: ImageFunction, image: Tensor, size: tuple[int, int], tiles_per_call: int) -> Tensor:
    """Apply `function`, which takes only `size`, to overlapping tiles of (B, C, H, W), and cross-fade the results.

    Each call gets up to `tiles_per_call` tiles of each image, ordered by image. The result is differentiable, and the
    backward pass needs the memory of one call.
    """
    height, width = image.shape[-2:]
    image = reflect_pad(image, *size)
    if image.shape[-2:] == size:
        return function(image)[..., :height, :width]
    regions = list(
        product(_make_overlapping_slices(image.shape[-2], size[0]), _make_overlapping_slices(image.shape[-1], size[1]))
    )
    window = _make_triangular_window(size[0], image.device)[:, None] * _make_triangular_window(size[1], image.device)
    tiles = torch.stack([image[..., rows, columns] for rows, columns in regions], 1)
    results = []
    for group in tiles.split(tiles_per_call, 1):
        flat = group.flatten(0, 1)
        recompute = image.requires_grad and len(regions) > tiles_per_call
        result = checkpoint(function, flat, use_reentrant=False) if recompute else function(flat)
        results.extend((result * window).unflatten(0, group.shape[:2]).unbind(1))
    total = image.new_zeros(*results[0].shape[:2], *image.shape[-2:])
    coverage = image.new_zeros(image.shape[-2:])
    for (rows, columns), result in zip(regions, results, strict=True):
        total[..., rows, columns] += result
        coverage[rows, columns] += window
    return (total / coverage)[..., :height, :width]


def stitch_tiles(
    function: Callable[[slice, slice], Tensor], reference: Tensor, size: int = TILE_SIZE, halo: int = HALO_SIZE
) -> Tensor:
    """Fill a tensor shaped like `reference` from `function(rows, columns)`, in tiles with `halo` pixels of context.

    The result equals one call on the full image if the receptive radius of `function` is at most `halo`. No call has
    more pixels than a square of `size` plus its halo. Of the grids within that limit, the one with the least overlap is
    used.
    """
    height, width = reference.shape[-2:]
    max_pixels = (size + 2 * halo) ** 2
    if torch.compiler.is_exporting() or height * width <= max_pixels:
        return function(slice(0, None), slice(0, None))
    grids = product(_generate_axis_splits(height, size, halo), _generate_axis_splits(width, size, halo))
    row_split, column_split = min(
        (grid for grid in grids if grid[0].max_length * grid[1].max_length <= max_pixels),
        key=lambda grid: grid[0].total_length * grid[1].total_length,
    )
    output = torch.empty_like(reference)
    for row, column in product(range(0, height, row_split.step), range(0, width, column_split.step)):
        top, left = max(row - halo, 0), max(column - halo, 0)
        bottom, right = row + row_split.step, column + column_split.step
        tile = function(slice(top, bottom + halo), slice(left, right + halo))
        output[..., row:bottom, column:right] = tile[..., row - top : bottom - top, column - left : right - left]
    return output


class _AxisSplit(NamedTuple):
    """An axis split every `step` pixels, with the maximum and the sum of its tiles' lengths, halos included."""

    step: int
    max_length: int
    total_length: int


def _generate_axis_splits(length: int, size: int, halo: int) -> Iterator[_AxisSplit]:
    """Yield splits into one tile, two, and so on until no tile exceeds `size`. Steps are rounded up to `ALIGNMENT`."""
    for count in range(1, math.ceil(length / size) + 1):
        max_step = size if count * size >= length else length
        step = min(round_up(math.ceil(length / count), ALIGNMENT), max_step)
        tile_lengths = [min(start + step + halo, length) - max(start - halo, 0) for start in range(0, length, step)]
        yield _AxisSplit(step, max(tile_lengths), sum(tile_lengths))


def _make_overlapping_slices(length: int, tile_size: int) -> list[slice]:
    """Return evenly spaced slices of `tile_size` that cover `length` and overlap by at least a quarter."""
    stride_count = math.ceil((length - tile_size) / (0.75 * tile_size))
    starts = (round(index * (length - tile_size) / max(stride_count, 1)) for index in range(stride_count + 1))
    return [slice(start, start + tile_size) for start in starts]


def _make_triangular_window(size: int, device: torch.device) -> Tensor:
    ascending = torch.arange(1, size + 1, device=device, dtype=torch.float32)
    return torch.minimum(ascending, ascending.flip(0))
