"""Print the tables of docs/results.md that come from `fdd.evaluate`.

SAMPLES is the sample directory that docs/benchmarks.md describes. In all tables but "corruptions", a row has the run,
the method, the clean score, the gain on clean images, the degraded and the restored score, the bounds of the gain's 95%
interval, and the recovery ratio.
"""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from ablations import make_ablations
from PIL import Image
from reporting import Rows, make_parser, parse_with_tables, print_row

from fdd import Benchmark, Settings, evaluate
from fdd.evaluation.corruptions import COMMON, HELD_OUT, SETS
from fdd.evaluation.methods import Method
from fdd.evaluation.results import Results
from fdd.task_models.boxes import Boxes
from fdd.task_models.preprocessing import Preprocessing
from fdd.task_models.sources import load_model

DETR = "facebook/detr-resnet-50"
VEHICLE_NAMES = ("bicycle", "bus", "car", "motorcycle", "truck")
SEVERITIES = (1, 3, 5)


@dataclass(frozen=True)
class EvaluationSuite:
    """The samples and the methods to score on them. Each `measure_` method yields one table's rows."""

    samples: Path
    output_directory: Path
    weights: str | None
    peer: str | None

    def measure_dense_tasks(self) -> Rows:
        yield from self._summarize_run("camvid", self._make_camvid_benchmark())
        nyu = Benchmark(self.samples / "data/nyu/test", "depth", str(self.samples / "judges/nyu_depth.onnx"))
        yield from self._summarize_run("nyu", nyu)

    def measure_chains(self) -> Rows:
        for name in ("mixed", "held-out"):
            yield from self._summarize_run(name, self._make_camvid_benchmark(), [name])

    def measure_resnet(self) -> Rows:
        yield from self._summarize_run("resnet", self._make_imagenet_benchmark("timm/resnet18.a1_in1k", limit=100))

    def measure_vit(self) -> Rows:
        yield from self._summarize_run("vit", self._make_imagenet_benchmark("google/vit-base-patch16-224", limit=32))

    def measure_corruptions(self) -> Rows:
        camvid = self._make_camvid_benchmark()
        results = self._run_evaluation("camvid", camvid, ["all"], ["fast"], SEVERITIES)
        for name in (*COMMON, *HELD_OUT):
            gains = [f"{results.row('fast', name, severity).gain:+.1f}" for severity in SEVERITIES]
            yield name, *gains, f"{results.row('none', name, 5).value:.1f}"
        results = self._run_evaluation("camvid", camvid, ["mixed"], ["fast"])
        for name in SETS["mixed"]:
            yield name, f"{results.row('fast', name).gain:+.1f}", f"{results.row('none', name).value:.1f}"

    def measure_fog_detection(self) -> Rows:
        directory = self.output_directory / "vehicles"
        if not directory.exists():
            _write_vehicle_dataset(self.samples / "data/real/fog", directory)
        yield from self._summarize_run("fog", Benchmark(directory, "detection", _VehicleDetector()), ["none"])

    def measure_night_detection(self) -> Rows:
        directory = self.output_directory / "exdark"
        if not directory.exists():
            _copy_unseen_half(self.samples / "data/real/night", directory)
        yield from self._summarize_run("night", Benchmark(directory, "detection", DETR), ["none"])

    def measure_image_sizes(self) -> Rows:
        cifar_directory = self.output_directory / "tiny"
        cifar_directory.mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(np.load(self.samples / "data/cifar10_test_100.npy")):
            Image.fromarray(image).save(cifar_directory / f"{index}.png")
        yield from self._summarize_run("32", Benchmark(cifar_directory))

        camvid = self._make_camvid_benchmark()
        mosaic_directory = self.output_directory / "mosaic"
        if not mosaic_directory.exists():
            _write_mosaic_dataset(camvid.data, mosaic_directory)
        yield from self._summarize_run("2048", replace(camvid, data=mosaic_directory))

    def measure_ablations(self) -> Rows:
        methods = ["fast", *make_ablations(self.weights)]
        yield from self._summarize_run("camvid", self._make_camvid_benchmark(), ["mixed"], methods)

    def _make_camvid_benchmark(self) -> Benchmark:
        model = str(self.samples / "judges/camvid_segmentation.onnx")
        return Benchmark(self.samples / "data/camvid/test", "segmentation", model)

    def _make_imagenet_benchmark(self, model: str, limit: int) -> Benchmark:
        return Benchmark(self.samples / "data/imagenet", "classification", model, limit=limit)

    def _run_evaluation(
        self,
        name: str,
        benchmark: Benchmark,
        corruptions: Sequence[str],
        methods: Sequence[str | Method],
        severities: Sequence[int] = (5,),
    ) -> Results:
        return evaluate(
            benchmark,
            output=self.output_directory / name,
            methods=methods,
            corruptions=corruptions,
            severities=severities,
            options=Settings(weights=self.weights),
        )

    def _summarize_run(
        self,
        name: str,
        benchmark: Benchmark,
        corruptions: Sequence[str] = ("common",),
        methods: Sequence[str | Method] | None = None,
    ) -> Rows:
        """Evaluate `methods`, by default the default method and the peer, and yield one row for each."""
        if methods is None:
            methods = ["fast", self.peer] if self.peer else ["fast"]
        results = self._run_evaluation(name, benchmark, corruptions, methods)
        for method in results.methods[1:]:
            clean = results.row(method, "clean")
            degraded = results.row(method) if results.means else clean
            scores = (clean.value - clean.gain, clean.gain, degraded.value - degraded.gain, degraded.value)
            interval = (f"{degraded.gain_low:+.1f}", f"{degraded.gain_high:+.1f}")
            recovery_ratio = results.won_back(method)
            ratio_text = "" if recovery_ratio is None else f"{recovery_ratio:.1%}"
            yield name, method, *(f"{score:.2f}" for score in scores), *interval, ratio_text


class _VehicleDetector:
    """DETR, with all vehicle classes merged into one and all other classes removed."""

    class_names = ("vehicle",)

    def __init__(self) -> None:
        self.detr = load_model(DETR, "detection", torch.device("cpu"), Preprocessing())
        self.vehicle_indices = [self.detr.names.index(name) for name in VEHICLE_NAMES]

    def __call__(self, images: torch.Tensor) -> list[Boxes]:
        vehicles = [boxes.select(np.isin(boxes.classes, self.vehicle_indices)) for boxes in self.detr(images)]
        return [boxes._replace(classes=np.zeros_like(boxes.classes)) for boxes in vehicles]


def _copy_unseen_half(input_directory: Path, output_directory: Path) -> None:
    """Copy a dataset with every second file of its subdirectories."""

    def list_seen_files(directory: str, names: list[str]) -> list[str]:
        return [] if Path(directory) == input_directory else sorted(names)[::2]

    shutil.copytree(input_directory, output_directory, copy_function=shutil.copyfile, ignore=list_seen_files)


def _write_vehicle_dataset(input_directory: Path, output_directory: Path) -> None:
    """Copy the unseen half of a VOC dataset, with only its vehicles, as one class."""

    def relabel_object(match: re.Match[str]) -> str:
        renamed, match_count = re.subn(f"<name>({'|'.join(VEHICLE_NAMES)})<", "<name>vehicle<", match[0])
        return renamed if match_count else ""

    _copy_unseen_half(input_directory, output_directory)
    for path in output_directory.glob("labels/*.xml"):
        path.write_text(re.sub("<object>.*?</object>", relabel_object, path.read_text(), flags=re.DOTALL))


def _write_mosaic_dataset(input_directory: Path, output_directory: Path) -> None:
    """Write two 2048x1024 images and their labels, tiled from the first and the last 15 frames."""
    for subdirectory in ("images", "labels"):
        frames = [np.asarray(Image.open(path)) for path in sorted((input_directory / subdirectory).iterdir())]
        (output_directory / subdirectory).mkdir(parents=True)
        for index, tiles in enumerate((frames[:15], frames[-15:])):
            mosaic = np.vstack([np.hstack(tiles[start : start + 5]) for start in (0, 5, 10)])
            Image.fromarray(mosaic[:1024, :2048]).save(output_directory / subdirectory / f"{index}.png")


TABLES = {
    "dense": EvaluationSuite.measure_dense_tasks,
    "chains": EvaluationSuite.measure_chains,
    "resnet": EvaluationSuite.measure_resnet,
    "vit": EvaluationSuite.measure_vit,
    "corruptions": EvaluationSuite.measure_corruptions,
    "fog": EvaluationSuite.measure_fog_detection,
    "night": EvaluationSuite.measure_night_detection,
    "sizes": EvaluationSuite.measure_image_sizes,
    "parts": EvaluationSuite.measure_ablations,
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("samples", type=Path, metavar="SAMPLES")
    parser.add_argument("output", type=Path, help="the directory for each run's CSV files and report")
    parser.add_argument("--weights", help="a weights file that replaces the pretrained weights")
    parser.add_argument("--peer", help="file.py:function that returns another restorer")
    arguments = parse_with_tables(parser, TABLES)
    suite = EvaluationSuite(arguments.samples, arguments.output, arguments.weights, arguments.peer)
    for name in arguments.tables:
        for row in TABLES[name](suite):
            print_row(*row)


if __name__ == "__main__":
    main()
