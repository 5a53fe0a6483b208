"""`fdd.evaluate`: measure the effect of restoration on a task model and a dataset."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fdd.errors import DataError, MissingExtraError, SettingError
from fdd.evaluation.adaptation import require_torch_module
from fdd.evaluation.benchmark import Benchmark, LoadedBenchmark
from fdd.evaluation.class_results import compute_class_results, resolve_class_indices
from fdd.evaluation.conventions import validate_conventions, validate_logits_available
from fdd.evaluation.corruptions import ATTACK, CLEAN, REAL, Condition, import_corruption_library, parse_conditions
from fdd.evaluation.data.samples import Dataset, Sample
from fdd.evaluation.methods import Method, resolve_methods, validate_method
from fdd.evaluation.outputs import OutputDirectory
from fdd.evaluation.records import Records
from fdd.evaluation.report.examples import build_galleries
from fdd.evaluation.report.metadata import describe_method, describe_run
from fdd.evaluation.report.page import render_report
from fdd.evaluation.results import Results, aggregate_results
from fdd.evaluation.scoring import Scorer
from fdd.evaluation.store import open_store
from fdd.evaluation.tasks.per_class import PerClassTask
from fdd.evaluation.unlabeled import detect_degraded_input, measure_change
from fdd.media.video_sampling import open_image_directory
from fdd.restorer import Settings
from fdd.runtime.cluster import map_on_cluster, select_driver_device
from fdd.runtime.subsets import select_evenly_spaced
from fdd.task_models.sources import ModelSource, get_model_path

REFERENCE_SAMPLE_COUNT = 32
DEFAULT_VIDEO_FRAMES = 100
RESULTS_OUTPUT = "results.csv"
REPORT_OUTPUT = "report.html"
CLASS_OUTPUT = "classes.csv"

Tracker = Callable[[Iterable[Any], int], Iterable[Any]]


def evaluate(
    data: str | Path | Benchmark,
    task: str | None = None,
    model: ModelSource | None = None,
    *,
    output: str | Path,
    methods: Sequence[str | Method] = ("none", "fast"),
    corruptions: Sequence[str] = ("common",),
    severities: Sequence[int] = (5,),
    options: Settings | None = None,
    label_prior: str | None = None,
    ray: str | None = None,
    store: Path | None = None,
    track: Tracker | None = None,
    overwrite: bool = False,
) -> Results:
    """Score each method on clean and corrupted data, and write `results.csv` and `report.html` into `output`.

    Detection and segmentation also write `classes.csv`. Scores that `output` already has are reused if content
    hashes cover all that they depend on, which excludes Python models and restorers; see `Benchmark.cache_key`.

    Args:
        data: a directory, a video, a YOLO data.yaml, or a `Benchmark` that specifies one with the task and the model.
        task: "segmentation", "depth", "classification" or "detection".
        model: a transformers or timm name, an ONNX file, "file.py:function", or a model that takes RGB in [0, 1].
        methods: names, such as "fast", "fast:noise+light", "fast:each" and "adabn", or `Method`s. "none" is always
            scored.
        corruptions: names, chains such as "fog@2+shot_noise@1", sets such as "common" and "mixed", "pgd", or "none"
            to add no corruption.
        options: the seed and device, and the families, weights and so on for the named methods that take them.
        label_prior: the label-conditioned prior that "diffusion-tta" needs.
        ray: the address of a Ray cluster to run on, or "local".
        store: the directory of the score store, if several outputs share one. By default, `output`.
        track: a progress wrapper, which is called with the iterable of work units and its length.
        overwrite: replace an output file that fdd did not write, or that was changed since.
    """
    if isinstance(data, Benchmark) and (task or model):
        raise SettingError("task and model must be None if data is a Benchmark, which has its own")
    benchmark = data if isinstance(data, Benchmark) else Benchmark(Path(data), task, model)
    options = options or Settings()
    resolved_methods = resolve_methods([methods] if isinstance(methods, str) else methods, options)
    names = [corruptions] if isinstance(corruptions, str) else corruptions
    parsed_conditions = parse_conditions(names, severities, extra_names=(ATTACK, "none"))
    requested_conditions = [condition for condition in parsed_conditions if condition.corruption != "none"]
    output_names = [RESULTS_OUTPUT, REPORT_OUTPUT]
    if benchmark.task in ("detection", "segmentation"):
        output_names.append(CLASS_OUTPUT)
    outputs = OutputDirectory(Path(output), output_names, overwrite)
    outputs.validate_inputs(benchmark.input_paths)
    driver_device = select_driver_device(options.device, ray)

    with ExitStack() as stack:
        # A cluster's workers see the output directory, but not this machine's temporary directory.
        frames = open_image_directory(
            benchmark.data, benchmark.limit or DEFAULT_VIDEO_FRAMES, Path(output) if ray else None
        )
        data_path = stack.enter_context(frames)
        is_video = data_path != benchmark.data
        benchmark = replace(benchmark, data=data_path)
        loaded = LoadedBenchmark(benchmark, driver_device)
        for method in resolved_methods:
            validate_method(method, loaded.model)
        if any(condition.corruption == ATTACK for condition in requested_conditions):
            require_torch_module(loaded.model, ATTACK)
        dataset = loaded.load_dataset(requested_conditions)
        if is_video:
            dataset = replace(dataset, layout="frames sampled from a video")
        conditions = _select_conditions(dataset, requested_conditions, benchmark.data)
        class_names = dict(enumerate(loaded.classes.names)) or dataset.class_names
        if benchmark.scored_classes and isinstance(loaded.task, PerClassTask):
            loaded.task.class_indices = resolve_class_indices(
                benchmark.scored_classes, class_names, dataset.labeled_classes
            )
        outputs.validate_inputs(_list_input_paths(benchmark, dataset, resolved_methods, label_prior))
        reference_samples = select_evenly_spaced(dataset.samples, REFERENCE_SAMPLE_COUNT)
        scorer = Scorer(loaded, resolved_methods, options, label_prior, reference_samples, ray=ray)
        validate_logits_available(scorer, conditions)
        validate_conventions(scorer, dataset)

        score_store = stack.enter_context(open_store(store or Path(output)))
        records = Records(scorer, dataset.samples, score_store)
        units = list(records.find_missing_units(conditions))
        make_scorer = partial(_make_scorer, benchmark, resolved_methods, options, label_prior, reference_samples)
        batches = map_on_cluster(make_scorer, units, ray, options.device) if ray and units else scorer(units)
        for scores in track(batches, len(units)) if track else batches:
            score_store.add(scores)
        results = _build_results(records, dataset, conditions, class_names)
        page = render_report(results, records.load_previews, build_galleries(results, records))
    outputs.write(RESULTS_OUTPUT, results.to_csv().encode(errors="replace"))
    if results.classes is None:
        outputs.remove_stale(CLASS_OUTPUT)
    else:
        outputs.write(CLASS_OUTPUT, results.classes.to_csv().encode(errors="replace"))
    outputs.write(REPORT_OUTPUT, page.encode(errors="replace"))
    return results


def _make_scorer(
    benchmark: Benchmark,
    methods: Sequence[Method],
    options: Settings,
    label_prior: str | None,
    reference_samples: Sequence[Sample],
) -> Scorer:
    return Scorer(LoadedBenchmark(benchmark, options.device), methods, options, label_prior, reference_samples)


def _build_results(
    records: Records, dataset: Dataset, conditions: Sequence[Condition], class_names: Mapping[int, str]
) -> Results:
    scorer = records.scorer
    task = scorer.loaded.task
    method_names = [method.name for method in scorer.methods]
    results = aggregate_results(records.get_records, method_names, conditions, len(dataset.samples), task)
    if isinstance(task, PerClassTask):
        class_results = compute_class_results(records.get_records, method_names, conditions, task, class_names)
        results = replace(results, classes=class_results)
    # A run that adds no corruption implies that the input is already degraded.
    is_input_degraded = not dataset.stored_conditions and (len(conditions) == 1 or detect_degraded_input(scorer))
    changes = {}
    if is_input_degraded and dataset.samples[0].label is None:
        changes = {method.name: measure_change(records, method) for method in scorer.methods}
    return replace(
        results,
        metadata=describe_run(scorer, dataset, conditions, is_input_degraded, records.keys.uncacheable_names),
        method_descriptions={method.name: describe_method(method, scorer) for method in scorer.methods},
        is_input_degraded=is_input_degraded,
        changes=changes,
    )


def _select_conditions(dataset: Dataset, requested_conditions: Sequence[Condition], root: Path) -> list[Condition]:
    clean = [CLEAN] if CLEAN in dataset.samples[0].images else []
    if REAL in dataset.stored_conditions:
        return [CLEAN, REAL]
    if dataset.stored_conditions or not clean:
        if missing := [condition for condition in requested_conditions if condition not in dataset.stored_conditions]:
            raise DataError(
                f"{root} has no {missing[0].corruption} at severity {missing[0].severity}; pass only "
                "the corruptions and severities that it contains"
            )
        if not clean and not requested_conditions:
            raise DataError(f"{root} has no clean images to score")
    elif any(condition.corruption != ATTACK for condition in requested_conditions):
        try:
            import_corruption_library()
        except MissingExtraError as error:
            raise MissingExtraError(
                f"{error}. To score the images without corruptions, pass --corruption none"
            ) from error
    return [*clean, *requested_conditions]


def _list_input_paths(
    benchmark: Benchmark, dataset: Dataset, methods: Sequence[Method], label_prior: str | None
) -> Iterator[str | Path | None]:
    yield from (*benchmark.input_paths, label_prior)
    for source in (method.restorer for method in methods):
        if isinstance(source, Settings):
            yield from (source.weights, source.prior, source.filters)
        else:
            yield get_model_path(source)
    for sample in dataset.samples:
        yield from (source.path for source in sample.images.values())
        yield None if sample.label is None else sample.label.path
