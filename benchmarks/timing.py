"""Interleaved timing of a function and its baseline, and the frames to time them on."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from PIL import Image, ImageOps
from reporting import print_header, print_row
from skimage import data

from fdd.evaluation.corruptions import Condition, corrupt_image


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of one call."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def print_timing_header() -> None:
    print_header("Interface", "ms", "Baseline, ms", "Ratio")


def compare_timings(
    label: str,
    function: Callable[[], object],
    baseline: Callable[[], object],
    *,
    image_count: int = 1,
    round_count: int = 5,
) -> None:
    """Print the median time of `function`, divided by its `image_count`, and that of `baseline`.

    The calls alternate, so that a change of load affects both. With several rounds, a warm-up call comes first.
    """
    if round_count > 1:
        function()
        baseline()
    function_times, baseline_times = [], []
    for _ in range(round_count):
        function_times.append(measure_seconds(function))
        baseline_times.append(measure_seconds(baseline))
    seconds = statistics.median(function_times) / image_count
    baseline_seconds = statistics.median(baseline_times)
    print_row(label, f"{1000 * seconds:.1f}", f"{1000 * baseline_seconds:.1f}", f"{seconds / baseline_seconds:.2f}")


def make_frames(width: int, height: int, corruptions: Sequence[str]) -> list[np.ndarray]:
    """Return a uint8 (height, width, 3) sample image under each of `corruptions`, which may include "clean"."""
    image = np.asarray(ImageOps.fit(Image.fromarray(data.coffee()), (width, height)))
    return [image if name == "clean" else corrupt_image(image, Condition(name, 5)) for name in corruptions]


def bind_each(function: Callable[..., object], images: Sequence[object]) -> Callable[[], object]:
    """Return a callable that calls `function` on each of `images`."""
    return lambda: [function(image) for image in images]


def bind_python_command(*arguments: object) -> Callable[[], object]:
    """Return a callable that runs Python with `arguments` in a new process."""
    return partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)
