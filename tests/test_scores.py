"""Validation of model outputs and label orientation, reuse of stored scores, and protection of existing files."""

import lzma
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from conftest import save_image
from onnx import TensorProto, helper, numpy_helper
from PIL import ExifTags, Image, ImageOps

import fdd
from fdd.errors import DataError, MediaError, ModelError, SettingError
from fdd.evaluation.benchmark import Benchmark
from fdd.evaluation.methods import Method

pytestmark = pytest.mark.usefixtures("fake_backend")

STORED_DIRECTORY = Path(__file__).parent / "stored"


def make_block_mask(width=32):
    """Return a mask that is 1 in one corner, so that every rotation and flip changes it."""
    mask = np.zeros((32, width), np.uint8)
    mask[:8, :16] = 1
    return mask


@pytest.fixture
def data(tmp_path):
    for index in range(3):
        save_image(tmp_path / f"data/images/{index}.bmp", 200 * np.roll(make_block_mask(), 8 * index, 0) + 20)
        save_image(tmp_path / f"data/labels/{index}.png", np.roll(make_block_mask(), 8 * index, 0))
    return tmp_path / "data"


def compute_logit(images):
    return 20 * (images.mean(1, keepdim=True) - 0.5)


def compute_two_logits(images):
    return torch.cat([-compute_logit(images), compute_logit(images)], 1)


class ThresholdSegmenter(torch.nn.Module):
    def forward(self, images):
        return compute_logit(images)


def run_evaluation(data, model=compute_logit, task="segmentation", methods=(), overwrite=False, **options):
    """Return the last method's primary metric with no corruption, and the number of images that were scored."""
    unit_counts = []
    results = fdd.evaluate(
        Benchmark(data, task, model, **options),
        output=data.parent / "out",
        methods=methods,
        corruptions="none",
        overwrite=overwrite,
        track=lambda units, total: unit_counts.append(total) or units,
    )
    return results.row(results.methods[-1], "clean").value, unit_counts[0]


@pytest.mark.parametrize(
    "model",
    [
        lambda images: compute_logit(images).sigmoid(),
        lambda images: (compute_logit(images) > 0).float(),
        lambda images: compute_two_logits(images).softmax(1),
        lambda images: compute_two_logits(images).where(compute_two_logits(images) > 0, -torch.inf),
        lambda images: compute_logit(images[:1]),
        lambda images: compute_logit(images) + 100 * (len(images) - 1),
        lambda images: compute_logit(images - images.mean() + 0.3) if len(images) == 1 else 1 / 0,
    ],
)
def test_probabilities_masked_logits_and_unbatched_models_are_scored(data, model):
    assert run_evaluation(data, model)[0] == 100


@pytest.mark.parametrize(
    ("model", "task", "expected_message"),
    [
        (lambda images: compute_two_logits(images).argmax(1), "segmentation", "class indices"),
        (lambda images: (3 * images[:, :1]).floor(), "segmentation", "class indices"),
        (lambda images: 255 * compute_logit(images).sigmoid(), "segmentation", "never negative"),
        (lambda images: compute_two_logits(images) * torch.nan, "segmentation", "NaN"),
        (
            lambda images: compute_two_logits(images) / (images[:, :1, 16:17, :1] < 0.8),
            "segmentation",
            r"\.bmp.*NaN or infinite",
        ),
        (lambda images: images[:, 0] / 0, "depth", "NaN or infinite"),
    ],
)
def test_invalid_model_outputs_are_rejected(data, model, task, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        run_evaluation(data, model, task)


def test_disparity_output_requires_depth_output_option(data):
    def predict_disparity(images):
        return 1 / (0.5 + (images.mean(1) > 0.5))

    with pytest.raises(ModelError, match="--depth-output disparity"):
        run_evaluation(data, predict_disparity, "depth")
    assert run_evaluation(data, predict_disparity, "depth", depth_output="disparity")[0] == 100


def make_detector(**overrides):
    def detect(images):
        return [{"boxes": [[0, 0, 16, 8]], "labels": [0], "scores": [0.9]} | overrides] * len(images)

    return detect


@pytest.mark.parametrize(
    ("overrides", "names", "options", "expected_message"),
    [
        ({}, ["block"], {"classes": 80}, "80 classes, and the model predicts 1"),
        ({"labels": [1]}, ["block"], {}, "returned the label 1, but has 1 class names"),
        ({"scores": [float("nan")]}, ["block"], {}, "NaN"),
        ({"scores": []}, ["block"], {}, "1 boxes, 1 labels and 0 scores"),
        ({"boxes": [[0, 0, 0.5, 0.25]]}, ["block"], {}, "fractions of the image"),
        ({}, [], {}, "ids from 1 to 1"),
    ],
)
def test_invalid_detector_outputs_and_class_mismatches_are_rejected(data, overrides, names, options, expected_message):
    (data / "boxes.json").write_text(
        '{"images": [{"id": 1, "file_name": "0.bmp"}], "categories": [{"id": 1, "name": "block"}],'
        '"annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 16, 8]}]}'
    )
    model = make_detector(**overrides)
    model.class_names = names
    with pytest.raises((DataError, ModelError), match=expected_message):
        run_evaluation(data, model, "detection", **options)


@pytest.mark.parametrize("restorer", [lambda images: 255 * images, lambda images: images * torch.nan, np.asarray])
def test_invalid_restorer_output_is_rejected(data, restorer):
    with pytest.raises(ModelError, match=r"custom returned (values from|ndarray)"):
        run_evaluation(data, methods=[Method("custom", restorer)])


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("label_orientation", ["upright", "stored"])
def test_label_orientation_is_inferred_or_set_by_option(tmp_path, orientation, label_orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    with Image.open(
        save_image(tmp_path / "data/images/a.jpg", 255 * make_block_mask(48), exif=exif, quality=100)
    ) as image:
        label = np.asarray(ImageOps.exif_transpose(image) if label_orientation == "upright" else image) // 128
    save_image(tmp_path / "data/labels/a.png", label)
    assert run_evaluation(tmp_path / "data", orientation=label_orientation)[0] == 100
    if orientation > 4:
        assert run_evaluation(tmp_path / "data")[0] == 100
    else:
        with pytest.raises(DataError, match=f"EXIF orientation {orientation}"):
            run_evaluation(tmp_path / "data")


def test_score_reuse_depends_on_image_content_and_not_on_mtime(data):
    assert [run_evaluation(data, ThresholdSegmenter(), cache_key="1") for _ in range(2)] == [(100, 3), (100, 0)]
    status = (path := data / "images/1.bmp").stat()
    os.utime(data / "images/2.bmp", (0, 0))
    save_image(path, 0 * make_block_mask())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    score, scored_count = run_evaluation(data, ThresholdSegmenter(), cache_key="1")
    assert score < 100
    assert scored_count == 1


def test_scores_are_not_reused_on_other_hardware(data, monkeypatch):
    run_evaluation(data, ThresholdSegmenter(), cache_key="1")
    monkeypatch.setattr("fdd.evaluation.keys.get_fastest_dtype", lambda device: torch.float16)
    assert run_evaluation(data, ThresholdSegmenter(), cache_key="1")[1] == 3


def test_python_model_is_rescored_after_a_file_that_it_reads_changes(data):
    region_path = data.parent / "region.png"

    class RegionSegmenter(torch.nn.Module):
        def forward(self, images):
            with Image.open(region_path) as region:
                is_foreground = ((images[:, :1] - 220 / 255).abs() < 1e-6) & (region.getpixel((0, 0)) > 0)
            return 20 * is_foreground - 10.0

    save_image(region_path, 0 * make_block_mask())
    assert run_evaluation(data, RegionSegmenter())[0] < 50
    save_image(region_path, make_block_mask())
    assert run_evaluation(data, RegionSegmenter()) == (100, 3)


def test_python_restorer_is_rescored_unless_the_cache_key_is_equal(data):
    def count_scored_images(cache_key):
        return run_evaluation(
            data, ThresholdSegmenter(), methods=[Method("identity", torch.nn.Identity())], cache_key=cache_key
        )[1]

    assert list(map(count_scored_images, [None, None, "1", "1", "2"])) == [3, 3, 3, 0, 3]


@pytest.mark.parametrize(
    "convert",
    [
        lambda indices: indices,
        lambda indices: indices[:, None].to(torch.uint8),
        lambda indices: indices.float(),
        lambda indices: indices > 0,
    ],
)
def test_model_that_ends_in_argmax_is_scored(data, convert):
    assert run_evaluation(data, lambda images: convert(compute_two_logits(images).argmax(1)), classes=2)[0] == 100


def test_classifier_that_ends_in_argmax_is_scored(tmp_path):
    for index in range(3):
        save_image(tmp_path / f"data/{index}/0.png", np.full((32, 32), 100 * index, np.uint8))

    def classify(images):
        return (2.55 * images.mean((1, 2, 3))).round().long()

    assert run_evaluation(tmp_path / "data", classify, "classification", classes=3)[0] == 100


def test_class_indices_are_validated_and_not_used_as_probabilities(data):
    with pytest.raises(ModelError, match="from 1 to 2, and has 2 classes"):
        run_evaluation(data, lambda images: compute_two_logits(images).argmax(1) + 1, classes=2)
    with pytest.raises(SettingError, match=r"none\+ensemble requires logits"):
        run_evaluation(data, lambda images: compute_two_logits(images).argmax(1), methods=["none+ensemble"], classes=2)


def test_onnx_external_weights_are_part_of_the_score_key(data):
    def export_model(sign):
        weights = numpy_helper.from_array(np.array([[1, 0, 0], [0, 1, 0]], np.float32).reshape(2, 3, 1, 1) * sign, "w")
        images, logits = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, channel_count, 32, 32])
            for name, channel_count in (("x", 3), ("y", 2))
        )
        graph = helper.make_graph([helper.make_node("Conv", ["x", "w"], ["y"])], "conv", [images], [logits], [weights])
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
        data.with_name("weights").unlink(missing_ok=True)
        onnx.save_model(
            model, data.with_name("m.onnx"), save_as_external_data=True, location="weights", size_threshold=0
        )
        return data.with_name("m.onnx")

    assert [run_evaluation(data, export_model(sign))[1] for sign in (1, 1, -1)] == [3, 0, 3]


def extract_stored_output(version, output_directory):
    output_directory.mkdir()
    for path in (STORED_DIRECTORY / f"evaluation-{version}").iterdir():
        (output_directory / path.stem).write_bytes(lzma.decompress(path.read_bytes()))


def read_stored_scores(output_directory):
    with closing(sqlite3.connect(output_directory / "scores.sqlite")) as database:
        return set(database.execute("SELECT key, record FROM scores"))


@pytest.mark.parametrize(("version", "has_manifest"), [(1, False), (2, True)])
def test_output_directory_of_earlier_release_opens_and_keeps_its_scores(data, version, has_manifest):
    extract_stored_output(version, output_directory := data.parent / "out")
    stored_scores = read_stored_scores(output_directory)
    if not has_manifest:
        with pytest.raises(MediaError, match="pass --overwrite"):
            run_evaluation(data, ThresholdSegmenter())
    assert run_evaluation(data, ThresholdSegmenter(), overwrite=not has_manifest) == (100, 3)
    assert "none,clean,0,miou,100.0" in (output_directory / "results.csv").read_text()
    assert read_stored_scores(output_directory) > stored_scores > set()


def test_stored_scores_are_reused_after_overwriting_outputs_without_manifest(data):
    run_evaluation(data, ThresholdSegmenter(), cache_key="1")
    (data.parent / "out/.fdd-outputs.json").unlink()
    assert run_evaluation(data, ThresholdSegmenter(), overwrite=True, cache_key="1") == (100, 0)
    assert run_evaluation(data, ThresholdSegmenter(), cache_key="1") == (100, 0)


@pytest.mark.parametrize("name", ["results.csv", "report.html"])
def test_user_files_and_edited_outputs_are_not_overwritten(data, name):
    (path := data.parent / "out" / name).parent.mkdir()
    for _ in ("a file that the user created", "an output that the user edited"):
        with path.open("a") as file:
            file.write("user notes")
        with pytest.raises(MediaError, match=f"{name} was not written by fdd"):
            run_evaluation(data)
        assert path.read_text().endswith("user notes")
        assert run_evaluation(data, overwrite=True)[0] == 100


def test_input_files_and_foreign_databases_are_never_overwritten(data):
    (output_directory := data.parent / "out").mkdir()
    (output_directory / "results.csv").hardlink_to(data / "labels/0.png")
    with pytest.raises(MediaError, match="is an input"):
        run_evaluation(data, overwrite=True)
    (output_directory / "results.csv").unlink()
    database = sqlite3.connect(output_directory / "scores.sqlite")
    database.execute("CREATE TABLE scores (player, points)")
    database.close()
    before = (output_directory / "scores.sqlite").read_bytes()
    with pytest.raises(MediaError, match="a database that fdd did not write"):
        run_evaluation(data, overwrite=True)
    assert (output_directory / "scores.sqlite").read_bytes() == before


def test_demo_does_not_overwrite_user_files(run_fdd, tmp_path):
    (tmp_path / "before-after.jpg").write_text("user notes")
    status, output = run_fdd("demo", "-o", tmp_path)
    assert status == 1
    assert "was not written by fdd" in output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user notes"]


@pytest.mark.slow
def test_full_disk_prints_one_error_line_and_opencv_is_optional(data):
    script = (
        "import resource, sys; from fdd.cli.main import main; sys.modules['cv2'] = None;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192)); main()"
    )
    arguments = [sys.executable, "-B", "-c", script, "evaluate", "data", "--corruption", "none", "-o", "out"]
    process = subprocess.run(arguments, cwd=data.parent, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith("error: out/scores.sqlite cannot be written")
    assert process.stderr.count("\n") == 1
