"""Luma, gray images, and the color statistics that ImageNet models normalize by."""

import torch
from torch import Tensor

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def compute_luma(image: Tensor) -> Tensor:
    """Return the (B, 1, H, W) luma of an RGB image, with JPEG's weights."""
    red, green, blue = image[:, :, None].unbind(1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def preserve_grayscale(original: Tensor, restored: Tensor) -> Tensor:
    """Return `restored`, converted to gray for each image that is gray in `original`. Both are (B, 3, H, W)."""
    red, green, blue = original.unbind(1)
    is_gray = ((red == green) & (red == blue)).flatten(1).all(1)
    if restored.is_cpu and not torch.compiler.is_exporting() and not is_gray.any():  # a GPU would have to sync
        return restored
    return torch.where(is_gray[:, None, None, None], compute_luma(restored).clamp_(0, 1), restored)
