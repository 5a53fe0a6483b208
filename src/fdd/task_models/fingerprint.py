"""The content hash of a PyTorch model."""

import hashlib

import torch
from torch import Tensor, nn


def compute_module_digest(description: str, module: nn.Module | None) -> str:
    """Return the SHA-256 of `description` followed by the bytes of each tensor in the state dict of `module`.

    Checkpoints and score caches store these digests, so the hashed bytes must not change.
    """
    digest = hashlib.sha256(description.encode())
    state = {} if module is None else module.state_dict()
    for tensor in state.values():
        if isinstance(tensor, Tensor):
            digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
