"""The key of each stored score: a hash of all its inputs. Python code gets a new key in every run.

The order and the values of the hashed parts are a stored format: a change invalidates users' scores.
"""

import uuid
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

import torch

from fdd.evaluation.benchmark import RESIZE_FIRST, summarize_prediction
from fdd.evaluation.clahe import Clahe
from fdd.evaluation.corruptions import CLEAN, Condition
from fdd.evaluation.data.samples import Sample
from fdd.evaluation.methods import Method
from fdd.evaluation.scoring import Scorer
from fdd.restorer import Settings
from fdd.runtime.devices import get_fastest_dtype, select_device
from fdd.runtime.digests import compute_content_digest, compute_digest
from fdd.task_models.sources import compute_model_fingerprint


class ScoreKeys:
    """The keys of one run's scores.

    `uncacheable_names` lists what no content hash covers, and is scored in every run: "the model", or user methods.
    """

    def __init__(self, scorer: Scorer, samples: Sequence[Sample]) -> None:
        self.uncacheable_names: list[str] = []
        self._scorer = scorer
        self._samples = samples
        self._get_file_digest = cache(compute_content_digest)
        self._get_settings_digest = cache(self._compute_settings_digest)
        self._get_sample_digest = cache(lambda index, condition: self._compute_sample_digest(samples[index], condition))
        run_digest = self._compute_run_digest()
        self._methods = {method.name: method for method in scorer.methods}
        self._method_digests = {
            method.name: compute_digest(run_digest, self._identify_method(method)) for method in scorer.methods
        }

    def compute_key(self, sample_index: int, condition: Condition, method_name: str, with_previews: bool) -> str:
        """Return the key of one sample's score."""
        source_condition = condition if condition in self._samples[sample_index].images else CLEAN
        settings_digest = self._get_settings_digest(method_name, condition, with_previews)
        return settings_digest + self._get_sample_digest(sample_index, source_condition)

    def compute_reference_key(self, method_name: str, condition: Condition) -> str:
        """Return the key of a measurement over all reference samples."""
        sample_digests = [self._compute_sample_digest(sample, condition) for sample in self._scorer.reference_samples]
        return compute_digest(self._method_digests[method_name], sample_digests)

    def _compute_run_digest(self) -> str:
        """Hash the inputs that all methods share: versions, device, model, benchmark options and seed."""
        loaded, settings = self._scorer.loaded, self._scorer.options
        benchmark, model = loaded.benchmark, loaded.model
        device = _identify_device(settings.device, self._scorer.ray)
        model_key = None
        if model is not None:
            fingerprint = model.fingerprint() or self._identify_code("the model", benchmark.model, model.module)
            model_key = fingerprint, model.outputs_probability, summarize_prediction(loaded.probe_prediction)
        options: list[object] = [
            benchmark.task,
            benchmark.size,
            benchmark.normalise,
            benchmark.depth_output,
            benchmark.crop,
            loaded.classes.names,
        ]
        # These are appended only when they apply, so that the keys of scores stored without them stay valid.
        if benchmark.order == RESIZE_FIRST:
            options.append(benchmark.order)
        if model is not None and model.outputs_class_indices:
            options.append(model.class_count)
        if benchmark.confidence is not None and self._samples[0].label is None:  # it selects the pseudo-labels
            options.append({"confidence": benchmark.confidence})
        return compute_digest(version("fdd-adapt"), torch.__version__, device, model_key, options, settings.seed)

    def _compute_settings_digest(self, method_name: str, condition: Condition, with_previews: bool) -> str:
        uses_reference = self._methods[method_name].adaptation == "adabn"
        reference_key = self.compute_reference_key(method_name, condition) if uses_reference else None
        preview_options = self._list_preview_options(method_name) if with_previews else False
        return compute_digest(self._method_digests[method_name], condition, reference_key, preview_options)

    def _list_preview_options(self, method_name: str) -> list[object]:
        filters = self._scorer.options.filters
        options: list[object] = [method_name == "none", filters and self._get_file_digest(filters)]
        if (confidence := self._scorer.loaded.benchmark.confidence) is not None:
            options.append(confidence)
        return options

    def _compute_sample_digest(self, sample: Sample, condition: Condition) -> str:
        files = [
            (self._get_file_digest(source.path), source.row, orientation)
            for (source_condition, source), orientation in zip(sample.images.items(), sample.orientations, strict=True)
            if source_condition in (CLEAN, condition)
        ]
        return compute_digest(files, sample.label_digest)

    def _identify_method(self, method: Method) -> object:
        source = method.restorer
        restorer_key = prior_key = None
        if isinstance(source, Settings):
            restorer_key = source.fingerprint()
        elif isinstance(source, Clahe):
            restorer_key = repr(source)
        elif source is not None:
            restorer_key = self._identify_code(method.name, source, self._scorer.restorers.get_restorer(source))
        if method.adaptation == "diffusion-tta":
            prior_key = compute_content_digest(self._scorer.adapter.prior_path or "")
        return restorer_key, method.ensembled, method.adaptation, prior_key

    def _identify_code(self, name: str, source: object, module: object) -> str:
        """Python code can read any file or global, so only the user's `cache_key` can assert that it is unchanged."""
        if cache_key := self._scorer.loaded.benchmark.cache_key:
            qualified_name = getattr(source, "__qualname__", None)
            return compute_digest(cache_key, name, qualified_name, compute_model_fingerprint(source, module))
        self.uncacheable_names.append(name)
        return uuid.uuid4().hex


def _identify_device(requested: str, ray: str | None) -> tuple[object, ...]:
    """Identify the device that computes the scores, which with `ray` is the workers' and not the driver's."""
    is_local = ray is None or (ray == "local" and (requested == "auto" or torch.cuda.is_available()))
    if not is_local and requested != "cpu":
        return requested, ray
    device = select_device(requested)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return hardware, get_fastest_dtype(device), None if ray == "local" else ray
