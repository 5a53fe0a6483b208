"""ONNX task models: output layouts, metadata, devices, and comparing two graphs' outputs."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from conftest import save_image
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import fdd
from fdd.errors import DataError, ModelError
from fdd.task_models.comparison import compute_output_difference
from fdd.task_models.preprocessing import Preprocessing
from fdd.task_models.sources import load_model

IMAGE = torch.zeros(1, 3, 32, 64)


def save_graph(path, output, size=(64, 64), **metadata):
    """Save a graph with a constant `output`. It fails unless its input's dimensions are multiples of 32."""
    graph = helper.make_graph(
        [
            helper.make_node("SpaceToDepth", ["images"], ["cells"], blocksize=32),
            helper.make_node("ReduceMin", ["cells"], ["minimum"], keepdims=0),
            helper.make_node("Sub", ["minimum", "minimum"], ["zero"]),
            helper.make_node("Add", ["value", "zero"], ["output0"]),
        ],
        "constant",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, *size])],
        [helper.make_tensor_value_info("output0", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.float32(output)[None], "value")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path / "model.onnx")
    return path / "model.onnx"


def load_graph(path, task="detection", device="cpu", size=None):
    return load_model(path, task, torch.device(device), Preprocessing(size))


def pad_rows(*rows, row_count=84):
    return np.pad(np.array(rows, float), ((0, row_count - len(rows)), (0, 0)))


V8_OUTPUT = pad_rows([32, 32, 32, 32, 0.9, 0]).T


@pytest.mark.parametrize(("size", "max_value"), [(64, 1.4), (64, 5), (640, 15)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_undecoded_or_normalized_boxes_are_rejected(tmp_path, size, max_value, is_transposed):
    rows = np.hstack([np.random.default_rng(0).uniform(0, max_value, (84, 4)), np.full((84, 3), 0.5)])
    with pytest.raises(ModelError, match=r"export it with decoding.*normalized"):
        load_graph(save_graph(tmp_path, rows.T if is_transposed else rows, (size, size)))(IMAGE)


@pytest.mark.parametrize("scores", [(0, 0.9, 0), (0, 0.9), (0.9, 1)])
@pytest.mark.parametrize("metadata", [{"head": "RTDETRDecoder"}, {"description": "Ultralytics rtdetr-l model"}])
def test_rt_detr_boxes_are_fractions_of_the_stretched_image(tmp_path, scores, metadata):
    (boxes,) = load_graph(save_graph(tmp_path, pad_rows([0.5, 0.25, 0.5, 0.25, *scores]), **metadata))(IMAGE)
    assert (boxes.corners.tolist(), boxes.classes.tolist()) == ([[0.25, 0.125, 0.75, 0.375]], [1])


def test_size_is_rounded_up_to_the_stride(tmp_path):
    model = load_graph(save_graph(tmp_path, V8_OUTPUT, ("H", "W"), stride=32), size="100x40")
    assert model.resize(IMAGE).frames.shape[-2:] == (64, 128)
    with pytest.raises(ModelError, match=r"100x40 input.*stride \(usually 32\)"):
        load_graph(save_graph(tmp_path, V8_OUTPUT, ("H", "W")), size="100x40")


@pytest.mark.parametrize(
    ("task", "metadata", "expected_message"),
    [
        ("depth", {"task": "detect"}, "task='detect'"),
        ("classification", {"task": "pose"}, "task='pose'"),
        ("detection", {"task": "classify"}, "--task classification"),
        ("detection", {"task": "obb"}, "oriented boxes"),
        ("depth", {}, "not a channels-first depth map"),
    ],
)
def test_graph_for_another_task_is_rejected(tmp_path, task, metadata, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        load_graph(save_graph(tmp_path, V8_OUTPUT, **metadata), task)(IMAGE)


def evaluate_coco(directory, category_ids, labeled_id, detection, **options):
    """Return the AP50 of an end-to-end graph without names that outputs one `detection`."""
    save_image(directory / "data/a.png", np.zeros((64, 64, 3), np.uint8))
    content = {
        "images": [{"id": 0, "file_name": "a.png"}],
        "categories": [{"id": index, "name": f"shape {index}"} for index in category_ids],
        "annotations": [{"image_id": 0, "category_id": labeled_id, "bbox": [16, 16, 32, 32]}],
    }
    (directory / "data/_annotations.coco.json").write_text(json.dumps(content))
    benchmark = fdd.Benchmark(directory / "data", "detection", save_graph(directory, pad_rows(detection)), **options)
    results = fdd.evaluate(benchmark, output=directory / "out", methods=[], corruptions="none")
    return results.row("none", "clean").value


@pytest.mark.parametrize(
    ("category_ids", "labeled_id", "detection"),
    [
        ((0, 1, 2), 1, (16, 16, 48, 48, 0.9, 0)),
        ((0, 1, 2), 2, (0, 0, 8, 8, 0.9, 1)),
        ((1, 2, 3), 3, (16, 16, 48, 48, 0.9, 2)),
        ((0, 1), 0, (16, 16, 48, 48, 0.9, 1)),
    ],
)
def test_unnamed_classes_that_may_not_be_the_category_ids_are_rejected(tmp_path, category_ids, labeled_id, detection):
    with pytest.raises(DataError, match="--classes"):
        evaluate_coco(tmp_path, category_ids, labeled_id, detection)


def test_unnamed_classes_are_scored_by_id_or_by_a_names_file(tmp_path):
    assert evaluate_coco(tmp_path, (1, 2, 5), 5, (16, 16, 48, 48, 0.9, 5), scored_classes="shape 5") == 100
    (names_path := tmp_path / "names.txt").write_text("shape 1\nshape 2\n")
    assert evaluate_coco(tmp_path, (0, 1, 2), 1, (16, 16, 48, 48, 0.9, 0), classes=str(names_path)) == 100


def test_cuda_index_is_passed_to_the_provider_and_cpu_fallback_is_reported(tmp_path, monkeypatch, caplog):
    requested_providers, create_session = [], onnxruntime.InferenceSession

    def create_cpu_session(path, options, providers):
        requested_providers.extend(providers)
        return create_session(path, options, ["CPUExecutionProvider"])

    path = save_graph(tmp_path, V8_OUTPUT)
    assert not load_graph(path).device_note
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_cpu_session)
    model = load_graph(path, device="cuda:1")
    assert requested_providers[0] == ("CUDAExecutionProvider", {"device_id": 1})
    assert "runs on the CPU, not on cuda:1" in model.device_note
    assert caplog.messages == [model.device_note]


def create_detections(generator, row_count=30):
    """Return (N, 6) corners, scores and classes."""
    origins = generator.uniform(0, 500, (row_count, 2))
    corners = np.hstack([origins, origins + generator.uniform(20, 100, (row_count, 2))])
    return np.column_stack([corners, generator.uniform(0.2, 1, row_count), generator.integers(0, 3, row_count)])


def format_end_to_end(rows):
    return {"output0": rows[None]}


def format_separate_outputs(rows):
    return {"det_boxes": rows[:, :4], "det_scores": rows[:, 4], "det_classes": rows[:, 5].astype(int)}


def format_rt_detr(rows):
    boxes = np.hstack([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]]) / 640
    return {"output0": np.hstack([boxes, np.eye(3)[rows[:, 5].astype(int)] * rows[:, 4:5]])[None]}


@pytest.mark.parametrize("format_outputs", [format_end_to_end, format_separate_outputs, format_rt_detr])
@given(seed=st.integers(0, 10**6))
def test_detections_are_compared_as_sets(format_outputs, seed):
    generator = np.random.default_rng(seed)
    rows = create_detections(generator)

    def compare_rows(actual_rows):
        return compute_output_difference(format_outputs(actual_rows), format_outputs(rows))

    reordered_rows = generator.permutation(rows) + np.array([1e-3] * 4 + [1e-5, 0])
    reordered_rows[reordered_rows[:, 4].argmin(), :4] += 200  # TopK broke a tie for the last rank differently
    assert compare_rows(reordered_rows) < 1e-3
    assert compare_rows(np.column_stack([rows[:, :5], (rows[:, 5] + 1) % 3])) > 0.7
    assert compare_rows(rows * (1, 1, 1, 1, 0.5, 1)) == pytest.approx(1 / 3)
    assert compare_rows(rows[rows[:, 4] < rows[:, 4].max()]) > 0.01


def test_dense_outputs_are_compared_elementwise():
    logits = np.random.default_rng(0).normal(size=(1, 6, 84))
    indices = np.arange(4)[None]
    assert compute_output_difference({"y": 1.1 * logits}, {"y": logits}) == pytest.approx(0.1)
    assert compute_output_difference({"y": logits[:, ::-1]}, {"y": logits}) > 1
    assert compute_output_difference({"y": logits, "z": indices % 3}, {"y": logits, "z": indices}) == 0.25
    for mismatch in ({"y": logits[:, :3]}, {"z": logits}, {"y": logits * np.nan}):
        assert compute_output_difference(mismatch, {"y": logits}) == 1
