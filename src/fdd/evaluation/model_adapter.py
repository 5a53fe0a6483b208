"""Predictions of the methods that adapt the task model instead of restoring its input."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from fdd.diffusion.small import SmallPrior
from fdd.errors import SettingError
from fdd.evaluation.adabn import adapt_statistics, override_statistics
from fdd.evaluation.adaptation import run_diffusion_tta, run_tent
from fdd.evaluation.corruptions import Condition
from fdd.evaluation.data.samples import Sample
from fdd.evaluation.loading import SampleLoader, ScoringInput
from fdd.evaluation.methods import Method
from fdd.runtime.weights import load_weights
from fdd.training.feature_statistics import Statistics

ADABN_BATCH_SCALE = 4


class ModelAdapter:
    """Holds Diffusion-TTA's prior, and AdaBN's statistics of `reference_samples` under each condition."""

    def __init__(
        self,
        loader: SampleLoader,
        methods: Sequence[Method],
        reference_samples: Sequence[Sample],
        prior_path: str | None,
    ) -> None:
        self.prior_path = prior_path
        self._loader = loader
        self._loaded = loader.loaded
        self._reference_samples = reference_samples
        self._get_adabn_statistics = cache(self._compute_adabn_statistics)
        uses_prior = any(method.adaptation == "diffusion-tta" for method in methods)
        self._prior = self._load_prior() if uses_prior else None

    def predict(self, adaptation: str, inputs: Sequence[ScoringInput]) -> list[Any]:
        """Return the prediction on each of `inputs` under `adaptation`, which is one of `methods.ADAPTATIONS`."""
        model = self._loaded.model
        assert model is not None and model.module is not None
        if adaptation == "tent":
            return [run_tent(model, item.image[None])[0] for item in inputs]
        if adaptation == "diffusion-tta":
            assert self._prior is not None
            return [run_diffusion_tta(model, self._prior, item.image[None], self._loader.seed)[0] for item in inputs]
        predictions: dict[int, Any] = {}
        for condition in dict.fromkeys(item.condition for item in inputs):
            rows = [row for row, item in enumerate(inputs) if item.condition == condition]
            images = torch.stack([inputs[row].image for row in rows])
            with override_statistics(model.module, self._get_adabn_statistics(condition)):
                predictions.update(zip(rows, self._loaded.predict(images), strict=True))
        return [predictions[row] for row in range(len(inputs))]

    def _load_prior(self) -> SmallPrior:
        if self.prior_path is None:
            raise SettingError("diffusion-tta needs --label-prior, a file from `fdd train prior --task`")
        prior = load_weights(SmallPrior, self.prior_path).requires_grad_(False).to(self._loaded.device)
        if prior.config.classes != (class_count := self._loaded.classes.count):
            raise SettingError(f"{self.prior_path} has {prior.config.classes} classes, and the model has {class_count}")
        return prior

    def _compute_adabn_statistics(self, condition: Condition) -> Statistics:
        assert self._loaded.model is not None
        samples = sorted(self._reference_samples, key=lambda sample: sample.size)
        batches = self._loader.load_batches(samples, condition, ADABN_BATCH_SCALE)
        model_batches = [images for batch in batches for images in self._loaded.split_batch(batch)]
        return adapt_statistics(self._loaded.model, model_batches)
