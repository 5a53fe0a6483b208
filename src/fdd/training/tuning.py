"""Fine-tuning the default method for one frozen model, from clean images and without labels."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fdd.errors import ModelError
from fdd.fast.families import Family
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import restore_images
from fdd.runtime.devices import enable_mixed_precision
from fdd.training.dataset import ImageDataset
from fdd.training.degradations import camera
from fdd.training.degradations.catalog import DEGRADATION_TYPES
from fdd.training.degradations.chains import DegradationSampler
from fdd.training.fast_objective import FastObjective
from fdd.training.rng import Rng

AGREEMENT_WEIGHT = 4.0
VALIDATION_CROP_SIZE = 384


class Disagreement:
    """The distance between a model's outputs on restored and on clean images, over all its float output tensors."""

    def __init__(self, model: Callable[[Tensor], Any]) -> None:
        self.model = model

    def __call__(self, restored: Tensor, clean: Tensor) -> Tensor:
        with torch.no_grad(), enable_mixed_precision(clean.device):
            targets = list(_iterate_float_tensors(self.model(clean)))
        with enable_mixed_precision(clean.device):
            outputs = _iterate_float_tensors(self.model(restored))
        terms = [
            _compute_output_distance(prediction.float(), target.float())
            for prediction, target in zip(outputs, targets, strict=True)
            if prediction.shape == target.shape
        ]
        if not terms or (restored.requires_grad and not any(term.requires_grad for term in terms)):
            raise ModelError(
                "tuning needs a PyTorch model that returns float tensors that are differentiable in its input"
            )
        return AGREEMENT_WEIGHT * torch.stack(terms).mean()


class TuningObjective(FastObjective):
    """Trains the experts on the model's `Disagreement`, and the gate on the user's clean images.

    Faint noise barely changes a model's output, so its expert is not tuned.
    """

    def __init__(self, network: FastNetwork, batch: int, crop: int, model: Callable[[Tensor], Any]) -> None:
        experts = [family.name for family in network.config.families if not family.amplify]
        disagreement = Disagreement(model)
        super().__init__(
            network,
            batch,
            crop,
            parts=("gate", *experts, *experts),
            feature_loss=lambda restored, clean, _: disagreement(restored, clean),
            sampler=DegradationSampler(),
        )

    def sample_clean_groups(self, dataset: ImageDataset, step: int, rng: Rng, family: Family) -> list[Tensor]:
        """Sample crops at the original scale and colors, which are the model's input distribution."""
        return list(dataset.sample_crops(step, self.batch, self.crop, rng, rescale=False).chunk(4))


@torch.no_grad()
def compute_validation_error(network: FastNetwork, model: Callable[[Tensor], Any], dataset: ImageDataset) -> float:
    """Return the mean `Disagreement` of the full pipeline on `dataset`, clean and under every degradation type."""
    degradations = [*(entry.apply for entry in DEGRADATION_TYPES.values()), None, None]
    disagreement = Disagreement(model)
    losses = []
    for index, degrade in enumerate(degradations):
        rng = Rng(f"trial/{index}", dataset.device)  # the key determines the samples, and so the reported error
        pixels = dataset.load(index % len(dataset.paths))[0]
        clean = pixels[..., :VALIDATION_CROP_SIZE, :VALIDATION_CROP_SIZE].contiguous() / 255
        image = clean
        if degrade is not None:
            image = camera.simulate_storage(degrade(clean, rng.sample_uniform(0.4, 1, clean), rng), rng)
        losses.append(disagreement(restore_images(network, image), clean))
    return float(torch.stack(losses).mean()) / AGREEMENT_WEIGHT


def _compute_output_distance(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the log relative squared error, averaged with the log KL divergence of the softmax over any channels."""
    row_count = len(target) if target.ndim > 1 else 1
    error = (prediction - target).square().reshape(row_count, -1).mean(1) / (target.var(correction=0) + 1e-8)
    if target.ndim < 2 or target.shape[1] == 1:
        return (error + 0.01).log().mean()
    divergence = functional.kl_div(prediction.log_softmax(1), target.log_softmax(1), reduction="none", log_target=True)
    return ((error + 0.01).log() + (divergence.sum(1).reshape(row_count, -1).mean(1) + 0.05).log()).mean() / 2


def _iterate_float_tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        if output.is_floating_point() and output.numel():
            yield output
    elif isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _iterate_float_tensors(item)
