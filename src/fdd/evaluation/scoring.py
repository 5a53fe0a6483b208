"""Scoring of samples under several conditions with every method. Ray workers run the same code."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fdd.diffusion.yfpn import YFPN
from fdd.evaluation.adaptation import ensemble_logits
from fdd.evaluation.benchmark import LoadedBenchmark
from fdd.evaluation.corruptions import Condition
from fdd.evaluation.data.samples import Sample
from fdd.evaluation.loading import DecodedSample, SampleLoader, ScoringInput, add_sample_names_to_errors, batch_by_shape
from fdd.evaluation.methods import Method
from fdd.evaluation.model_adapter import ModelAdapter
from fdd.evaluation.report.previews import render_previews
from fdd.evaluation.restorers import RestorerSet
from fdd.evaluation.store import PREVIEWS_FIELD, STATISTICS_FIELD, Score
from fdd.ops.similarity import compute_psnr, compute_ssim
from fdd.restorer import Settings
from fdd.runtime.prefetch import prefetch_map
from fdd.runtime.subsets import select_evenly_spaced
from fdd.runtime.weights import load_weights
from fdd.task_models.boxes import Boxes
from fdd.task_models.geometry import ModelInput

CALIBRATION_IMAGE_COUNT = 4


@dataclass(frozen=True)
class WorkUnit:
    """A sample, and the key of each score to compute for it, by condition and method name."""

    sample: Sample
    keys: Mapping[Condition, Mapping[str, str]]
    with_previews: bool = False


class Scorer:
    """Called with work units, it yields the scores of each.

    `reference_samples` represent the dataset in every estimate from several images.
    `ray` is the cluster's address if this scorer is the driver's, which then uses no GPU.
    """

    def __init__(
        self,
        loaded: LoadedBenchmark,
        methods: Sequence[Method],
        options: Settings,
        label_prior: str | None,
        reference_samples: Sequence[Sample],
        ray: str | None = None,
    ) -> None:
        self.loaded = loaded
        self.methods = methods
        self.options = options
        self.reference_samples = reference_samples
        self.ray = ray
        self.loader = SampleLoader(loaded, options.seed)
        self.restorers = RestorerSet(methods, loaded.device, ray)
        self.adapter = ModelAdapter(self.loader, methods, reference_samples, label_prior)
        samples = select_evenly_spaced(reference_samples, CALIBRATION_IMAGE_COUNT)
        with add_sample_names_to_errors(samples):
            loaded.calibrate([self.loader.load_batches([sample], next(iter(sample.images)))[0] for sample in samples])

    def __call__(self, units: Iterable[WorkUnit]) -> Iterator[list[Score]]:
        batches = batch_by_shape(units, lambda unit: unit.sample.size, lambda unit: len(unit.keys))
        for batch in prefetch_map(self._decode_units, batches, 1):
            yield from self._score(batch)

    @cached_property
    def _filters(self) -> YFPN:
        """The Y-FPN whose frequency bands the report shows."""
        return load_weights(YFPN, self.options.filters)

    def _decode_units(self, units: Sequence[WorkUnit]) -> list[tuple[WorkUnit, DecodedSample]]:
        return [(unit, self.loader.decode_sample(unit.sample, unit.keys)) for unit in units]

    @torch.no_grad()
    def _score(self, batch: Sequence[tuple[WorkUnit, DecodedSample]]) -> list[list[Score]]:
        """Return the scores of each unit in `batch`."""
        units, decoded_samples = zip(*batch, strict=True)
        scores: list[list[Score]] = [[] for _ in units]
        all_inputs = self.loader.make_inputs(decoded_samples)
        for inputs in batch_by_shape(all_inputs, lambda item: item.image.shape[1:], lambda _: 1):
            for method in self.methods:
                pending = [item for item in inputs if method.name in units[item.sample_index].keys[item.condition]]
                if not pending:
                    continue
                pending_units = [units[item.sample_index] for item in pending]
                with add_sample_names_to_errors([unit.sample for unit in pending_units]):
                    records = self._compute_records(method, pending, [unit.with_previews for unit in pending_units])
                for item, unit, record in zip(pending, pending_units, records, strict=True):
                    scores[item.sample_index].append(Score(unit.keys[item.condition][method.name], record))
        return scores

    def _compute_records(
        self, method: Method, inputs: Sequence[ScoringInput], with_previews: Sequence[bool]
    ) -> list[dict[str, Any]]:
        task = self.loaded.task
        model_input = self.loaded.prepare_input(torch.stack([item.image for item in inputs]))
        frames = model_input.frames
        start_time = time.perf_counter()
        restored_frames = self.restorers.restore_images(method, frames)
        predictions = None if method.adaptation is None else self.adapter.predict(method.adaptation, inputs)
        if frames.is_cuda:
            torch.cuda.synchronize(frames.device)
        seconds = (time.perf_counter() - start_time) / len(frames)
        restored = model_input.remove_padding(restored_frames)
        quality = self._measure_quality(inputs, model_input, restored)
        if predictions is None:
            predictions = self._predict(inputs, model_input, restored_frames) if task else [None] * len(inputs)
        if method.ensembled:
            unrestored_predictions = self._predict(inputs, model_input, frames)
            predictions = list(ensemble_logits(torch.stack(predictions), torch.stack(unrestored_predictions)))
        records = []
        for row, (item, prediction) in enumerate(zip(inputs, predictions, strict=True)):
            record: dict[str, Any] = {"seconds": seconds} | {name: values[row] for name, values in quality.items()}
            if task is not None:
                record[STATISTICS_FIELD] = task.compute_statistics(prediction, item.label)
            if with_previews[row]:
                filters = self._filters if method.name == "none" else None
                image = restored[row, None].cpu()
                record[PREVIEWS_FIELD] = render_previews(image, task, prediction, self.loaded.classes.names, filters)
            records.append(record)
        return records

    def _measure_quality(
        self, inputs: Sequence[ScoringInput], model_input: ModelInput, restored: Tensor
    ) -> dict[str, list[float]]:
        """Return the "psnr" and "ssim" of each `restored` image, or nothing if there are no clean images."""
        clean_images = [item.clean_image for item in inputs if item.clean_image is not None]
        if not clean_images:
            return {}
        targets = model_input.remove_padding(self.loaded.prepare_input(torch.stack(clean_images)).frames)
        return {"psnr": compute_psnr(restored, targets).tolist(), "ssim": compute_ssim(restored, targets).tolist()}

    def _predict(self, inputs: Sequence[ScoringInput], model_input: ModelInput, images: Tensor) -> list[Any]:
        """Predict on `images`. An unchanged image reuses its input's prediction, so that its gain is exactly 0."""
        is_unchanged = [image.equal(frame) for frame, image in zip(model_input.frames, images, strict=True)]
        predictions = [item.prediction if is_unchanged[row] else None for row, item in enumerate(inputs)]
        if rows := [row for row, prediction in enumerate(predictions) if prediction is None]:
            for row, prediction in zip(rows, self.loaded.predict(images[rows]), strict=True):
                is_padded = isinstance(prediction, Boxes) and model_input.is_padded
                predictions[row] = model_input.map_boxes(prediction) if is_padded else prediction
                if is_unchanged[row]:
                    inputs[row].prediction = predictions[row]
        return predictions
