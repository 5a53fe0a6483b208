"""Comparison of families, AdaBN, feature statistics, and the report for images without ground truth."""

import copy

import numpy as np
import pytest
import torch
from conftest import add_noise, save_image, stack_images
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fdd
from fdd.evaluation.adabn import adapt_statistics, override_statistics
from fdd.evaluation.benchmark import Benchmark
from fdd.evaluation.methods import Method, resolve_methods
from fdd.evaluation.report.summary import format_summary
from fdd.restorer import Settings
from fdd.task_models.preprocessing import Preprocessing
from fdd.task_models.sources import load_model
from fdd.training.feature_statistics import compute_statistics_distance, get_running_statistics, measure_statistics


@pytest.fixture
def frames(clean_image):
    return [clean_image[50:90, 40 * index : 40 * index + 48] for index in range(4)]


def make_brightness_segmenter(frames):
    """Return a segmenter of the pixels that are brighter than its running mean, which is that of `frames`."""
    mean = nn.Conv2d(3, 1, 1, bias=False)
    nn.init.constant_(mean.weight, 1 / 3)
    model = nn.Sequential(mean, nn.BatchNorm2d(1, momentum=None))
    model(stack_images(*frames))
    return model.eval()


def test_options_are_passed_only_to_methods_that_accept_them():
    options = Settings(families=("light", "noise"), steps=7)
    methods = resolve_methods(["fast", "fast:blur+light+ensemble", "paper"], options)[1:]
    assert [(method.restorer.families, method.restorer.steps, method.ensembled) for method in methods] == [
        (("light", "noise"), None, False),
        (("blur", "light"), None, True),
        ((), 7, False),
    ]
    assert resolve_methods(["fast"], Settings(steps=0))[1].restorer == Settings()


def test_fast_each_scores_every_family_and_reports_the_best(run_fdd, frames, restorer, tmp_path):
    for index, frame in enumerate(frames[:2]):
        save_image(tmp_path / f"clean/{index}.png", frame)
        save_image(tmp_path / f"degraded/{index}.png", add_noise(frame))
    results = fdd.evaluate(tmp_path, output=tmp_path / "out", methods="fast:each")
    assert results.methods[1:] == [f"fast:{family}" for family in restorer.backend.network.families]
    best = max(results.methods, key=lambda method: results.row(method).value)
    assert format_summary(results).startswith(f"{best} helps")
    assert results.row("fast:noise").gain > results.row("fast:light").gain
    output = run_fdd("evaluate", tmp_path, "--family", "noise", "-o", tmp_path / "one")[1]
    assert f"to {results.row('fast:noise').value:.1f} " in output
    assert "noise, on every image; pretrained weights (SHA-256 " in (tmp_path / "one/report.html").read_text()


def test_adabn_matches_training_mode_and_restores_running_statistics():
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 3, 1), nn.BatchNorm2d(3))
    model = load_model(module, "segmentation", torch.device("cpu"), Preprocessing())
    images = torch.rand(8, 3, 16, 16)
    before = model(images)
    expected = copy.deepcopy(module).train()(images)
    for batches, tolerance in (([images], 1e-4), (images.split(2), 0.05)):
        with override_statistics(module, adapt_statistics(model, batches)):
            torch.testing.assert_close(model(images), expected, atol=tolerance, rtol=0)
    assert torch.equal(model(images), before)


def test_adabn_compensates_exposure_and_depends_on_reference_samples(frames, tmp_path):
    model = make_brightness_segmenter(frames)
    for index, frame in enumerate(frames):
        save_image(tmp_path / f"images/{index}.png", frame // 3)
        save_image(tmp_path / f"labels/{index}.png", (model(stack_images(frame))[0, 0] > 0).byte().numpy())

    def evaluate_adabn(output, limit=None):
        benchmark = Benchmark(tmp_path, "segmentation", model, limit=limit, cache_key="1")
        return fdd.evaluate(benchmark, output=tmp_path / output, methods="adabn", corruptions="none")

    results = evaluate_adabn("out")
    assert results.row("none", "clean").value < 50 < 97 < results.row("adabn", "clean").value
    assert (
        evaluate_adabn("out", 2).row("adabn", "clean").value == evaluate_adabn("fresh", 2).row("adabn", "clean").value
    )


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_feature_statistics_are_independent_of_batch_sizes(sizes):
    module = nn.Sequential(nn.GroupNorm(1, 3), nn.Flatten(2), nn.LayerNorm(4))
    images = torch.rand(sum(sizes), 3, 2, 2)
    first, second = measure_statistics(module, images.split(sizes)).values()
    torch.testing.assert_close(first[:2], (images.mean((0, 2, 3)), images.var((0, 2, 3), correction=0)))
    torch.testing.assert_close(second.mean, module[:2](images).mean((0, 1)))
    assert not module[0]._forward_pre_hooks


def test_minimizing_statistics_distance_recovers_exposure_gain(frames):
    model = make_brightness_segmenter(frames).requires_grad_(False)
    gain = torch.ones(1, requires_grad=True)
    dark_images = stack_images(*frames) / 3
    optimizer = torch.optim.SGD([gain], 0.3)
    for _ in range(60):
        optimizer.zero_grad()
        measured = measure_statistics(model, (gain * dark_images).split(2))
        compute_statistics_distance(measured, get_running_statistics(model)).backward()
        optimizer.step()
    assert gain.item() == pytest.approx(3, abs=0.01)


@pytest.mark.usefixtures("fake_backend")
@pytest.mark.parametrize("corruption", ["none", "contrast"])
def test_unlabeled_degraded_images_report_changes_and_no_ranking(run_fdd, frames, tmp_path, corruption, monkeypatch):
    monkeypatch.setattr("fdd.restorer.Restorer.damage", lambda self, images: torch.ones(len(images)))
    for index, frame in enumerate(frames):
        save_image(tmp_path / f"frames/<b>{index}.png", frame // 3)
    torch.save(make_brightness_segmenter(frames), tmp_path / "model.pt")
    (tmp_path / "user_code.py").write_text(
        f"import torch\ndef model():\n    return torch.load('{tmp_path}/model.pt', weights_only=False)\n"
        "def brighten():\n    return lambda images: 3 * images"
    )
    options = ("--task", "segmentation", "--model", tmp_path / "user_code.py:model", "--corruption", corruption)
    methods = ("--method", tmp_path / "user_code.py:brighten", "--method", "adabn")
    output = run_fdd("evaluate", tmp_path / "frames", *options, *methods, "-o", tmp_path / "out")[1]
    page = (tmp_path / "out/report.html").read_text()
    model = make_brightness_segmenter(frames)
    dark_images = stack_images(*frames).mul(255).round().floor_divide(3) / 255
    changed_percent = 100 * ((model(dark_images) > 0) != (model(3 * dark_images) > 0)).float().mean()
    for text in (output, page.partition("<h1>")[2]):
        assert f"brighten alters 100% of the images, changes {changed_percent:.1f}% of the prediction" in text
        assert "takes the statistics distance from" in text
        assert not [word for word in ("harm", "helps", "loss ", "clean ") if word in text.replace(str(tmp_path), "")]
    assert "Most changed by brighten" in page
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert "\nnone,clean,0,miou,100.0," in (tmp_path / "out/results.csv").read_text()


def test_report_shows_images_with_largest_gain_and_loss(tmp_path):
    for name, level, label in (("unchanged", 200, 1), ("helped", 100, 1), ("harmed", 100, 0), ("dark", 20, 0)):
        save_image(tmp_path / f"data/{label}/{name}.png", np.full((8, 8), level, np.uint8))
    methods = [Method("brighten", lambda images: (images + 0.2).clamp(max=1)), Method("identity", torch.nn.Identity())]
    results = fdd.evaluate(
        tmp_path / "data",
        "classification",
        lambda images: images.mean((1, 2, 3))[:, None] - 0.5,
        output=tmp_path / "out",
        methods=methods,
        corruptions="none",
    )
    helped, harmed = (tmp_path / "out/report.html").read_text().split("Most helped by brighten")[1].split("Most harmed")
    assert "1/helped.png, input" in helped
    assert "0/harmed.png, input" in harmed
    assert "unchanged.png" not in helped + harmed
    assert results.changes == {}
