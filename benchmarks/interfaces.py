"""Time each interface against a baseline that calls the same networks, codecs and corruptions directly.

A command's time includes its start-up.
"""

import io
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image
from reporting import make_parser, parse_with_tables
from timing import bind_each, bind_python_command, compare_timings, make_frames, print_timing_header
from torchvision.models import resnet18
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

from fdd import Restorer
from fdd.evaluation.corruptions import COMMON, Condition, corrupt_image
from fdd.fast.pipeline import apply_plan, make_plan
from fdd.media.video import rewrite_video
from fdd.media.writing import ENCODER_OPTIONS
from fdd.ops.layout import convert_uint8_to_batch
from fdd.ops.similarity import compute_ssim
from fdd.runtime.devices import enable_mixed_precision
from fdd.training.loop import TrainingRun
from fdd.training.losses import PaperLoss, compute_band_loss
from fdd.training.muon import make_optimizers
from fdd.training.recipes import FilterRecipe, train_recipe

CPU = torch.device("cpu")
RESTORER = Restorer(device=CPU)
TRAINING_STEPS = 150


def make_segmenter() -> torch.nn.Module:
    """Return a small task model, because a large one would mask the overhead around it."""
    return lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=11).eval()


def make_classifier() -> torch.nn.Module:
    """Return a small task model for 32x32 images."""
    return resnet18(num_classes=10).eval()


def measure_python_api(_directory: Path) -> None:
    frames = make_frames(480, 360, COMMON)
    function = bind_each(RESTORER, [Image.fromarray(frame) for frame in frames])
    baseline = bind_each(_run_networks, [convert_uint8_to_batch(frame) for frame in frames])
    compare_timings("`Restorer` on 15 PIL images", function, baseline)


def measure_image_directory(directory: Path) -> None:
    frames = make_frames(480, 360, COMMON) * 20
    _write_images(directory / "in", frames)

    def run_baseline() -> None:
        for index in range(len(frames)):
            with Image.open(directory / f"in/{index}.png") as image:
                _run_networks(convert_uint8_to_batch(np.asarray(image)))
                image.save(io.BytesIO(), "PNG", **ENCODER_OPTIONS["PNG"])

    command = _bind_fdd_command("restore", directory / "in", "-o", directory / "out")
    compare_timings("`fdd restore`, 300 PNGs", command, run_baseline, round_count=1)


def measure_videos(directory: Path) -> None:
    for width, height, frame_count in ((480, 360, 300), (1920, 1080, 30)):
        (directory / str(height)).mkdir()
        _measure_video(directory / str(height), width, height, frame_count)


def _measure_video(directory: Path, width: int, height: int, frame_count: int) -> None:
    (noisy,) = make_frames(width, height, ["gaussian_noise"])
    with av.open(directory / "in.mp4", "w") as writer:
        stream = writer.add_stream("libx264", 30, {"crf": "23", "preset": "ultrafast"}, width=width, height=height)
        for shift in range(frame_count):
            writer.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(noisy, shift, 1), format="rgb24")))
        writer.mux(stream.encode(None))

    def run_baseline() -> None:
        rewrite_video(directory / "out.mp4", directory / "baseline.mp4", "mp4", lambda frames: frames)
        batch = convert_uint8_to_batch(noisy)
        for _ in range(frame_count):
            _run_networks(batch)

    label = f"`fdd restore`, {frame_count} frames of {width}x{height} video"
    command = _bind_fdd_command("restore", directory / "in.mp4", "-o", directory / "out.mp4")
    compare_timings(label, command, run_baseline, round_count=1)


def measure_corruption(directory: Path) -> None:
    clean_images = _write_clean_images(directory, 24)

    def run_baseline() -> None:
        for clean in clean_images:
            for name in COMMON:
                corrupted = corrupt_image(clean, Condition(name, 5))
                Image.fromarray(corrupted).save(io.BytesIO(), "PNG", **ENCODER_OPTIONS["PNG"])

    options = ("--corruption", "common", "--severity", 5)
    command = _bind_fdd_command("corrupt", directory / "images", "-o", directory / "out", *options)
    compare_timings("`fdd corrupt`, 360 outputs", command, run_baseline, round_count=1)


def measure_evaluation(directory: Path) -> None:
    clean_images = _write_clean_images(directory, 12)
    model = make_segmenter()

    @torch.no_grad()
    def run_baseline() -> None:
        for clean in clean_images:
            corrupted = [corrupt_image(clean, Condition(name, 5)) for name in COMMON]
            images = convert_uint8_to_batch(np.stack([*corrupted, clean]))
            for batch in (images, RESTORER(images)):
                for image in batch.split(1):
                    model(image)["out"].argmax(1)
                    compute_ssim(image, images[-1:])

    options = ("--task", "segmentation", "--model", f"{__file__}:make_segmenter")
    command = _bind_fdd_command("evaluate", directory, "-o", directory / "out", *options)
    compare_timings("`fdd evaluate`, 384 scores", command, run_baseline, round_count=1)


def measure_cifar_evaluation(directory: Path) -> None:
    """Time a dataset in CIFAR-10-C's layout, where each of five severities has 10,000 images."""
    images = np.stack(make_frames(32, 32, ["gaussian_noise"]) * 50_000)
    np.save(directory / "gaussian_noise.npy", images)
    np.save(directory / "labels.npy", np.arange(len(images)) % 10)
    model = make_classifier()

    @torch.no_grad()
    def run_baseline() -> None:
        for batch in torch.from_numpy(images[-10_000:]).permute(0, 3, 1, 2).split(32):
            model(batch / 255)
            model(RESTORER(batch / 255))

    options = ("--task", "classification", "--model", f"{__file__}:make_classifier", "--corruption", "gaussian_noise")
    command = _bind_fdd_command("evaluate", directory, "-o", directory / "out", *options)
    compare_timings("`fdd evaluate`, 20,000 scores at 32x32", command, run_baseline, round_count=1)


def measure_training(directory: Path) -> None:
    """Time the training loop, with its cropping and degradations, against optimizer steps on one fixed batch."""
    _write_clean_images(directory, 12)
    recipes = {"the default's noise expert": FilterRecipe(preset="fast", parts=("noise",)), "Y-FPN": FilterRecipe()}
    for name, recipe in recipes.items():
        run = TrainingRun(directory / "images", directory / "weights", TRAINING_STEPS, device="cpu")
        progress = train_recipe(recipe, run)
        label = f"training {name}, {TRAINING_STEPS * recipe.batch} crops"
        compare_timings(label, partial(list, progress), _make_training_baseline(recipe), round_count=1)


def _make_training_baseline(recipe: FilterRecipe) -> Callable[[], None]:
    network = recipe.build_objective(Path("absent")).network.to(memory_format=torch.channels_last)
    is_expert = bool(recipe.parts)
    if is_expert:
        network = network.get_expert("noise")
    optimizers = make_optimizers(network, 1e-3)
    clean, degraded = torch.rand(2, recipe.batch, 3, recipe.crop, recipe.crop)

    def run_steps() -> None:
        for _ in range(TRAINING_STEPS):
            with enable_mixed_precision(CPU):
                output = network(degraded, degraded, None) if is_expert else network(degraded)
            loss = compute_band_loss(output, clean) if is_expert else PaperLoss()(output.filter(degraded), clean)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    return run_steps


@torch.no_grad()
def _run_networks(image: torch.Tensor) -> None:
    network = RESTORER.backend.network
    apply_plan(network, image, make_plan(network, image, RESTORER.threshold).strengths)


def _bind_fdd_command(*arguments: object) -> Callable[[], object]:
    return bind_python_command("-m", "fdd", *arguments)


def _write_clean_images(directory: Path, image_count: int) -> list[np.ndarray]:
    """Write shifted copies of the sample image to `directory`/images, and return them."""
    (clean,) = make_frames(480, 360, ["clean"])
    images = [np.roll(clean, 8 * index, 1) for index in range(image_count)]
    _write_images(directory / "images", images)
    return images


def _write_images(directory: Path, images: list[np.ndarray]) -> None:
    directory.mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{index}.png", compress_level=1)


TABLES = {
    "python": measure_python_api,
    "folder": measure_image_directory,
    "video": measure_videos,
    "corrupting": measure_corruption,
    "evaluating": measure_evaluation,
    "evaluating_many": measure_cifar_evaluation,
    "training": measure_training,
}


def main() -> None:
    parser = make_parser(__doc__)
    arguments = parse_with_tables(parser, TABLES)
    print_timing_header()
    for name in arguments.tables:
        with tempfile.TemporaryDirectory() as directory:
            TABLES[name](Path(directory))


if __name__ == "__main__":
    main()
