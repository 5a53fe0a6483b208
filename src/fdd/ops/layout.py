"""Conversion from the uint8 channels-last arrays of image libraries to the float batches that networks take."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def convert_uint8_to_batch(pixels: np.ndarray[Any, Any], device: torch.device | str = "cpu") -> Tensor:
    """Convert uint8 (H, W, C) or (B, H, W, C) `pixels` to contiguous float32 (B, C, H, W) in [0, 1] on `device`.

    >>> convert_uint8_to_batch(np.full((4, 6, 3), 255, np.uint8)).shape
    torch.Size([1, 3, 4, 6])
    """
    batch = torch.from_numpy(np.require(pixels, requirements=("C", "W"))).to(device).reshape(-1, *pixels.shape[-3:])
    return batch.permute(0, 3, 1, 2).contiguous().float() / 255
