import copy
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from conftest import ROOT, add_noise, save_image, stack_images
from onnx import TensorProto, helper
from PIL import Image, ImageOps

from fdd import Restorer
from fdd.errors import ModelError
from fdd.evaluation.corruptions import Condition, corrupt_image
from fdd.export import tracing
from fdd.export.int8 import find_quantizable_nodes, quantize_step
from fdd.fast import tone
from fdd.fast.network import FastConfig, FastNetwork
from fdd.ops.similarity import compute_psnr
from fdd.runtime.weights import load_weights, save_weights

# Each of these is marked as supported in the operator table of onnx-tensorrt 10.0.
TENSORRT_OPERATORS = """Abs Add And ArgMax Asinh AveragePool Cast Ceil Clip Concat Conv ConvTranspose Cos DepthToSpace
Div Equal Exp Expand Floor Gather GatherElements Gemm Greater GreaterOrEqual GridSample HardSigmoid Identity If Less Log
MatMul Max Min Mod Mul Neg Pad Pow ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize Sigmoid Sin Slice
Softmax Split Sqrt Squeeze Sub Tanh TopK Transpose Unsqueeze Where"""
HEIGHT, WIDTH = 150, 160  # of the single-expert exports, which therefore share one trace


@pytest.fixture(scope="module", autouse=True)
def cache_traces():
    """Trace each combination of weights and options only once, since tracing dominates the time of an export."""
    trace_module, models = tracing._trace_module, {}

    def trace_once(module, size, extra_inputs, **options):
        weights = tuple((name, tensor.numpy().tobytes()) for name, tensor in module.state_dict().items())
        key = (hash(weights), getattr(module, "threshold", None), size, len(extra_inputs), *options.items())
        if key not in models:
            models[key] = trace_module(module, size, extra_inputs, **options)
        return copy.deepcopy(models[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracing, "_trace_module", trace_once)
        yield


@pytest.fixture
def make_float32_restorer(monkeypatch):
    """A function that builds a `Restorer` that computes in float32, as the graph does."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return lambda **options: Restorer(device="cpu", **options)


@pytest.fixture
def compile_openvino(monkeypatch):
    """A function that compiles a file with OpenVINO. The converter is not imported, since it sends telemetry."""
    monkeypatch.setitem(sys.modules, "openvino.tools.ovc", None)
    import openvino

    assert "openvino_telemetry" not in sys.modules
    return lambda path: openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def walk_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from walk_nodes(attribute.g)


def run_onnx(path, images):
    session = onnxruntime.InferenceSession(path)
    return [torch.from_numpy(array) for array in session.run(None, {session.get_inputs()[0].name: images.numpy()})]


def make_degraded_frames(clean_image):
    names = ("gaussian_noise", "defocus_blur", "glass_blur", "snow", "contrast", "pixelate", "zoom_blur")
    letterboxed = np.asarray(ImageOps.expand(Image.fromarray(clean_image[20:-20] // 8), (0, 20), (114,) * 3))
    return stack_images(clean_image, letterboxed, *(corrupt_image(clean_image, Condition(name, 5)) for name in names))


def save_task_model(path, dtype=TensorProto.FLOAT, shape=(1, 3, HEIGHT, WIDTH)):
    """Save a model that computes each channel's mean, with an old opset and YOLO-style metadata."""
    mean = helper.make_node("ReduceMean", ["pixels"], ["output0"], axes=[2, 3], keepdims=0)
    inputs = [helper.make_tensor_value_info("pixels", dtype, shape)]
    outputs = [helper.make_tensor_value_info("output0", dtype, [shape[0], 3])]
    graph = helper.make_graph([mean], "task", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=8)
    helper.set_model_props(model, {"names": "{0: 'car'}"})
    onnx.save(model, path)
    return path


@pytest.mark.slow
def test_dynamic_size_graph_matches_pytorch(run_fdd, tmp_path, clean_image, make_float32_restorer):
    status, output = run_fdd("export", "-o", tmp_path / "fdd.onnx")
    assert status == 0
    assert "Against PyTorch" in output
    assert str(ROOT).encode() not in (tmp_path / "fdd.onnx").read_bytes()
    batch, restorer = make_degraded_frames(clean_image), make_float32_restorer()
    expected = restorer.restore(batch)
    restored, scores = run_onnx(tmp_path / "fdd.onnx", batch)
    assert len({step.family for plan in expected.plans for step in plan}) >= 5
    assert torch.equal(restored[0], batch[0])
    torch.testing.assert_close(scores, expected.damage, atol=1e-3, rtol=0)
    assert compute_psnr(restored, expected.images).min() > 60
    for size in [(1, 1), (7, 300), (33, 17)]:
        image = torch.rand(1, 3, *size)
        assert compute_psnr(run_onnx(tmp_path / "fdd.onnx", image)[0], restorer(image)) > 60


@pytest.mark.slow
def test_fixed_size_graph_uses_tensorrt_operators_and_runs_on_openvino(
    run_fdd, tmp_path, clean_image, make_float32_restorer, compile_openvino
):
    path = tmp_path / "fdd.onnx"
    assert run_fdd("export", "-o", path, "--size", "225x150")[0] == 0
    model = onnx.load(path)
    compiled = compile_openvino(path)
    restorer = make_float32_restorer()
    assert [dimension.dim_value for dimension in model.graph.input[0].type.tensor_type.shape.dim] == [1, 3, 150, 225]
    assert {node.op_type for node in walk_nodes(model.graph)} <= set(TENSORRT_OPERATORS.split())
    attributes = [attribute for node in walk_nodes(model.graph) for attribute in node.attribute]
    assert not any(attribute.name == "antialias" and attribute.i for attribute in attributes)
    for image in make_degraded_frames(clean_image).split(1):
        assert compute_psnr(torch.from_numpy(compiled(image.numpy())[0]), restorer(image)) > 60


@pytest.mark.slow
def test_family_graph_has_no_control_flow(run_fdd, tmp_path, clean_image, make_float32_restorer):
    assert run_fdd("export", "-o", tmp_path / "fdd.onnx", "--family", "noise")[0] == 0
    assert not {node.op_type for node in walk_nodes(onnx.load(tmp_path / "fdd.onnx").graph)} & {"If", "Loop"}
    batch = stack_images(clean_image, add_noise(clean_image), clean_image // 4)
    assert (
        compute_psnr(run_onnx(tmp_path / "fdd.onnx", batch)[0], make_float32_restorer(families=["noise"])(batch)).min()
        > 60
    )


@pytest.mark.parametrize(
    "family", ["noise", *(pytest.param(name, marks=pytest.mark.slow) for name in ("blur", "light"))]
)
def test_int8_selects_exactly_the_unet_convolutions_before_the_head(family):
    # The blur and light experts also have convolutions outside their U-Net, in the deconvolution and the tone.
    expert = load_weights(FastNetwork).get_expert(family)
    step = tracing.trace_step(expert, (HEIGHT, WIDTH), planned=False)
    node_names = find_quantizable_nodes(step)
    actual = {node.input[1] for node in step.graph.node if node.name in node_names and node.op_type.startswith("Conv")}
    expected = {f"expert.trunk.{name}" for name, weight in expert.trunk.named_parameters() if weight.ndim == 4}
    assert actual == expected - {"expert.trunk.head.weight"}


def test_quantize_step_rejects_a_model_without_marked_weights(tmp_path):
    with pytest.raises(ModelError, match="no convolution that can be quantized"):
        quantize_step(onnx.load(save_task_model(tmp_path / "task.onnx")), [])


@pytest.mark.slow
def test_int8_graph_has_int8_weights_and_matches_float32_psnr(
    run_fdd, tmp_path, clean_image, make_float32_restorer, compile_openvino
):
    for seed in range(3):
        save_image(tmp_path / f"frames/{seed}.png", add_noise(clean_image[:, :WIDTH], seed=seed))
    options = ("--size", f"{WIDTH}x{HEIGHT}", "--family", "noise", "--int8", tmp_path / "frames")
    assert run_fdd("export", "-o", tmp_path / "fdd.onnx", *options)[0] == 0
    weights = onnx.load(tmp_path / "fdd.onnx").graph.initializer
    assert sum(len(tensor.raw_data) for tensor in weights if tensor.data_type == TensorProto.INT8) > 500_000
    clean, noisy = stack_images(clean_image[:, -WIDTH:], add_noise(clean_image[:, -WIDTH:], seed=9)).split(1)
    for restored in (
        run_onnx(tmp_path / "fdd.onnx", noisy)[0],
        torch.from_numpy(compile_openvino(tmp_path / "fdd.onnx")(noisy.numpy())[0]),
    ):
        assert (
            compute_psnr(restored, clean) > compute_psnr(make_float32_restorer(families=["noise"])(noisy), clean) - 0.3
        )


@pytest.mark.parametrize(
    ("dtype", "normalization_options"),
    [pytest.param(TensorProto.FLOAT16, (), marks=pytest.mark.slow), (TensorProto.FLOAT, ("--normalise", "signed"))],
)
def test_joined_model_keeps_its_names_and_metadata(
    run_fdd, tmp_path, noisy_image, make_float32_restorer, dtype, normalization_options
):
    model = save_task_model(tmp_path / "task.onnx", dtype)
    status, output = run_fdd(
        "export", "-o", tmp_path / "both.onnx", "--family", "noise", "--model", model, *normalization_options
    )
    assert status == 0
    assert ("--normalise signed" if normalization_options else "as YOLO does") in output
    original, joined = onnx.load(model), onnx.load(tmp_path / "both.onnx")
    onnx.checker.check_model(joined)
    assert joined.graph.input == original.graph.input
    assert joined.graph.output == original.graph.output
    assert joined.metadata_props == original.metadata_props
    image = stack_images(noisy_image[:HEIGHT, :WIDTH])
    means = make_float32_restorer(families=["noise"])(image).mean((2, 3))
    (actual,) = run_onnx(tmp_path / "both.onnx", image if normalization_options else image.half())
    torch.testing.assert_close(actual.float(), 2 * means - 1 if normalization_options else means, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_joined_graph_outputs_the_degradation_score(run_fdd, tmp_path, noisy_image, make_float32_restorer):
    save_weights(FastNetwork(FastConfig(FastConfig().families[:1])), tmp_path / "weights")  # one expert traces quickly
    options = ("--model", save_task_model(tmp_path / "task.onnx"), "--weights", tmp_path / "weights", "--output-damage")
    assert run_fdd("export", "-o", tmp_path / "both.onnx", *options)[0] == 0
    onnx.checker.check_model(model := onnx.load(tmp_path / "both.onnx"))
    assert [output.name for output in model.graph.output] == ["output0", "damage"]
    image = stack_images(noisy_image[:HEIGHT, :WIDTH])
    expected = make_float32_restorer(weights=tmp_path / "weights").damage(image)
    torch.testing.assert_close(run_onnx(tmp_path / "both.onnx", image)[1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--size", "640"), "WIDTHxHEIGHT"),
        (("--size", "9000x9000"), "megapixels"),
        (("--family", "fog"), "unknown family"),
        (("--family", "light", "--threshold", 0.3), "threshold=None"),
        (("--output-damage",), "needs --model"),
        (("--normalise", "imagenet"), "--model"),
        (("--model", "task.onnx", "--size", "32x32"), f"takes {WIDTH}x{HEIGHT}"),
        (("--model", "batches.onnx"), "exactly 4"),
        (("--model", "text.onnx"), "not an ONNX model"),
        (("--int8", "empty"), "no images"),
        (("--model", "task.onnx", "-o", "task.onnx", "--overwrite"), "input"),
    ],
)
def test_invalid_options_report_their_cause_and_write_nothing(
    run_fdd, tmp_path, monkeypatch, options, expected_message
):
    monkeypatch.chdir(tmp_path)
    original_bytes = save_task_model(tmp_path / "task.onnx").read_bytes()
    save_task_model(tmp_path / "batches.onnx", shape=(4, 3, 48, 64))
    (tmp_path / "text.onnx").write_text("not a model")
    (tmp_path / "empty").mkdir()
    status, output = run_fdd("export", "-o", "out.onnx", *options)
    assert status == 1
    assert expected_message in output
    assert not (tmp_path / "out.onnx").exists()
    assert (tmp_path / "task.onnx").read_bytes() == original_bytes


@pytest.mark.parametrize("size", [(5, 40), (64, 64), (150, 1000)])
def test_exportable_thumbnail_matches_antialiased_interpolation(monkeypatch, size):
    image = torch.rand(2, 3, *size)
    expected = tone.make_thumbnail(image)
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    torch.testing.assert_close(tone.make_thumbnail(image), expected, atol=2e-5, rtol=0)
