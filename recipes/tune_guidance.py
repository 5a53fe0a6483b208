"""Tune each diffusion method's one hyperparameter by the same search, on the same training images and corruptions.

python recipes/tune_guidance.py DATA MODEL OUT [METHOD ...]
"""

import sys
from pathlib import Path

from fdd import Benchmark, Settings, evaluate
from fdd.diffusion.presets import MARGIN_PRESETS
from fdd.evaluation.methods import Method

# One of five is noise, as in ImageNet-C. Brightness is the most sensitive to guidance that is too weak.
CORRUPTIONS = ("gaussian_noise", "defocus_blur", "fog", "brightness", "jpeg_compression")
STRIDE = 3
STEP_COUNTS = (1, 2, 3, 5, 10, 20, 30, 50)
GRADIENT_WEIGHTS = (1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
SWAP_WEIGHTS = (0.05, 0.07, 0.1, 0.15, 0.25, 0.35, 0.5, 0.7, 1)


def make_search_grid(method: str) -> dict[float, Settings]:
    """Return the settings for each candidate value. DiffPure has no guidance weight, so its steps are searched."""
    preset = MARGIN_PRESETS[method]
    if not preset.bands:
        return {steps: Settings(method, steps) for steps in STEP_COUNTS}
    weights = SWAP_WEIGHTS if preset.swaps else GRADIENT_WEIGHTS
    return {weight: Settings(method, guidance=weight, stride=STRIDE) for weight in weights}


def search_grid(method: str, benchmark: Benchmark, output_directory: str) -> None:
    """Hill-climb from the method's default value to a local maximum, and print the scores of every evaluated value."""
    preset = MARGIN_PRESETS[method]
    grid = make_search_grid(method)
    candidates = [Method(f"{method} {value}", settings) for value, settings in grid.items()]
    best_index = list(grid).index(preset.weight if preset.bands else preset.steps)
    evaluated_indices = set()
    while new_indices := set(range(len(candidates))[max(0, best_index - 1) : best_index + 2]) - evaluated_indices:
        evaluated_indices |= new_indices
        methods = [candidates[index] for index in sorted(evaluated_indices)]
        results = evaluate(benchmark, output=output_directory, methods=methods, corruptions=CORRUPTIONS)
        best_index = max(evaluated_indices, key=lambda index: results.row(candidates[index].name).value)
    for name in results.methods:
        scores = (f"{results.row(name, corruption).value:5.1f}" for corruption in (*CORRUPTIONS, "mean", "clean"))
        marker = "best" if name == candidates[best_index].name else ""
        print(f"{name:18}", *scores, marker, flush=True)


if __name__ == "__main__":
    data, model, output_directory, *selected_methods = sys.argv[1:]
    for method in selected_methods or MARGIN_PRESETS:
        search_grid(method, Benchmark(Path(data), "segmentation", model, limit=3), output_directory)
