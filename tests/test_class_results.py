"""Results by class, `--class`, `--confidence`, and the method `clahe`."""

import csv

import cv2
import numpy as np
import pytest
import torch
from conftest import save_image, stack_images
from hypothesis import given
from hypothesis import strategies as st

import fdd
from fdd.errors import MediaError, SettingError
from fdd.evaluation.clahe import Clahe
from fdd.evaluation.methods import Method
from fdd.evaluation.report.summary import format_summary

pytestmark = pytest.mark.usefixtures("fake_backend")

DETECTOR_SOURCE = '''
def build_detector():
    """Detect the car, a false positive car, and, in bright images, a bicycle."""
    def detect(images):
        return [
            {
                "boxes": [[0, 0, 16, 16], [16, 0, 32, 16], [16, 16, 32, 32]][: 2 + int(image.mean() > 0.5)],
                "labels": [0, 0, 1][: 2 + int(image.mean() > 0.5)],
                "scores": [0.9, 0.3, 0.8][: 2 + int(image.mean() > 0.5)],
            }
            for image in images
        ]
    detect.class_names = ["car", "=<b>bicycle", "bus"]
    return detect

def brighten():
    return lambda images: (2 * images).clamp(max=1)
'''


@pytest.fixture
def evaluate_detector(run_fdd, tmp_path):
    """Run the command on five images with a car each. The first also has the only bicycle."""
    for index in range(5):
        save_image(tmp_path / f"data/images/{index}.png", np.full((32, 32), 20 if index else 100, np.uint8))
        bicycle_line = "" if index else "1 .75 .75 .5 .5\n"
        (tmp_path / "data/labels").mkdir(exist_ok=True)
        (tmp_path / f"data/labels/{index}.txt").write_text("0 .25 .25 .5 .5\n" + bicycle_line)
    (tmp_path / "data/data.yaml").write_text("val: images\nnames: [car, '=<b>bicycle', bus]")
    (source := tmp_path / "model.py").write_text(DETECTOR_SOURCE)
    arguments = ("--task", "detection", "--model", f"{source}:build_detector", "--method", f"{source}:brighten")
    return lambda *options: run_fdd(
        "evaluate", tmp_path / "data", *arguments, "--corruption", "none", "-o", tmp_path / "out", *options
    )


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def read_metrics(directory, method):
    rows = read_rows(directory / "out/results.csv")
    return {row["metric"]: float(row["value"]) for row in rows if row["method"] == method}


def test_rare_class_that_dominates_the_change_is_reported(evaluate_detector, tmp_path):
    status, output = evaluate_detector()
    page = (tmp_path / "out/report.html").read_text()
    assert status == 0
    for text in (output, page):
        assert "bicycle (1 instance in 1 image)" in text
        assert "without it, AP50 changes by +0.0, not +50.0" in text
        assert "AP goes from 50.0 to 100.0" in text
    assert "input: AP " in output
    assert "pass --normalise" in output
    assert "<b>" not in page
    assert "brighten: by class" in page
    rows = [row for row in read_rows(tmp_path / "out/classes.csv") if row["method"] == "brighten"]
    assert [list(row.values())[3:] for row in rows if row["metric"] == "ap50"] == [
        ["car", "5", "5", "ap50", "100.0", "100.0", "0.0"],
        ["'=<b>bicycle", "1", "1", "ap50", "0.0", "100.0", "100.0"],
    ]


@pytest.mark.parametrize(
    ("options", "ap50", "precision", "recall"),
    [
        ((), 50, 100, 500 / 6),
        (("--confidence", 0.3), 50, 50, 500 / 6),
        (("--confidence", 0.95), 50, 0, 0),
        (("--class", "Car"), 100, 100, 100),
        (("--class", 1), 0, 0, 0),
    ],
)
def test_confidence_and_class_options_select_what_is_scored(
    evaluate_detector, tmp_path, options, ap50, precision, recall
):
    _, output = evaluate_detector(*options)
    metrics = read_metrics(tmp_path, "none")
    assert [metrics[name] for name in ("ap50", "precision", "recall")] == pytest.approx([ap50, precision, recall])
    assert ("rare class" in output) == ("--class" not in options)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--class", "van"), "choose from car, "),
        (("--class", "bus"), "no labeled instance"),
        (("--confidence", 25), "from 0 to 1, got 25"),
        (("--order", "first"), "choose from restore-first, resize-first"),
    ],
)
def test_invalid_options_are_rejected(evaluate_detector, options, expected_message):
    status, output = evaluate_detector(*options)
    assert status == 1
    assert expected_message in output


def evaluate_segmenter(directory, foreground_width, task="segmentation", **options):
    """The model misses the foreground, which the restorer makes visible."""
    label = np.zeros((32, 32), np.uint8)
    label[:, :foreground_width] = 1
    save_image(directory / "data/images/0.png", 100 * label)
    save_image(directory / "data/labels/0.png", label)
    return fdd.evaluate(
        fdd.Benchmark(directory / "data", task, lambda images: 20 * images[:, :1] - 10, **options),
        output=directory / "out",
        methods=[Method("brighten", lambda images: 2 * images)],
        corruptions="none",
    )


def test_segmentation_is_scored_by_class(tmp_path):
    assert "rare class" not in format_summary(evaluate_segmenter(tmp_path, 16))
    assert "class 1 (64 pixels in 1 image)" in format_summary(evaluate_segmenter(tmp_path, 2))
    rows = [row for row in read_rows(tmp_path / "out/classes.csv") if row["method"] == "brighten"]
    assert [(row["instances"], row["before"], row["after"]) for row in rows if row["metric"] == "iou"] == [
        ("960", "93.75", "100.0"),
        ("64", "0.0", "100.0"),
    ]
    assert evaluate_segmenter(tmp_path, 2, scored_classes=[0]).row("none", "clean").value == 93.75
    with pytest.raises(SettingError, match="--class requires"):
        evaluate_segmenter(tmp_path, 2, "depth", scored_classes=[0])


def test_classes_csv_is_replaced_or_removed_only_if_fdd_wrote_it(tmp_path):
    path = tmp_path / "out/classes.csv"
    evaluate_segmenter(tmp_path, 2)
    evaluate_segmenter(tmp_path, 2, "depth")
    assert not path.exists()
    path.write_text("edited")
    evaluate_segmenter(tmp_path, 2, "depth")
    with pytest.raises(MediaError, match=r"classes\.csv was not written by fdd"):
        evaluate_segmenter(tmp_path, 2)
    assert path.read_text() == "edited"


@given(height=st.integers(9, 150), width=st.integers(9, 225))
def test_clahe_equalization_matches_opencv(clean_image, height, width):
    levels = clean_image[:height, :width, 1] // 2 + 60
    expected = cv2.createCLAHE(2.0, (8, 8)).apply(levels)
    assert np.abs(Clahe().equalize(torch.from_numpy(levels).long()).numpy() - expected).max() <= 1


def test_clahe_matches_opencv_in_color(clean_image):
    foggy = clean_image // 3 + 120
    lab = cv2.cvtColor(foggy, cv2.COLOR_RGB2LAB)
    lab[..., 0] = cv2.createCLAHE(2.0, (8, 8)).apply(lab[..., 0])
    assert 255 * (Clahe()(stack_images(foggy)) - stack_images(cv2.cvtColor(lab, cv2.COLOR_LAB2RGB))).abs().mean() < 1
    assert Clahe()(torch.zeros(2, 3, 1, 5)).isfinite().all()


def test_clahe_is_a_method_whose_scores_are_reused(tmp_path, clean_image):
    save_image(tmp_path / "clean/0.png", clean_image)
    save_image(tmp_path / "degraded/0.png", clean_image // 3)
    results = fdd.evaluate(tmp_path, output=tmp_path / "out", methods=["clahe"], corruptions="none")
    assert results.row("clahe", "real").gain > 1
    assert "Stored scores" not in results.metadata
