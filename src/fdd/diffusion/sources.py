"""Loading a `Prior` from a path or a model name."""

from pathlib import Path

import torch

from fdd.diffusion.adm import load_adm
from fdd.diffusion.hub import load_diffusers
from fdd.diffusion.prior import Prior
from fdd.diffusion.small import SmallPrior
from fdd.errors import PriorError
from fdd.runtime.weights import load_weights

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt")


def load_prior(source: str | Path | None = None, dtype: torch.dtype = torch.float32) -> Prior:
    """Load a file from `fdd train prior`, an ADM checkpoint, or a diffusers directory or hub name.

    With no `source`, load the pretrained prior.
    """
    if source is not None:
        path = Path(source)
        if path.suffix in CHECKPOINT_SUFFIXES:
            if not path.is_file():
                raise PriorError(f"{path}: no such checkpoint")
            return load_adm(path, dtype)
        if path.suffix != ".safetensors" and not path.is_file():
            return load_diffusers(str(source), dtype)
    network = load_weights(SmallPrior, source).requires_grad_(False)
    if network.config.classes:
        raise PriorError(f"{source} is conditional on labels; use it only as the --label-prior of diffusion-tta")
    network.trunk.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Prior(network, has_margin=network.config.margin > 1)
