"""Detection and removal of the constant-color borders that letterboxing and padding add to an image."""

from typing import NamedTuple

import torch
from torch import Tensor

from fdd.ops.tiling import reflect_indices

SAMPLES_PER_LINE = 48  # pixels sampled in each row or column
MIN_BORDER_FRACTION = 0.7  # of a border line's pixels that have the border color; a caption may cover the rest
MAX_CONTENT_FRACTION = 0.4  # the same in the first content line: an overexposed sky does not end in a straight edge


class Borders(NamedTuple):
    """The source index of each row, (B, H), and column, (B, W): its own, or in a border that of its reflection."""

    rows: Tensor
    columns: Tensor

    def fill(self, image: Tensor) -> Tensor:
        """Return (B, C, H, W) with its content reflected over its borders."""
        image = image.gather(2, self.rows[:, None, :, None].expand_as(image))
        return image.gather(3, self.columns[:, None, None, :].expand_as(image))

    def copy_borders(self, image: Tensor, original: Tensor) -> Tensor:
        """Return `image` with the borders of `original`."""
        rows, columns = (indices == torch.arange(indices.shape[1], device=indices.device) for indices in self)
        return torch.where(rows[:, None, :, None] & columns[:, None, None, :], image, original)


def find_borders(image: Tensor) -> Borders | None:
    """Find the borders of (B, C, H, W). Return None if there are none, except on a GPU, where that needs a sync.

    >>> padded = torch.nn.functional.pad(torch.rand(1, 3, 5, 8), (0, 0, 2, 0), value=0.5)
    >>> find_borders(padded).rows.tolist()
    [[3, 2, 2, 3, 4, 5, 6]]
    """
    row_sizes = _measure_border_sizes(image)
    column_sizes = _measure_border_sizes(image.transpose(2, 3))
    if image.is_cpu and not torch.compiler.is_exporting() and not torch.cat([row_sizes, column_sizes]).any():
        return None
    return Borders(_make_source_indices(row_sizes, image.shape[2]), _make_source_indices(column_sizes, image.shape[3]))


def fill_borders(image: Tensor) -> Tensor:
    """Return (B, C, H, W) with its content reflected over any borders."""
    borders = find_borders(image)
    return image if borders is None else borders.fill(image)


def _measure_border_sizes(image: Tensor) -> Tensor:
    """Return (2, B, 1): the row counts of the top border and of the bottom border."""
    height, width = image.shape[-2:]
    samples = image.index_select(3, torch.arange(SAMPLES_PER_LINE, device=image.device) * width // SAMPLES_PER_LINE)
    samples = torch.stack([samples, samples.flip(2)])
    fractions = ((samples - samples[..., :1, :1]).abs().amax(2) < 1e-3).float().mean(3)
    rows = torch.arange(height, device=image.device)
    sizes = torch.where(fractions < MIN_BORDER_FRACTION, rows, height - 1).amin(2, keepdim=True)
    is_border = (fractions.gather(2, sizes) < MAX_CONTENT_FRACTION) & (sizes > 1)
    has_content = 8 * (sizes * is_border).sum(0) < 7 * height
    return sizes * (is_border & has_content)


def _make_source_indices(sizes: Tensor, length: int) -> Tensor:
    before, after = sizes
    indices = torch.arange(length, device=sizes.device) - before
    return before + reflect_indices(indices, length - before - after, repeat_edge=True)
