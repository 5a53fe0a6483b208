"""Device selection, the fastest dtype of a device, and transfers between host and device."""

import torch
from torch import Tensor

from fdd.errors import SettingError


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device `name`, after testing it. None and "auto" select CUDA if it is available, or else the CPU."""
    if name is None or name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.ones(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SettingError(f"device '{name}' is not available; use 'cpu', 'cuda' or 'cuda:N'") from error


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy to a GPU uses pinned memory, so that it does not block the host."""
    if tensor.is_cpu and device.type == "cuda":
        # An expanded tensor, whose elements share memory, cannot be pinned.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_host(tensor: Tensor) -> Tensor:
    """Return `tensor` on the CPU, synchronously. A copy from a GPU is in pinned memory, so clone it to retain it."""
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor) if tensor.is_cuda else tensor.cpu()


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the hardware supports it natively, and otherwise float32, since emulation is slower."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        has_bfloat16 = (
            device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
        )
    return torch.bfloat16 if has_bfloat16 else torch.float32


def enable_mixed_precision(device: torch.device) -> torch.autocast:
    """Return a context in which convolutions with float32 weights run in the dtype of `get_fastest_dtype`."""
    return torch.autocast(device.type, torch.bfloat16, enabled=get_fastest_dtype(device) == torch.bfloat16)
