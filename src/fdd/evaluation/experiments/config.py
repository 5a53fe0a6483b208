"""The TOML configuration of the paper's experiments."""

import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from fdd.errors import SettingError
from fdd.evaluation.benchmark import Benchmark
from fdd.evaluation.data.text import read_text

TASKS = ("segmentation", "depth", "classification")
POSITIVE_KEYS = ("limit", "training_steps", "filter_steps", "stride")
INTEGER_KEYS = (*POSITIVE_KEYS, "ignore_label")
BENCHMARK_KEYS = {field.name for field in fields(Benchmark)} - {"task", "confidence", "scored_classes"}
SECTION_KEYS = BENCHMARK_KEYS | {"training_data"}


@dataclass(frozen=True)
class ExperimentConfig:
    """`benchmarks` maps each benchmark to its training set, if any. The other fields are in docs/experiments.md."""

    benchmarks: dict[Benchmark, Path | None]
    image_directory: Path | None = None  # the key "photos" in the file
    training_steps: int = 500
    filter_steps: int | None = None
    stride: int | None = None
    prior: str | None = None
    filters: str | None = None

    def get_benchmarks(self, *tasks: str) -> list[Benchmark]:
        """Return the benchmarks of `tasks`, in that order."""
        return [benchmark for task in tasks for benchmark in self.benchmarks if benchmark.task == task]


def read_experiment_config(path: Path) -> ExperimentConfig:
    """Parse the file, whose paths are relative to the working directory. Raises `SettingError` on invalid entries."""
    try:
        content = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SettingError(f"{path} is not valid TOML: {error}") from error
    benchmarks: dict[Benchmark, Path | None] = {}
    for task in TASKS:
        entries = content.pop(task, [])
        for entry in entries if isinstance(entries, list) else [entries]:
            _validate_table(entry, SECTION_KEYS, f"{path}, [[{task}]]")
            if missing := {"data", "model"} - entry.keys():
                raise SettingError(f"{path}, [[{task}]]: '{min(missing)}' is missing")
            training_data = entry.pop("training_data", None)
            benchmark = Benchmark(Path(entry.pop("data")), task, **entry)
            benchmarks[benchmark] = training_data and Path(training_data)
    option_keys = {field.name for field in fields(ExperimentConfig)} - {"benchmarks", "image_directory"}
    _validate_table(content, option_keys | {"photos", *TASKS}, str(path))
    if not benchmarks:
        raise SettingError(f"{path} has no [[segmentation]], [[depth]] or [[classification]] section")
    if "filter_steps" in content and not any(benchmarks.values()):
        raise SettingError(f"{path}: 'filter_steps' needs a section with 'training_data' to train on")
    image_directory = content.pop("photos", None)
    return ExperimentConfig(benchmarks, image_directory=image_directory and Path(image_directory), **content)


def _validate_table(table: Any, valid_keys: set[str], location: str) -> None:
    if not isinstance(table, dict):
        raise SettingError(f"{location} must be a section")
    for key, value in table.items():
        if key not in valid_keys:
            raise SettingError(f"{location}: unknown key '{key}'; choose from {', '.join(sorted(valid_keys))}")
        expected_type, type_name = (int, "an integer") if key in INTEGER_KEYS else (str, "a string")
        is_class_count = key == "classes" and type(value) is int
        if type(value) is not expected_type and not is_class_count:
            raise SettingError(f"{location}: '{key}' must be {type_name}, got {value!r}")
        if key in POSITIVE_KEYS and value < 1:
            raise SettingError(f"{location}: '{key}' must be 1 or more")
