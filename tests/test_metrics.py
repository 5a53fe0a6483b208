"""Task metrics and bootstrap intervals, against known values and pycocotools."""

import contextlib
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fdd.evaluation.corruptions import CLEAN, Condition
from fdd.evaluation.report.summary import format_summary
from fdd.evaluation.results import aggregate_results
from fdd.evaluation.tasks.classification import Classification
from fdd.evaluation.tasks.depth import Depth, DepthMap
from fdd.evaluation.tasks.detection import COUNTED, CROWD, DIFFICULT, Detection
from fdd.evaluation.tasks.segmentation import Segmentation
from fdd.task_models.boxes import Boxes


def compute_metrics(task, predictions, labels):
    statistics = [task.compute_statistics(*pair) for pair in zip(predictions, labels, strict=True)]
    return {name: value[0] for name, value in task.compute_metrics(statistics, np.ones((1, len(statistics)))).items()}


def make_logits(classes):
    return torch.eye(4)[torch.tensor(classes)].permute(2, 0, 1)


def test_miou_uses_pixel_counts_summed_over_dataset():
    actual = compute_metrics(
        Segmentation(),
        [make_logits([[0, 0, 1, 3]]), make_logits([[1, 1, 1, 2]])],
        np.array([[[0, 1, 1, -1]], [[1, 1, 1, 1]]]),
    )
    # Class 0 has 1 of 2, class 1 has 4 of 6, class 2 is only predicted, and class 3 only where nothing is scored.
    assert actual == pytest.approx({"miou": 100 * (1 / 2 + 4 / 6 + 0) / 3, "macc": 100 * (1 + 4 / 6) / 2})


@pytest.mark.parametrize(
    ("output", "encode"),
    [
        ("depth", lambda depth: 7 * depth),
        ("metric", lambda depth: depth),
        ("disparity", lambda depth: 1000 / depth),
        ("relative", lambda depth: 3 / depth + 5),
        ("monodepth2", lambda depth: (2 / depth - 0.01) / 9.99),
    ],
)
def test_exact_depth_scores_perfectly_in_every_output_convention(output, encode):
    depth = 1 + 8 * torch.rand(20, 30)
    actual = compute_metrics(Depth(output), [encode(depth)], [DepthMap((depth * (torch.rand(20, 30) > 0.5)).numpy())])
    assert actual == pytest.approx({"delta1": 100, "absrel": 0, "depth_ssim": 1}, abs=2e-3)


def test_depth_metrics_match_known_values():
    actual = compute_metrics(
        Depth("metric"), [torch.tensor([[2.0, 2.4, 3.0, 50.0, 9.0]])], [DepthMap(np.array([[2.0, 2, 2, 8, 0]]), 9)]
    )
    assert (actual["delta1"], actual["absrel"]) == pytest.approx((75, (0 + 0.2 + 0.5 + 0.125) / 4))


def make_random_boxes(generator, count):
    corner = generator.uniform(0, 0.5, (count, 2))
    return np.hstack([corner, corner + generator.uniform(0.2, 0.5, (count, 2))])


@given(st.integers(0, 10**6))
def test_average_precision_matches_pycocotools(seed):
    generator = np.random.default_rng(seed)
    labels, predictions = [], []
    for count in (3, 0, 6, 2):
        statuses = np.where(generator.random(count) < 0.2, CROWD, COUNTED)
        labels.append(Boxes(make_random_boxes(generator, count), generator.integers(1, 4, count), statuses))
        jittered = np.tile(labels[-1].corners, (2, 1)) + generator.normal(0, 0.025, (2 * count, 4))
        classes = np.concatenate([np.tile(labels[-1].classes, 2), generator.integers(1, 5, 3)])
        predictions.append(
            Boxes(np.vstack([jittered, make_random_boxes(generator, 3)]), classes, generator.random(len(classes)))
        )

    def convert_to_coco(images):
        return [
            {"image_id": image, "category_id": int(index), "bbox": [*box[:2], *(box[2:] - box[:2])], "score": score}
            for image, boxes in enumerate(images)
            for box, index, score in zip(100 * boxes.corners, boxes.classes, boxes.scores, strict=True)
        ]

    ground_truth = COCO()
    objects = [
        item | {"id": 1 + index, "iscrowd": item["score"] == CROWD, "area": 1}
        for index, item in enumerate(convert_to_coco(labels))
    ]
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": i} for i in range(4)],
        "categories": [{"id": i} for i in range(1, 5)],
        "annotations": objects,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth.createIndex()
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(convert_to_coco(predictions)), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    actual = compute_metrics(Detection(), predictions, labels)
    assert (actual["ap"], actual["ap50"]) == pytest.approx(100 * evaluator.stats[:2])


def test_difficult_object_is_ignored():
    corners = np.array([[0, 0, 0.4, 0.4], [0.5, 0.5, 1, 1]])
    label = Boxes(corners, np.zeros(2, int), np.array([DIFFICULT, COUNTED]))
    for prediction in (Boxes(corners, np.zeros(2, int), np.array([0.9, 0.8])), label.select([1])):
        assert compute_metrics(Detection(), [prediction], [label])["ap"] == pytest.approx(100)


def test_gain_intervals_are_paired_and_determine_the_summary():
    fog = Condition("fog", 5)
    correct_counts = {
        ("none", CLEAN): 180,
        ("none", fog): 80,
        ("good", CLEAN): 180,
        ("good", fog): 130,
        ("bad", CLEAN): 170,
        ("bad", fog): 60,
    }

    def get_records(method, condition):
        return [{"tally": [100 * (index < correct_counts[method, condition])], "seconds": 0} for index in range(200)]

    results = aggregate_results(get_records, ["none", "good", "bad"], [CLEAN, fog], 200, Classification())
    row = results.row("good", "fog")
    standard_error = 100 * (0.25 * 0.75 / 200) ** 0.5
    assert (row.value, row.gain, results.won_back("good")) == pytest.approx((65, 25, 0.5))
    assert row.gain_high - row.gain_low == pytest.approx(2 * 1.96 * standard_error, rel=0.15)
    assert results.row("good", "clean").gain_high == 0
    assert results.row("bad", "clean").is_loss
    assert format_summary(results).startswith("good helps: top-1 on degraded images goes from 40.0 to 65.0")
    results = aggregate_results(get_records, ["none", "bad"], [CLEAN, fog], 200, Classification())
    assert format_summary(results).startswith("bad does harm")


def test_comparison_between_methods_is_paired():
    correct_counts = {"none": 100, "second": 140, "first": 150}

    def get_records(method, condition):
        return [{"tally": [100 * (index < correct_counts[method])], "seconds": 0} for index in range(200)]

    results = aggregate_results(get_records, list(correct_counts), [CLEAN], 200, Classification())
    lead = results.compare("first", "second")
    standard_error = 100 * (0.05 * 0.95 / 200) ** 0.5
    assert (lead.gain, lead.gain_high - lead.gain_low) == pytest.approx((5, 2 * 1.96 * standard_error), rel=0.15)
    assert results.row("first", "clean").gain_low < results.row("second", "clean").gain_high
    assert "the best of 2, clearly ahead of second (+5.0," in format_summary(results)
