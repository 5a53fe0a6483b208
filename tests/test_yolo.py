"""YOLO datasets and exports. The test graphs detect a bright block at any position in their input."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from conftest import save_image
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from PIL import ExifTags, Image
from torchvision.ops import batched_nms

import fdd
from fdd.errors import DataError, ModelError
from fdd.evaluation.data.layouts import open_dataset
from fdd.evaluation.data.samples import Classes
from fdd.evaluation.methods import Method
from fdd.task_models.boxes import Boxes
from fdd.task_models.geometry import letterbox_images
from fdd.task_models.yolo import apply_nms

INPUT_SIZE = 64
ANCHOR_COUNT = 20
BLOCK_LABEL = "1 0.25 0.375 0.25 0.25\n"


def save_detector(path, layout, names=("car", "block"), half=False, batch=1, dynamic=False, has_metadata=True):
    """Save a graph in which two anchors detect the block as the last class. The second is a duplicate for NMS."""
    classes = np.eye(len(names))[-1]
    # Each row is a linear map of (cx, cy, w, h, whether there is a block).
    box = [[1, 0, -0.5, 0], [0, 1, 0, -0.5], [1, 0, 0.5, 0], [0, 1, 0, 0.5]] if layout == "end-to-end" else np.eye(4)
    make_score_columns = {
        "v8": lambda score: score * classes,
        "v5": lambda score: [score, *classes],
        "end-to-end": lambda score: [score, len(names) - 1],
    }[layout]
    table = np.zeros((ANCHOR_COUNT, 4 + len(make_score_columns(0)), 5))
    for anchor, score in enumerate([0.9] if layout == "end-to-end" else [0.9, 0.8]):
        table[anchor, :4, :4] = box
        table[anchor, 4:, 4] = make_score_columns(score)
    table = table.transpose(1, 0, 2) if layout == "v8" else table
    constants = {
        "threshold": np.array(0.7),
        "centers": np.arange(INPUT_SIZE) + 0.5,
        "one": np.ones(1),
        "table": table[None].repeat(batch, 0),
    }
    make_node = helper.make_node
    dtype = TensorProto.FLOAT16 if half else TensorProto.FLOAT
    nodes = [
        make_node("Cast", ["images"], ["frame"], to=TensorProto.FLOAT),
        make_node("Greater", ["frame", "threshold"], ["is_bright"]),
        make_node("Cast", ["is_bright"], ["bright"], to=TensorProto.FLOAT),
    ]
    for name, axes in (("x", [0, 1, 2]), ("y", [0, 1, 3])):
        nodes += [
            make_node("ReduceMax", ["bright"], [f"{name}_on"], axes=axes, keepdims=0),
            make_node("ReduceL1", [f"{name}_on"], [f"{name}_size"]),
            make_node("Max", [f"{name}_size", "one"], [f"{name}_count"]),
            make_node("MatMul", [f"{name}_on", "centers"], [f"{name}_sum"]),
            make_node("Div", [f"{name}_sum", f"{name}_count"], [name]),
        ]
    nodes += [
        make_node("Sign", ["x_size"], ["has_block"]),
        make_node("Concat", ["x", "y", "x_size", "y_size", "has_block"], ["box"], axis=0),
        make_node("MatMul", ["table", "box"], ["rows"]),
        make_node("Cast", ["rows"], ["output0"], to=dtype),
    ]
    graph = helper.make_graph(
        nodes,
        "yolo",
        [
            helper.make_tensor_value_info(
                "images", dtype, ["B", 3, "H", "W"] if dynamic else [batch, 3, INPUT_SIZE, INPUT_SIZE]
            )
        ],
        [helper.make_tensor_value_info("output0", dtype, None)],
        [numpy_helper.from_array(value.astype(np.float32), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    if has_metadata:
        helper.set_model_props(model, {"names": str(dict(enumerate(names))), "imgsz": str([INPUT_SIZE, INPUT_SIZE])})
    onnx.save_model(model, path)
    return path


@pytest.fixture
def data_yaml(tmp_path):
    """The data.yaml of a wide image, a tall one with an EXIF rotation, and one without objects."""
    for name, size in (("wide", (64, 128)), ("tall", (256, 128)), ("empty", (48, 48))):
        pixels = np.zeros((*size, 3), np.uint8)
        if name != "empty":
            pixels[size[0] // 4 : size[0] // 2, size[1] // 8 : 3 * size[1] // 8] = 255
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if name == "tall" else 1
        save_image(tmp_path / f"images/val/{name}.png", np.rot90(pixels) if name == "tall" else pixels, exif=exif)
    (tmp_path / "labels/val").mkdir(parents=True)
    (tmp_path / "labels/val/wide.txt").write_text(BLOCK_LABEL)
    (tmp_path / "labels/val/tall.txt").write_text("1 0.125 0.25 0.375 0.25 0.25 0.5\n")
    marker_path = tmp_path / "download_marker"
    (tmp_path / "data.yaml").write_text(
        f"path: .\nval: images/val\nnames: [no, block]\ndownload: touch {marker_path}\n"
    )
    return tmp_path / "data.yaml"


def compute_ap(data_yaml, model):
    results = fdd.evaluate(
        data_yaml, "detection", model, output=data_yaml.parent / "out", methods=[], corruptions="none"
    )
    return results.row("none", "clean", metric="ap").value


@pytest.mark.parametrize("layout", ["v8", "v5", "end-to-end"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"half": True},
        {"names": ["block"]},
        {"names": ["a", "b", "block"], "batch": 2},
        {"dynamic": True},
        {"has_metadata": False},
    ],
    ids=str,
)
def test_every_export_layout_maps_boxes_back_through_the_letterbox(data_yaml, layout, options):
    assert compute_ap(data_yaml, save_detector(data_yaml.with_name("best.onnx"), layout, **options)) == pytest.approx(
        100
    )
    assert not data_yaml.with_name("download_marker").exists()


def test_model_with_mismatched_classes_is_rejected(data_yaml):
    with pytest.raises(DataError, match="'block', which the model does not predict"):
        compute_ap(data_yaml, save_detector(data_yaml.with_name("best.onnx"), "v8", ["car", "bus"]))
    with pytest.raises(DataError, match="has 2 classes, and the model predicts 3"):
        compute_ap(
            data_yaml, save_detector(data_yaml.with_name("best.onnx"), "v8", ["a", "b", "c"], has_metadata=False)
        )
    model = onnx.load(path := save_detector(data_yaml.with_name("best.onnx"), "v8"))
    helper.set_model_props(model, {"names": str(["a", "b", "c", "block"])})
    onnx.save_model(model, path)
    with pytest.raises(ModelError, match=r"outputs \(1, 6, 20\) for 4 classes"):
        compute_ap(data_yaml, path)


def read_boxes(path):
    samples = open_dataset(path, "detection", Classes(names=["block"])).samples
    return [box for sample in samples for box in sample.label.read((1, 1)).corners.tolist()]


@pytest.mark.parametrize(
    ("config", "encoding"),
    [
        ("val: [images/val]\r\nnames:\r\n  0: a\r\n  1: Block\r\n", "utf-8-sig"),
        ("path: /on/another/machine\nval: images\\val\nnc: 2\nnames: ['a', 'block']", "utf-16"),
        ("val: ../images/val\nnames: [a, block]", "utf-8"),
        ("validation: images/val\nnames: [a, block]", "utf-8"),
        ("val: val.txt\nnames: [a, block]", "utf-8"),
    ],
)
def test_data_yaml_variants_and_encodings_are_accepted(data_yaml, config, encoding):
    data_yaml.write_text(config, encoding)
    data_yaml.with_name("val.txt").write_text(
        f"./images/val/tall.png\n\n{data_yaml.parent}/images/val/wide.png\n", encoding
    )
    (data_yaml.parent / "labels/val/wide.txt").write_text(
        "1.0\t0.25  0.375 2.5e-1 .25 \r\n\r\n" + BLOCK_LABEL, encoding
    )
    assert read_boxes(data_yaml) == read_boxes(data_yaml.parent) == [[0.125, 0.25, 0.375, 0.5]] * 2


@pytest.mark.parametrize(
    ("file", "text", "expected_message"),
    [
        ("labels/val/wide.txt", BLOCK_LABEL + "1 32 24 32 16", "line 2: its coordinates must be fractions"),
        ("labels/val/wide.txt", "1 0,25 0,375 0,25 0,25", "not '0,25'"),
        ("labels/val/wide.txt", "1 0.2 0.3 0.2 0.2 0.9", "it has 6 fields"),
        ("labels/val/wide.txt", "2 0.2 0.3 0.2 0.2", "class 2 is not among"),
        ("data.yaml", "val: [", "not valid YAML"),
        ("data.yaml", "- val", "no 'val' entry"),
        ("data.yaml", "val: images", "needs 'names'"),
        ("data.yaml", "val: images\nnc: 3\nnames: [a, block]", "'nc: 3', and 2 names"),
        ("data.yaml", "val: absent\nnames: [a]", "downloads nothing"),
    ],
)
def test_malformed_label_or_config_is_reported(data_yaml, file, text, expected_message):
    (data_yaml.parent / file).write_text(text)
    with pytest.raises(DataError, match=expected_message):
        read_boxes(data_yaml)


@pytest.mark.parametrize(
    "label_name", ["CAF\u00c9.txt", "cafe\u0301.txt", "caf\u00e9.png.txt", "caf\u00e9.TXT", "caf\u00e9 .txt.txt"]
)
def test_label_file_matches_its_image_despite_case_unicode_form_or_suffix(data_yaml, label_name):
    (data_yaml.parent / "images/val/wide.png").rename(data_yaml.parent / "images/val/caf\u00e9.png")
    (data_yaml.parent / "labels/val/wide.txt").rename(data_yaml.parent / "labels/val" / label_name)
    (data_yaml.parent / "labels/val/classes.txt").write_text("no\nblock\n")
    assert len(read_boxes(data_yaml)) == 2


@pytest.mark.parametrize("label_name", ["wide_001.txt", "nested/wide.txt"])
def test_label_file_without_an_image_is_reported(data_yaml, label_name):
    (data_yaml.parent / "labels/val/nested").mkdir()
    (data_yaml.parent / "labels/val" / label_name).write_text(BLOCK_LABEL)
    with pytest.raises(DataError, match=f"{label_name} matches no image, and .*empty.png has no label"):
        read_boxes(data_yaml)
    (data_yaml.parent / "labels/val/empty.txt").touch()
    assert label_name in open_dataset(data_yaml, "detection", Classes(names=["block"])).note


def test_two_inexact_label_files_for_one_image_are_rejected(data_yaml):
    for name in ("Empty.txt", "empty.png.txt"):
        (data_yaml.parent / "labels/val" / name).write_text(BLOCK_LABEL)
    with pytest.raises(DataError, match="could both be the label"):
        read_boxes(data_yaml)


@pytest.mark.parametrize("config", ["val: ../images/val", "path: {root}\nval: images/val"])
def test_validation_entry_with_two_locations_is_rejected(data_yaml, config):
    copy_directory = data_yaml.parent / "copy"
    shutil.copytree(data_yaml.parent / "images", copy_directory / "images")
    (copy_directory / "data.yaml").write_text(config.format(root=data_yaml.parent) + "\nnames: [a, block]")
    with pytest.raises(DataError, match=f"{data_yaml.parent}/images/val or {copy_directory}/images/val"):
        read_boxes(copy_directory)


def test_resize_first_restores_the_letterboxed_frame(data_yaml):
    frame_sizes = set()

    def erase_frames(images):
        frame_sizes.add(tuple(images.shape[-2:]))
        return 0 * images

    def evaluate_order(order):
        frame_sizes.clear()
        return fdd.evaluate(
            fdd.Benchmark(data_yaml, "detection", model, order=order, cache_key="1"),
            output=data_yaml.parent / "out",
            methods=[Method("erase", erase_frames), Method("dim", lambda images: 0.9 * images)],
            corruptions="none",
        )

    model = save_detector(data_yaml.with_name("best.onnx"), "v8")
    assert "--order resize-first" in evaluate_order("restore-first").metadata["Order"]
    assert frame_sizes == {(64, 128), (256, 128), (48, 48)}
    results = evaluate_order("resize-first")
    assert frame_sizes == {(INPUT_SIZE, INPUT_SIZE)}
    assert [results.row(method, "clean", metric="ap").value for method in results.methods] == [100, 0, 100]
    # The padding is erased too, and does not count: the empty image is unchanged, and 1/16 of the others changes.
    assert results.row("erase", "clean", metric="psnr").value == pytest.approx((100 + 2 * 12.04) / 3, abs=0.01)


def test_letterbox_is_centered_on_gray():
    frame, region = letterbox_images(torch.ones(1, 3, 10, 40), (21, 20))
    assert region == (0, 8, 20, 5)
    assert (255 * frame[0, 0, :, 0]).round().tolist() == [114] * 8 + [255] * 5 + [114] * 8


@given(st.integers(0, 10**6))
def test_nms_matches_torchvision(seed):
    generator = np.random.default_rng(seed)
    corners = generator.uniform(0, 8, (60, 4)) + np.array([0, 0, 20, 20])
    boxes = Boxes(corners, generator.integers(0, 3, 60), generator.random(60))
    expected_indices = batched_nms(*map(torch.tensor, (boxes.corners, boxes.scores, boxes.classes)), 0.7)
    assert apply_nms(boxes, 0.7).scores.tolist() == boxes.scores[expected_indices].tolist()
