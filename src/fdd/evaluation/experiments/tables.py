"""Each table is one `evaluate` call. The tables share a score store, so no score is computed twice."""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

from fdd.evaluation.benchmark import Benchmark, LoadedBenchmark
from fdd.evaluation.corruptions import COMMON, GROUPS
from fdd.evaluation.data.layouts import find_training_labels
from fdd.evaluation.experiments.config import ExperimentConfig
from fdd.evaluation.methods import Method
from fdd.evaluation.report.summary import METRIC_NAMES
from fdd.evaluation.results import Results
from fdd.evaluation.run import Tracker, evaluate
from fdd.restorer import Settings
from fdd.runtime.digests import compute_content_digest, compute_digest
from fdd.training.dataset import LabelReader
from fdd.training.loop import TrainingRun
from fdd.training.recipes import FilterRecipe, PriorRecipe, train_recipe

TABLE_1 = (
    *("gaussian_noise", "shot_noise", "defocus_blur", "glass_blur", "zoom_blur"),
    *("fog", "brightness", "elastic_transform", "jpeg_compression", "pixelate"),
)
TABLE_2 = ("gaussian_noise", "fog", "frost", "snow", "contrast", "shot_noise")
TABLE_6 = ("gaussian_noise", "motion_blur", "fog", "pixelate")
LOSS_WEIGHTS = ((1, 0.2, 0), (1, 0.2, 0.1), (1, 0, 0), (0, 0.2, 0), (1, 0.1, 0))  # L1, SSIM, frequency


class Experiments:
    """Iterating yields each table in Markdown as it is computed. A table without a dataset or a model is skipped."""

    def __init__(
        self,
        config: ExperimentConfig,
        output: Path,
        options: Settings,
        track: Tracker | None = None,
        overwrite: bool = False,
    ) -> None:
        self.config = config
        self.output = output
        self.track = track
        self.overwrite = overwrite
        self.options = replace(options, prior=config.prior, stride=config.stride)
        self._hash_content = cache(compute_content_digest)
        self._cache_key = uuid.uuid4().hex  # lets this run's tables share the scores of a Python model
        for benchmark in config.benchmarks:
            LoadedBenchmark(benchmark, options.device).load_dataset(())

    def __iter__(self) -> Iterator[str]:
        main_benchmarks = self.config.get_benchmarks("segmentation")[:1]
        dense_benchmarks = self.config.get_benchmarks("depth", "segmentation")
        dda = self._make_method("dda")
        for benchmark in main_benchmarks:
            methods = [self._make_method(name) for name in ("fixed-high", "fixed-low", "fixed-both")]
            yield self._make_table("Table 1", benchmark, methods, TABLE_1)
        for benchmark in dense_benchmarks:
            prior = self._train_label_prior(benchmark)
            methods = [Method("diffusion-tta", adaptation="diffusion-tta")] if prior else []
            methods += [dda, self._make_learned_method(benchmark)]
            metric = "macc" if benchmark.task == "segmentation" else "depth_ssim"
            yield self._make_table("Table 2", benchmark, methods, TABLE_2, metric, prior)
        for benchmark in dense_benchmarks:
            methods = [dda, self._make_learned_method(benchmark), self._make_learned_method(benchmark, steps=30)]
            # Depth maps are smooth, so their SSIM varies little. Delta-1 is more sensitive.
            for metric in ("depth_ssim", "delta1") if benchmark.task == "depth" else ("miou",):
                yield self._make_table("Table 3", benchmark, methods, COMMON, metric)
        for benchmark in main_benchmarks:
            yield from self._make_ablation_tables(benchmark)
        for benchmark in self.config.get_benchmarks("classification"):
            methods = [dda, self._make_learned_method(benchmark, "learned-low")]
            yield self._make_table("Figure 3", benchmark, methods, COMMON)

    def _make_ablation_tables(self, benchmark: Benchmark) -> Iterator[str]:
        paper = self._make_learned_method(benchmark)
        general = self._make_method("paper", filters=self.config.filters)
        methods = [self._make_method("fixed-both"), self._make_learned_method(benchmark, "learned-low"), paper]
        if general != paper:
            methods.append(replace(general, name="paper, general Y-FPN"))
        yield self._make_table("Table 4", benchmark, methods, COMMON)
        methods = [self._make_learned_method(benchmark, steps=steps) for steps in (10, 30, 50, 60)]
        yield self._make_table("Table 5", benchmark, methods, COMMON)
        if self.config.image_directory:
            methods = [self._train_ablation_method(*weights) for weights in LOSS_WEIGHTS]
            yield self._make_table("Table 6", benchmark, methods, TABLE_6)
        yield self._make_quality_table(benchmark, [self._make_method("dda"), paper])
        if self.config.image_directory:
            methods = [self._train_ablation_method(1, 0.2, 0.1, name) for name in ("pasta", "frequencymix")]
            yield self._make_table("Table 8", benchmark, methods, TABLE_6)

    def _make_method(self, method: str, steps: int = 50, filters: str | None = None) -> Method:
        name = method if steps == 50 else f"{method} N={steps}"
        return Method(name, replace(self.options, method=method, steps=steps, filters=filters))

    def _make_learned_method(self, benchmark: Benchmark, method: str = "paper", steps: int = 50) -> Method:
        """Use a Y-FPN trained on the benchmark's training set, as in the paper, if `filter_steps` is configured."""
        filters = self.config.filters
        if (training_data := self.config.benchmarks[benchmark]) and self.config.filter_steps:
            filters = self._train(FilterRecipe(), training_data, self.config.filter_steps)
        return self._make_method(method, steps, filters)

    def _train_ablation_method(
        self, l1: float, ssim: float, frequency: float, augmentation: str = "frequencymix"
    ) -> Method:
        assert self.config.image_directory is not None
        recipe = FilterRecipe(
            crop=64, augmentation=augmentation, l1_weight=l1, ssim_weight=ssim, frequency_weight=frequency
        )
        filters = self._train(recipe, self.config.image_directory, self.config.training_steps)
        settings = replace(self.options, method="paper", filters=filters)
        return Method(f"{augmentation} {l1:g}/{ssim:g}/{frequency:g}", settings)

    def _train_label_prior(self, benchmark: Benchmark) -> str | None:
        if benchmark.task == "depth" or (data := self.config.benchmarks[benchmark]) is None:
            return None
        classes = LoadedBenchmark(benchmark, self.options.device).classes.count or 0
        return self._train(
            PriorRecipe(classes=classes),
            data,
            self.config.training_steps,
            lambda: find_training_labels(data, benchmark.task, classes, benchmark.ignore_label),
        )

    def _train(
        self,
        recipe: FilterRecipe | PriorRecipe,
        data: Path,
        steps: int,
        find_labels: Callable[[], Mapping[Path, LabelReader]] = dict,
    ) -> str:
        seed = self.options.seed
        digest = compute_digest(recipe, self._hash_content(data), steps, seed)
        output = self.output / "weights" / f"{digest}.safetensors"
        run = TrainingRun(data, output, steps, seed=seed, device=self.options.device)
        if not output.exists() or run.checkpoint.exists():
            progress = train_recipe(recipe, replace(run, labels=find_labels()))
            for _ in self.track(progress, steps) if self.track else progress:
                pass
        return str(output)

    def _evaluate(
        self,
        title: str,
        benchmark: Benchmark,
        methods: Sequence[Method],
        corruptions: Sequence[str],
        prior: str | None = None,
    ) -> Results:
        position = 1 + self.config.get_benchmarks(str(benchmark.task)).index(benchmark)
        return evaluate(
            replace(benchmark, cache_key=benchmark.cache_key or self._cache_key),
            output=self.output / f"{title}-{benchmark.task}-{position}".lower().replace(" ", "-"),
            methods=methods,
            corruptions=corruptions,
            options=Settings(seed=self.options.seed, device=self.options.device),
            label_prior=prior,
            store=self.output,
            track=self.track,
            overwrite=self.overwrite,
        )

    def _make_table(
        self,
        title: str,
        benchmark: Benchmark,
        methods: Sequence[Method],
        corruptions: Sequence[str],
        metric: str | None = None,
        prior: str | None = None,
    ) -> str:
        results = self._evaluate(title, benchmark, methods, corruptions, prior)
        metric = metric or results.primary_metric
        scale = 100 if metric == "depth_ssim" else 1
        rows = {
            corruption: [
                f"{scale * results.row(method, corruption, metric=metric).value:.1f}" for method in results.methods
            ]
            for corruption in ("clean", *corruptions, "mean")
            if corruption != "clean" or results.conditions[0].corruption == "clean"
        }
        for column, other in enumerate(results.methods[:-1], 1):
            gains = (results.compare(method, other, metric=metric) for method in results.methods[column:])
            cells = [
                f"{scale * row.gain:+.1f} ({scale * row.gain_low:+.1f} to {scale * row.gain_high:+.1f})"
                for row in gains
            ]
            rows[f"mean gain over {other} (95% interval)"] = [""] * column + cells
        return _format_markdown(f"{title}: {METRIC_NAMES[metric]}", results, results.methods, rows)

    def _make_quality_table(self, benchmark: Benchmark, methods: Sequence[Method]) -> str:
        results = self._evaluate("Table 7", benchmark, methods, COMMON)
        columns = [(method.name, metric) for method in methods for metric in ("psnr", "ssim")]
        rows = {
            group: [
                f"{fmean(results.row(method, name, metric=metric).gain for name in names):+.3f}"
                for method, metric in columns
            ]
            for group, names in GROUPS.items()
        }
        return _format_markdown(
            "Table 7: gain in image quality",
            results,
            [f"{method} {METRIC_NAMES[metric]}" for method, metric in columns],
            rows,
        )


def _format_markdown(title: str, results: Results, columns: Sequence[str], rows: Mapping[str, Sequence[str]]) -> str:
    lines = [["", *columns], ["---", *["---:"] * len(columns)], *([name, *cells] for name, cells in rows.items())]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    model, data = (re.sub(r"[`\s]", " ", results.metadata[name]) for name in ("Model", "Data"))
    return f"## {title}\n\n`{model}` on `{data}`, at severity 5.\n\n{table}\n"
