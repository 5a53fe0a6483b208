"""Print statistics of a Y-FPN's kernels, and the scores of the method `paper` with simplified kernels.

DATA and MODEL are a segmentation dataset and model, as `fdd evaluate` takes them.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from reporting import make_parser, print_header, print_row
from torch import Tensor

from fdd import Benchmark, Restorer, evaluate
from fdd.diffusion.yfpn import YFPN
from fdd.evaluation.corruptions import COMMON, Condition, corrupt_image
from fdd.evaluation.methods import Method
from fdd.media.reading import read_image
from fdd.ops.kernels import KernelPair
from fdd.ops.layout import convert_uint8_to_batch
from fdd.runtime.weights import load_weights
from fdd.training.dataset import list_training_images

CORRUPTIONS = ("gaussian_noise", "impulse_noise", "defocus_blur", "snow", "jpeg_compression")
SIMPLIFICATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "box": lambda kernels: torch.full_like(kernels, 1 / 9),
    "averaged over the image": lambda kernels: kernels.mean((3, 4), keepdim=True).expand_as(kernels),
    "as learned": lambda kernels: kernels,
}
CENTER_TAP_INDEX = 4
STATISTICS_IMAGE_COUNT = 3


def compute_box_distance(kernels: Tensor) -> Tensor:
    """Return the mean fraction of the weight of `kernels` that differs from a 3x3 box filter."""
    return (kernels - 1 / 9).abs().sum(2).mean() / 2


@torch.no_grad()
def print_kernel_statistics(network: YFPN, clean_images: list[np.ndarray]) -> None:
    """Print each kernel's center tap, which is 0.11 in a box filter and 1 in the identity, and its box distance."""
    print_header("Corruption", "K1 center", "K1 box distance", "K2 center", "K2 box distance")
    for name in ("clean", *COMMON):
        statistics = []
        for clean in clean_images:
            image = clean if name == "clean" else corrupt_image(clean, Condition(name, 5))
            pair = network(convert_uint8_to_batch(image))
            statistics.append(
                [(kernels[:, :, CENTER_TAP_INDEX].mean(), compute_box_distance(kernels)) for kernels in pair]
            )
        print_row(name, *(f"{value:.2f}" for value in torch.tensor(statistics).mean(0).flatten()))


def print_ablation_scores(filters: str | None, stride: int, benchmark: Benchmark, output_directory: Path) -> None:
    """Print the scores of `paper` with each simplification, and its paired gain over the learned kernels."""
    methods = []
    for name, simplify in SIMPLIFICATIONS.items():
        network = load_weights(YFPN, filters)
        network.register_forward_hook(
            lambda _module, _inputs, pair, simplify=simplify: KernelPair(*map(simplify, pair))
        )
        methods.append(Method(name, Restorer("paper", filters=network, stride=stride)))
    results = evaluate(benchmark, output=output_directory, methods=methods, corruptions=CORRUPTIONS)
    print_header("Kernels", "clean", *CORRUPTIONS, "Gain", "95% low", "95% high")
    for name in SIMPLIFICATIONS:
        row = results.compare(name, "as learned")
        scores = (f"{results.row(name, corruption).value:.1f}" for corruption in ("clean", *CORRUPTIONS))
        print_row(name, *scores, *(f"{gain:+.1f}" for gain in (row.gain, row.gain_low, row.gain_high)))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("output", type=Path, help="the directory for the CSV files and the report")
    parser.add_argument("--filters", help="a Y-FPN file that replaces the pretrained one")
    parser.add_argument("--limit", type=int, default=12, help="the number of images to score")
    parser.add_argument("--stride", type=int, default=3, help="the stride of the diffusion steps")
    arguments = parser.parse_args()
    paths = list_training_images(arguments.data)[:STATISTICS_IMAGE_COUNT]
    print_kernel_statistics(load_weights(YFPN, arguments.filters), [read_image(path).to_rgb8() for path in paths])
    benchmark = Benchmark(arguments.data, "segmentation", arguments.model, limit=arguments.limit)
    print_ablation_scores(arguments.filters, arguments.stride, benchmark, arguments.output)


if __name__ == "__main__":
    main()
