"""Antialiased resizing that runs on any device and exports to any ONNX runtime."""

import torch
from torch import Tensor
from torch.nn import functional


def resize_antialiased(images: Tensor, size: int) -> Tensor:
    """Return (B, C, size, size) from float32 (B, C, H, W) of any size, by a triangle filter."""
    if images.is_cpu and not torch.compiler.is_exporting():
        return functional.interpolate(images, (size, size), mode="bilinear", antialias=True)
    # The same filter as two products. Most ONNX runtimes cannot antialias, and CUDA's kernel fails on large frames.
    rows, columns = (_make_triangle_filter(length, size, images.device) for length in images.shape[-2:])
    return rows @ images @ columns.T


def _make_triangle_filter(length: int, size: int, device: torch.device) -> Tensor:
    positions = torch.arange(length, device=device).float() + 0.5
    scale = (positions[-1:] + 0.5) / size
    centers = (torch.arange(size, device=device).float()[:, None] + 0.5) * scale
    taps = (1 - (positions - centers).abs() / scale.clamp(min=1)).clamp(min=0)
    return taps / taps.sum(1, keepdim=True)
