"""The implementation of `fdd export`: trace, quantize, assemble and join the graph, and verify it against PyTorch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor
from torch.nn import functional

from fdd.errors import MediaError, ModelError, SettingError
from fdd.export import joining
from fdd.export.assembly import assemble_graph
from fdd.export.int8 import quantize_step
from fdd.export.tracing import Size, open_session, trace_plan, trace_step
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import DEFAULT_THRESHOLD, apply_plan, make_plan
from fdd.media.directories import find_images
from fdd.media.reading import read_image
from fdd.ops.layout import convert_uint8_to_batch
from fdd.ops.similarity import compute_psnr
from fdd.restorer import validate_options
from fdd.runtime.atomic import write_atomically
from fdd.runtime.overwrite import validate_output
from fdd.runtime.weights import load_weights
from fdd.task_models.comparison import compute_output_difference
from fdd.task_models.preprocessing import NORMALIZATIONS, Preprocessing, parse_size

MAX_CALIBRATION_FRAMES = 16
MAX_CALIBRATION_SIZE = 768  # the crop of a calibration frame, if the graph has no fixed size
MAX_VERIFIED_FRAMES = 4
MAX_PIXELS = 4096 * 4096  # a graph does not tile its input
MIN_PSNR = {"float32": 40, "int8": 25}

ProgressTracker = Callable[[Iterable[Any], int], Iterable[Any]]


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The options of `fdd export`. Raises `SettingError` for an invalid combination."""

    weights: str | None = None
    threshold: float | None = None
    families: tuple[str, ...] = ()
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    model_path: Path | None = None
    calibration_directory: Path | None = None
    output_damage: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        validate_options("fast", self.families, threshold=self.threshold)
        if self.preprocessing.normalise and self.model_path is None:
            raise SettingError("--normalise describes the input of the joined model, so it needs --model")
        if self.output_damage and (self.model_path is None or self.families):
            raise SettingError(
                "--output-damage adds the gate's score to a joined graph: it needs --model, and no --family"
            )


@torch.no_grad()
def export_graph(options: ExportOptions, output_path: Path, track_progress: ProgressTracker) -> Iterator[str]:
    """Write the graph if it passes verification. Yield messages that report the assumptions and the measurements."""
    calibration_directory = options.calibration_directory
    calibration_paths = calibration_directory.rglob("*") if calibration_directory else ()
    validate_output(output_path, options.overwrite, [options.weights, options.model_path, *calibration_paths])
    normalization = options.preprocessing.normalise
    model = joining.read_model(options.model_path) if options.model_path else None
    size = parse_size(options.preprocessing.size) if options.preprocessing.size else None
    if model:
        size = joining.resolve_input_size(model, size)
        model_input = "RGB in [0, 1], as YOLO does; if not, pass --normalise"
        if normalization:
            model_input = f"--normalise {normalization}"
        yield f"The joined graph takes RGB in [0, 1]. Assuming that {options.model_path} takes {model_input}."
    if size and size[0] * size[1] > MAX_PIXELS:
        raise SettingError(
            f"the input size {size[1]}x{size[0]} exceeds {MAX_PIXELS // 10**6} megapixels, "
            "the limit for a graph, which does not tile"
        )
    network = load_weights(FastNetwork, options.weights)
    frames = _read_frames(calibration_directory, size) if calibration_directory else _generate_test_frames(size)
    graph, expected_images = _build_graph(network, options, size, frames, track_progress)
    precision = "int8" if calibration_directory else "float32"
    yield _verify_graph(graph, frames[:MAX_VERIFIED_FRAMES], expected_images[:MAX_VERIFIED_FRAMES], precision)
    if model:
        graph, difference = _join_model(graph, model, normalization, frames[0], expected_images[0])
        yield f"The joined graph's outputs differ by {difference:.3%} from the model's on PyTorch's restored frame."
        yield (
            "The joined graph restores the frame after you resize or letterbox it. "
            "To score that order, run `fdd evaluate --order resize-first`."
        )
        if options.output_damage:
            joining.add_damage_output(graph)
    write_atomically(output_path, graph.SerializeToString())


def _build_graph(
    network: FastNetwork, options: ExportOptions, size: Size, frames: Sequence[Tensor], track_progress: ProgressTracker
) -> tuple[ModelProto, list[Tensor]]:
    """Return the restorer's graph and PyTorch's results for `frames`. Each expert is calibrated on its own inputs."""
    names = network.find_expert_names(options.families) if options.families else network.expert_names
    experts = [network.get_expert(name) for name in names]
    threshold = DEFAULT_THRESHOLD if options.threshold is None else options.threshold
    has_gate = not options.families
    frame_strengths = [
        make_plan(network, frame, threshold).strengths if has_gate else torch.ones(1, len(names)) for frame in frames
    ]
    steps = []
    images = list(frames)
    for index, expert in track_progress(enumerate(experts), len(experts)):
        step = trace_step(expert, size, has_gate)
        inputs = [(image, strengths[:, index]) for image, strengths in zip(images, frame_strengths, strict=True)]
        active_inputs = [(image, strength) for image, strength in inputs if strength.any()]
        steps.append(quantize_step(step, active_inputs) if options.calibration_directory and active_inputs else step)
        images = [apply_plan(network, image, strength[:, None], [names[index]]) for image, strength in inputs]
    plan_graph = trace_plan(network, threshold, size) if has_gate else None
    return assemble_graph(plan_graph, steps, size), images


def _verify_graph(
    graph: ModelProto, frames: Sequence[Tensor], expected_images: Sequence[Tensor], precision: str
) -> str:
    """Return a message with the graph's error. Raises `ModelError` if the PSNR is below `MIN_PSNR[precision]`."""
    session = open_session(graph)
    pairs = [
        (torch.from_numpy(_run_session(session, frame)["restored"]), expected)
        for frame, expected in zip(frames, expected_images, strict=True)
    ]
    min_psnr = min(float(compute_psnr(actual, expected)) for actual, expected in pairs)
    max_error = 255 * max(float((actual - expected).abs().max()) for actual, expected in pairs)
    if not min_psnr >= MIN_PSNR[precision]:  # also true for NaN
        raise ModelError(
            f"the {precision} graph has a PSNR of {min_psnr:.0f} dB against PyTorch, below the required "
            f"{MIN_PSNR[precision]} dB; no file was written"
        )
    return (
        f"Against PyTorch on {len(pairs)} frames: minimum PSNR {min_psnr:.0f} dB, "
        f"maximum pixel error {max_error:.2g} gray levels."
    )


def _join_model(
    graph: ModelProto, model: ModelProto, normalization: str | None, frame: Tensor, restored_frame: Tensor
) -> tuple[ModelProto, float]:
    """Return the joined graph, and the relative difference of its outputs for `frame` from those of `model` alone."""
    mean, std = NORMALIZATIONS[normalization] if normalization else ((0.0,) * 3, (1.0,) * 3)
    joined_graph = joining.join_graphs(graph, model, mean, std)
    model_input = (restored_frame - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    actual = _run_session(open_session(joined_graph), frame)
    expected = _run_session(open_session(model), model_input)
    return joined_graph, compute_output_difference(actual, expected)


def _run_session(session: Any, images: Tensor) -> dict[str, np.ndarray]:
    """Return every output, by name."""
    (graph_input,) = session.get_inputs()
    pixels = images.numpy().astype(np.float16 if graph_input.type == "tensor(float16)" else np.float32)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {graph_input.name: pixels}), strict=True))


def _read_frames(directory: Path, size: Size) -> list[Tensor]:
    paths = find_images(directory)
    if not paths:
        raise MediaError(f"there are no images in {directory} to calibrate on")
    count = min(len(paths), MAX_CALIBRATION_FRAMES)
    arrays = (read_image(paths[index * len(paths) // count]).to_rgb8() for index in range(count))
    return [_crop_or_resize(convert_uint8_to_batch(pixels), size) for pixels in arrays]


def _crop_or_resize(frame: Tensor, size: Size) -> Tensor:
    """Resize `frame` only for a fixed `size`, as the user must too. Otherwise crop it, since resizing reduces noise."""
    if size is None:
        return frame[..., :MAX_CALIBRATION_SIZE, :MAX_CALIBRATION_SIZE].contiguous()
    return functional.interpolate(frame, size, mode="bilinear").contiguous()


def _generate_test_frames(size: Size) -> list[Tensor]:
    """Return noisy, dark, low-contrast and clean versions of a pattern with edges at several scales."""
    generator = torch.Generator().manual_seed(0)
    size = size or (120, 168)
    layers = [
        functional.interpolate(torch.rand(1, 3, cell_count, cell_count, generator=generator), size)
        for cell_count in (3, 11, 37)
    ]
    pattern = torch.stack(layers).mean(0)
    noise = torch.randn(1, 3, *size, generator=generator)
    frames = pattern + 0.2 * noise, pattern / 8, pattern / 5 + 0.5, pattern
    return [(frame + 0.004 * noise).clamp(0, 1) for frame in frames]
