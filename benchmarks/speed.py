"""Time each interface against one baseline: a float32 ResNet-50 forward pass over the same pixels, in plain PyTorch."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from reporting import make_parser
from timing import bind_each, bind_python_command, compare_timings, make_frames, print_timing_header
from torchvision.models import resnet50

from fdd import Restorer
from fdd.evaluation.corruptions import COMMON, SETS
from fdd.ops.layout import convert_uint8_to_batch
from fdd.task_models.sources import call_factory

RESNET = resnet50().eval()
IMAGE_SIZES = ((224, 224), (641, 479), (1280, 720), (1920, 1080), (2048, 1024))
FILE_COUNT = 300


def make_batches(width: int, height: int, corruptions: Sequence[str]) -> list[torch.Tensor]:
    """Return a (1, 3, height, width) batch for each of `corruptions`."""
    return [convert_uint8_to_batch(frame) for frame in make_frames(width, height, corruptions)]


def compare_with_resnet(
    label: str, function: Callable[[torch.Tensor], object], batches: list[torch.Tensor], round_count: int = 5
) -> None:
    """Print the mean time of `function` over `batches` of one size, and that of ResNet-50."""
    baseline = partial(RESNET, batches[0])
    compare_timings(label, bind_each(function, batches), baseline, image_count=len(batches), round_count=round_count)


def measure_python_api(arguments: argparse.Namespace) -> None:
    degraded = make_batches(480, 360, COMMON)
    # With a threshold of 0, the gate skips no frame.
    ungated = Restorer(threshold=0, device="cpu")
    compare_with_resnet("`Restorer(threshold=0)`, 480x360", ungated, degraded, round_count=3)
    if arguments.peer:
        label = f"{arguments.peer.rpartition(':')[2]}, 480x360"
        compare_with_resnet(label, call_factory(arguments.peer), degraded, round_count=3)
    compare_with_resnet("The `mixed` set", ungated, make_batches(480, 360, SETS["mixed"]))
    for path in arguments.onnx or ():
        for runtime, function in load_runtimes(path).items():
            compare_with_resnet(f"{path.name}, {runtime}", function, degraded, round_count=3)

    restorer = Restorer(device="cpu")
    compare_with_resnet("A clean frame, 480x360", restorer, make_batches(480, 360, ["clean"] * 9))
    stream_frames = [degraded[0]] * 9
    compare_timings(
        "`Restorer.stream`, 480x360",
        lambda: list(restorer.stream(stream_frames)),
        partial(RESNET, degraded[0]),
        image_count=len(stream_frames),
    )
    small_images = torch.cat(make_batches(32, 32, COMMON) * 34)
    compare_with_resnet(f"A batch of {len(small_images)} at 32x32", restorer, [small_images], round_count=3)
    for width, height in IMAGE_SIZES:
        batches = make_batches(width, height, ("gaussian_noise", "defocus_blur", "contrast"))
        compare_with_resnet(f"{width}x{height}", restorer, batches, round_count=2)


def measure_slow_cases() -> None:
    large_image = make_batches(2000, 1000, ["gaussian_noise"])[0].repeat(1, 1, 4, 3)
    # On the full image, ResNet-50 would need over 10 GB of memory.
    tiles = [tile for strip in large_image.chunk(4, 2) for tile in strip.chunk(3, 3)]
    compare_timings("6000x4000", partial(Restorer(device="cpu"), large_image), bind_each(RESNET, tiles), round_count=1)
    noisy = make_batches(480, 360, ["gaussian_noise"])
    for method, stride in (("paper", 1), ("paper", 3), ("dda", 1)):
        restorer = Restorer(method, stride=stride, device="cpu")
        compare_with_resnet(f"`{method}`, stride {stride}, 480x360", restorer, noisy, round_count=2)


def load_runtimes(path: Path) -> dict[str, Callable[[torch.Tensor], object]]:
    """Return a function that runs the ONNX file at `path` in its own precision, for each runtime."""
    sys.modules["openvino.tools.ovc"] = None  # importing the converter sends telemetry
    import onnxruntime
    import openvino

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # spinning threads would slow the baseline
    session = onnxruntime.InferenceSession(path, options)
    # Without the hint, OpenVINO selects bfloat16 where the CPU supports it.
    compiled_model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return {
        "ONNX Runtime": lambda image: session.run(None, {"images": image.numpy()}),
        "OpenVINO": lambda image: compiled_model(image.numpy()),
    }


def measure_commands(directory: Path) -> None:
    """Time the command line, including start-up."""
    degraded = make_frames(480, 360, COMMON)
    (directory / "in").mkdir()
    for index in range(FILE_COUNT):
        Image.fromarray(degraded[index % len(degraded)]).save(directory / f"in/{index}.png", compress_level=1)
    restore_arguments = ("-m", "fdd", "restore", "--overwrite", "--device", "cpu", "-o", directory / "out")
    compare_timings(
        f"`fdd restore`, {FILE_COUNT} PNGs",
        bind_python_command(*restore_arguments, directory / "in"),
        partial(RESNET, convert_uint8_to_batch(degraded[0])),
        image_count=FILE_COUNT,
        round_count=2,
    )
    import_torch = bind_python_command("-c", "import torch")
    commands = {
        "`fdd restore`, one image": bind_python_command(*restore_arguments, directory / "in/0.png"),
        "`fdd --help`": bind_python_command("-m", "fdd", "--help"),
    }
    for label, command in commands.items():
        compare_timings(f"{label}, against `import torch`", command, import_torch, round_count=3)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--slow", action="store_true", help="also time 24 megapixels and the diffusion methods")
    parser.add_argument("--float32", action="store_true", help="time the path of CPUs without bfloat16")
    parser.add_argument("--onnx", type=Path, action="append", help="a file from `fdd export --size 480x360`")
    parser.add_argument("--peer", help="file.py:function that returns another restorer")
    arguments = parser.parse_args()
    if arguments.float32:
        torch.cpu._is_avx512_bf16_supported = lambda: False
    print_timing_header()
    with torch.inference_mode(), tempfile.TemporaryDirectory() as directory:
        measure_python_api(arguments)
        if arguments.slow:
            measure_slow_cases()
        if not arguments.float32:  # the override above does not apply in subprocesses
            measure_commands(Path(directory))


if __name__ == "__main__":
    main()
