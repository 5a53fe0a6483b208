"""The 2D Fourier transform of real (..., H, W) tensors, where H and W are multiples of 16.

An exported graph computes it by matrix products: ONNX Runtime's DFT is ten times slower, and many runtimes have none.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

RADIX = 16


def compute_rfft2(values: Tensor) -> Tensor:
    """Compute `torch.fft.rfft2`, in a form that can be exported."""
    if not torch.compiler.is_exporting():
        return torch.fft.rfft2(values)
    bin_count = values.shape[-1] // 2 + 1
    along_rows = _transform_columns(values.mT[..., None, :, :], sign=-1)[..., :bin_count, :]
    return torch.complex(*_transform_columns(along_rows.mT, sign=-1).unbind(-3))


def compute_irfft2(spectrum: Tensor) -> Tensor:
    """Compute `torch.fft.irfft2`, in a form that can be exported."""
    if not torch.compiler.is_exporting():
        return torch.fft.irfft2(spectrum)
    height, bin_count = spectrum.shape[-2:]
    width = 2 * (bin_count - 1)
    index = torch.arange(bin_count)
    # Each column except the first and the last also represents its complex conjugate.
    scale = (1 + ((index > 0) & (index < bin_count - 1)).float()) / (height * width)
    half = _transform_columns(scale * torch.stack([spectrum.real, spectrum.imag], -3), sign=1).mT
    return _transform_columns(functional.pad(half, (0, 0, 0, width - bin_count)), sign=1, output_parts=1).squeeze(-3).mT


def _transform_columns(values: Tensor, sign: int, output_parts: int = 2) -> Tensor:
    """Transform (..., P, N, columns) along N. P and `output_parts` are 1 for real values, and 2 for complex ones.

    One Cooley-Tukey decomposition, N = RADIX * sub_length, reduces the multiplications to a tenth.
    """
    *batch, input_parts, length, column_count = values.shape
    sub_length = length // RADIX
    coarse, fine = torch.arange(RADIX), torch.arange(sub_length)
    first_stage = _make_rotation_matrices(sign * coarse[:, None] * coarse, RADIX)[:, :input_parts].permute(2, 0, 1, 3)
    bins = coarse[:, None] + RADIX * fine
    second_stage = _make_rotation_matrices(sign * bins[..., None] * fine, length)[:output_parts].permute(2, 0, 3, 1, 4)
    first_stage = first_stage.reshape(2 * RADIX, input_parts * RADIX)
    second_stage = second_stage.reshape(RADIX, output_parts * sub_length, 2 * sub_length)
    values = first_stage @ values.reshape(-1, input_parts * RADIX, sub_length * column_count)
    values = second_stage @ values.reshape(-1, RADIX, 2 * sub_length, column_count)
    return values.transpose(1, 2).reshape(*batch, output_parts, length, column_count)


def _make_rotation_matrices(steps: Tensor, period: int) -> Tensor:
    """Return the (2, 2, ...) matrices that rotate (real, imaginary) by 2 pi * `steps` / `period`."""
    # The modulo is computed in integers, because float32 would lose the angle's precision.
    angles = 2 * math.pi * (steps % torch.full_like(steps, period)).float() / period
    cosines, sines = angles.cos(), angles.sin()
    return torch.stack([torch.stack([cosines, -sines]), torch.stack([sines, cosines])])
