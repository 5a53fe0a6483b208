"""Batching that fits in memory, and in which an image's result does not depend on the other images."""

from collections.abc import Callable

import torch
from torch import Tensor

from fdd.errors import ImageError
from fdd.runtime.devices import to_device


def compute_batch_size(images: Tensor, cpu_pixels: int, gpu_pixels: int) -> int:
    """Return how many images of this size fit their device's pixel budget, independently of `len(images)`."""
    pixel_budget = cpu_pixels if images.device.type == "cpu" else gpu_pixels
    return max(1, pixel_budget // max(images.shape[-2] * images.shape[-1], 32 * 32))


def map_fixed_batches(function: Callable[..., Tensor], batch_size: int, *batches: Tensor) -> Tensor:
    """Call `function` on `batch_size` rows of the `batches` at a time, padding the last call with copies.

    Convolution libraries select their algorithm, and with it their rounding, by shape. With a constant shape, an
    image's result is bit-identical alone and in any batch.

    >>> map_fixed_batches(lambda rows: rows * len(rows), 2, torch.tensor([1, 2, 3])).tolist()
    [2, 4, 6]
    """
    if not len(batches[0]):
        return function(*(batch.new_zeros(1, *batch.shape[1:]) for batch in batches))[:0]
    results = []
    for chunks in zip(*(batch.split(batch_size) for batch in batches), strict=True):
        row_count = len(chunks[0])
        if row_count < batch_size:
            chunks = tuple(
                torch.cat([chunk, chunk[-1:].expand(batch_size - row_count, *chunk.shape[1:])]) for chunk in chunks
            )
        results.append(function(*chunks)[:row_count])
    return results[0] if len(results) == 1 else torch.cat(results)


def apply_to_masked_rows(
    function: Callable[..., Tensor], mask: Tensor, batch: Tensor, *extra_batches: Tensor
) -> Tensor:
    """Return `batch`, with the rows in `mask` replaced by `function` of those rows of `batch` and `extra_batches`.

    `mask` is on the host, so no GPU synchronization is needed.

    >>> apply_to_masked_rows(torch.neg, torch.tensor([False, True]), torch.tensor([1, 2])).tolist()
    [1, -2]
    """
    rows = mask.nonzero()[:, 0]
    if len(rows) == 0:
        return batch
    if len(rows) == len(batch):
        return function(batch, *extra_batches)
    selected = (tensor.index_select(0, to_device(rows, tensor.device)) for tensor in (batch, *extra_batches))
    return batch.index_copy(0, to_device(rows, batch.device), function(*selected))


def retry_on_out_of_memory(attempt: Callable[[int], Tensor]) -> Tensor:
    """Return `attempt(1)`. On GPU out-of-memory errors, retry with 2, 4 and 8: the divisor of the tile size."""
    for divisor in (1, 2, 4, 8):
        try:
            return attempt(divisor)
        except torch.OutOfMemoryError:
            continue
    raise ImageError("the image does not fit in GPU memory even at the minimum tile size; use device='cpu'")
