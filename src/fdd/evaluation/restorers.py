"""Building and running the restorers of the compared methods."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fdd.errors import ModelError
from fdd.evaluation.methods import Method, RestorerSource
from fdd.media.conversion import MAX_FLOAT_VALUE, MIN_FLOAT_VALUE
from fdd.restorer import Settings
from fdd.runtime.cluster import select_driver_device
from fdd.task_models.sources import call_factory


class RestorerSet:
    """One restorer for each distinct `Method.restorer`. `ray` is the cluster's address if this is its driver."""

    def __init__(self, methods: Sequence[Method], device: torch.device, ray: str | None) -> None:
        sources = dict.fromkeys(method.restorer for method in methods if method.restorer is not None)
        self._restorers = {source: _build_restorer(source, device, ray) for source in sources}

    def get_restorer(self, source: RestorerSource) -> Callable[[Tensor], Tensor]:
        """Return the restorer that was built from `source`."""
        return self._restorers[source]

    @torch.no_grad()
    def restore_images(self, method: Method, images: Tensor) -> Tensor:
        """Apply the restorer of `method`, if it has one, to (B, 3, H, W) `images` in [0, 1]."""
        if method.restorer is None:
            return images
        restorer = self._restorers[method.restorer]
        if isinstance(method.restorer, Settings):
            return restorer(images)
        # A user's restorer may mix the images of a batch, so it gets one at a time.
        return torch.cat([_validate_output(restorer(image.clone()), image, method.name) for image in images.split(1)])


def _build_restorer(source: RestorerSource, device: torch.device, ray: str | None) -> Callable[[Tensor], Tensor]:
    if isinstance(source, Settings):
        return replace(source, device=select_driver_device(source.device, ray)).restorer()
    restorer = call_factory(source) if isinstance(source, str) else source
    return restorer.eval().to(device) if isinstance(restorer, torch.nn.Module) else restorer


def _validate_output(output: object, image: Tensor, method_name: str) -> Tensor:
    """Return `output` with the dtype and device of `image`. Raises `ModelError` on a wrong shape or range."""
    if not isinstance(output, Tensor) or output.shape != image.shape:
        actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ModelError(f"{method_name} returned {actual}; expected a tensor of shape {tuple(image.shape)}")
    if not MIN_FLOAT_VALUE <= output.min() <= output.max() <= MAX_FLOAT_VALUE:
        raise ModelError(
            f"{method_name} returned values from {output.min():.3g} to {output.max():.3g}; expected [0, 1]"
        )
    return output.to(image)
