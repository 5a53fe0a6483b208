"""Print the adaptation table of docs/results.md: adapt on some frames, and score on others.

SAMPLES is the sample directory that docs/benchmarks.md describes. A case is camvid:CORRUPTION, imagenet:CORRUPTION,
real:fog or real:night.
"""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from real import HALVES, RealImageBenchmark, load_rgb_image, resize_for_model
from reporting import make_parser, print_header, print_row

import fdd
from fdd.evaluation.corruptions import Condition, corrupt_image
from fdd.evaluation.methods import Method
from fdd.media.directories import find_images
from fdd.runtime.subsets import select_evenly_spaced

FRAME_COUNT = 30
RESNET = "timm/resnet18.a1_in1k"


def write_degraded_frames(data_directory: Path, dataset: str, degradation: str, output_directory: Path) -> None:
    """Write the frames to adapt on. None of them is among the scored images."""
    if dataset == "real":
        paths = find_images(data_directory / f"real/{degradation}/images")[HALVES["seen"]]
    elif dataset == "imagenet":
        paths = find_images(data_directory / "imagenet")[HALVES["seen"]]
    else:
        paths = find_images(data_directory / "camvid/train/images")
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in select_evenly_spaced(paths, FRAME_COUNT):
        frame = load_rgb_image(path)
        if dataset == "real":
            frame = resize_for_model(frame)
        else:
            frame = Image.fromarray(corrupt_image(np.asarray(frame), Condition(degradation, 5)))
        frame.save(output_directory / f"{path.stem}.png", compress_level=1)


def make_benchmark(samples: Path, dataset: str, case_directory: Path) -> fdd.Benchmark:
    """Return the benchmark of the "camvid" or "imagenet" images that were not adapted on."""
    if dataset != "imagenet":
        model = str(samples / "judges/camvid_segmentation.onnx")
        return fdd.Benchmark(samples / "data/camvid/test", "segmentation", model)
    for path in find_images(samples / "data/imagenet")[HALVES["unseen"]]:
        copy_path = case_directory / "scored" / path.relative_to(samples / "data/imagenet")
        copy_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy_path)
    return fdd.Benchmark(case_directory / "scored", "classification", RESNET)


def measure_case(samples: Path, output_directory: Path, case: str, minutes: float, use_proxy_model: bool) -> list[str]:
    """Return the cells of one row, after the name of the `case`."""
    dataset, degradation = case.split(":")
    suffix = "-stand-in" if use_proxy_model else ""
    case_directory = output_directory / f"{dataset}-{degradation}{suffix}"
    write_degraded_frames(samples / "data", dataset, degradation, case_directory / "frames")

    if use_proxy_model:
        model = None
    elif dataset == "imagenet":
        model = RESNET
    else:
        model = f"{samples}/judges/models.py:camvid_segmentation"
    adapted = fdd.adapt(
        case_directory / "frames", model, minutes=minutes, output=case_directory / "weights", overwrite=True
    )

    if dataset == "real":
        default_scores, adapted_scores = (
            RealImageBenchmark(samples, HALVES["unseen"], restorer).compute_vehicle_ious(degradation)
            for restorer in (fdd.Restorer(), adapted)
        )
        scores = [*np.mean(default_scores, 0), np.mean(adapted_scores, 0)[1]]
        return ["", "", *(f"{score:.1f}" for score in scores), ""]

    results = fdd.evaluate(
        make_benchmark(samples, dataset, case_directory),
        output=case_directory / "report",
        corruptions=[degradation],
        methods=["fast", Method("adapted", adapted)],
    )
    rows = [results.row(method, "clean") for method in ("none", "adapted")]
    rows += [results.row(method) for method in ("none", "fast", "adapted")]
    return [*(f"{row.value:.1f}" for row in rows), f"{results.won_back('adapted'):.0%}"]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("samples", type=Path, metavar="SAMPLES")
    parser.add_argument("output", type=Path, help="the directory for the frames, weights and reports")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--minutes", type=float, default=3, help="the time budget of each case")
    parser.add_argument("--stand-in", action="store_true", help="adapt with the proxy model; score with the task model")
    arguments = parser.parse_args()
    print_header("Case", "Clean", "Clean, adapted", "Degraded", "Default", "Adapted", "Recovery ratio")
    for case in arguments.cases:
        print_row(case, *measure_case(arguments.samples, arguments.output, case, arguments.minutes, arguments.stand_in))


if __name__ == "__main__":
    main()
