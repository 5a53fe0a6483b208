"""`fdd evaluate` and `fdd experiments`, end to end."""

import csv
import re

import numpy as np
import onnxruntime
import pytest
import torch
from conftest import add_noise, load_image, save_image, stack_images
from torch.nn import functional

import fdd
from fdd.diffusion.schedule import make_respaced_levels
from fdd.errors import DataError, SettingError
from fdd.evaluation.benchmark import Benchmark
from fdd.evaluation.methods import Method
from fdd.restorer import Settings

MODEL_SOURCE = '''
import torch

def build_segmenter():
    """Label each pixel by its brightest channel."""
    layer = torch.nn.Conv2d(3, 3, 1, bias=False)
    layer.weight.data = 8 * torch.eye(3).view(3, 3, 1, 1)
    return torch.nn.Sequential(layer, torch.nn.GroupNorm(1, 3))

def build_classifier():
    return torch.nn.Sequential(build_segmenter(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())

def build_depth_model():
    return lambda images: 0.1 + images.mean(1)

def build_flip():
    return lambda images: images.flip(3)
'''


@pytest.fixture
def data(tmp_path, clean_image):
    (tmp_path / "models.py").write_text(MODEL_SOURCE)
    for index in range(3):
        image = np.roll(clean_image[40:88, 50 * index : 50 * index + 64], index, 2)
        save_image(tmp_path / f"data/images/{index}.png", image)
        save_image(tmp_path / f"data/labels/{index}.png", image.argmax(2).astype(np.uint8))
    return tmp_path / "data"


def get_model_source(data, name="build_segmenter"):
    return f"{data.parent}/models.py:{name}"


def read_results(directory):
    with (directory / "results.csv").open() as file:
        return {(row["method"], row["corruption"], row["metric"]): float(row["value"]) for row in csv.DictReader(file)}


@pytest.mark.slow
def test_camvid_miou_matches_independent_confusion_matrix(run_fdd, shared, tmp_path):
    root = shared / "data/camvid/test"
    model_path = shared / "judges/camvid_segmentation.onnx"
    run_fdd("evaluate", root, "--task", "segmentation", "--model", model_path, "--corruption", "none", "-o", tmp_path)
    session = onnxruntime.InferenceSession(model_path)
    confusion = np.zeros((11, 11))
    for path in (root / "images").iterdir():
        label = load_image(root / "labels" / f"{path.stem}.png")
        (logits,) = session.run(None, {session.get_inputs()[0].name: stack_images(load_image(path)).numpy()})
        predicted = functional.interpolate(torch.tensor(logits), label.shape, mode="bilinear")[0].numpy().argmax(0)
        np.add.at(confusion, (label[label != 255], predicted[label != 255]), 1)
    correct = confusion.diagonal()
    actual = read_results(tmp_path)
    assert actual["none", "clean", "miou"] == pytest.approx(
        100 * np.mean(correct / (confusion.sum(0) + confusion.sum(1) - correct)), abs=0.01
    )
    assert actual["none", "clean", "miou"] == pytest.approx(58.9, abs=0.05)
    assert actual["fast", "clean", "miou"] == pytest.approx(58.9, abs=0.2)


@pytest.mark.slow
def test_default_method_reaches_minimum_recovery_ratio_on_camvid(shared, tmp_path):
    benchmark = Benchmark(
        shared / "data/camvid/test", "segmentation", shared / "judges/camvid_segmentation.onnx", limit=4
    )
    assert fdd.evaluate(benchmark, output=tmp_path).won_back("fast") >= 0.4


@pytest.mark.slow
def test_default_method_improves_real_degradations_and_skips_clean_images(shared, restorer, tmp_path):
    for name, min_gain in {"noise": 1.5, "low_light": 9.5}.items():
        results = fdd.evaluate(shared / "data/real" / name, corruptions=["none"], output=tmp_path / name)
        assert results.row("fast").gain >= min_gain
    paths = [*shared.glob("data/imagenet/*/*.jpg"), *shared.glob("data/photos/test/*")]
    assert np.mean([float(restorer.damage(load_image(path))) < restorer.threshold for path in paths]) >= 0.95


@pytest.mark.slow
def test_paper_and_dda_improve_noise_and_paper_outperforms_dda_on_fog(shared, tmp_path):
    benchmark = Benchmark(
        shared / "data/camvid/test", "segmentation", shared / "judges/camvid_segmentation.onnx", limit=3
    )
    results = fdd.evaluate(benchmark, output=tmp_path, methods=["dda", "paper"], corruptions=["gaussian_noise", "fog"])
    assert min(results.row(method, "gaussian_noise").gain for method in ("dda", "paper")) >= 10
    assert results.row("paper", "fog").value > results.row("dda", "fog").value


def test_evaluate_prints_table_and_writes_csv_and_self_contained_report(run_fdd, data, tmp_path):
    markup_directory = data.rename(data.with_name("<script>[red]"))
    methods = ("--method", "fast", "--method", "fast+ensemble", "--method", get_model_source(data, "build_flip"))
    options = ("--task", "segmentation", "--model", get_model_source(data), "--corruption", "shot_noise")
    status, output = run_fdd("evaluate", markup_directory, *options, *methods, "-o", tmp_path / "out")
    actual = read_results(tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    assert status == 0
    assert (tmp_path / "out/results.csv").read_text().startswith("method,corruption,severity,metric,value,")
    assert actual["none", "clean", "miou"] == 100
    assert actual["fast", "shot_noise", "miou"] > actual["none", "shot_noise", "miou"]
    assert {metric for _, _, metric in actual} == {"miou", "macc", "psnr", "ssim", "seconds"}
    for text in (output, page):
        assert "helps: mIoU" in text
        assert "loss " in text
    assert "<script" not in page
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert "learned high band" in page


@pytest.mark.usefixtures("fake_backend")
def test_interrupted_run_resumes_and_changed_inputs_are_rescored(data, tmp_path):
    unit_counts = []

    def run_evaluation(stop_after=None, **options):
        def track(units, total):
            unit_counts.append(total)
            for index, unit in enumerate(units):
                if index == stop_after:
                    raise KeyboardInterrupt
                yield unit

        options = {"output": tmp_path / "out", "corruptions": ["gaussian_noise"], "track": track} | options
        benchmark = Benchmark(data, "segmentation", get_model_source(data), cache_key="1")
        return fdd.evaluate(benchmark, **options).row("fast").value

    with pytest.raises(KeyboardInterrupt):
        run_evaluation(stop_after=2)
    assert run_evaluation() == run_evaluation() == run_evaluation(output=tmp_path / "fresh")
    assert unit_counts == [3, 1, 0, 3]
    first = run_evaluation()
    assert run_evaluation(options=Settings(threshold=1)) != first != run_evaluation(options=Settings(seed=1))
    save_image(data / "labels/1.png", np.zeros((48, 64), np.uint8))
    assert run_evaluation() != first
    assert unit_counts[-1] == 1
    (data.parent / "models.py").write_text(MODEL_SOURCE.replace("8 *", "-8.0 *"))
    run_evaluation()
    assert unit_counts[-1] == 3


@pytest.mark.parametrize(("task", "name"), [("segmentation", "build_segmenter"), ("depth", "build_depth_model")])
@pytest.mark.usefixtures("fake_backend")
def test_unlabeled_images_are_scored_by_agreement(data, tmp_path, task, name):
    results = fdd.evaluate(
        data / "images",
        task,
        get_model_source(data, name),
        output=tmp_path / "out",
        corruptions="gaussian_noise",
        methods=[],
    )
    assert results.row("none", "clean").value == 100
    assert results.row("none", "gaussian_noise").value < 100
    assert "agreement" in results.metadata["Scored against"]


def test_detections_are_scored_in_original_image_coordinates(tmp_path, clean_image):
    save_image(tmp_path / "images/a.png", clean_image[:100, :200])
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/a.xml").write_text(
        "<annotation><object><name>Cup</name><bndbox><xmin>21</xmin><ymin>11</ymin><xmax>100</xmax><ymax>50</ymax></bndbox></object></annotation>"
    )
    (tmp_path / "names.txt").write_text("plate\r\ncup\r\n", "utf-8-sig")

    def detect(images):
        assert images.shape[-2:] == (50, 50)
        return [
            {"boxes": torch.tensor([[5.0, 5, 25, 25]]), "labels": torch.tensor([1]), "scores": torch.ones(1)}
        ] * len(images)

    benchmark = Benchmark(tmp_path, "detection", detect, size="50x50", classes=str(tmp_path / "names.txt"))
    results = fdd.evaluate(benchmark, output=tmp_path / "out", corruptions="none", methods=[])
    assert results.row("none", "clean", metric="ap").value == 100


def test_degraded_and_clean_pairs_are_scored_without_corruption(tmp_path, clean_image):
    save_image(tmp_path / "clean/a.png", clean_image)
    save_image(tmp_path / "degraded/a.png", add_noise(clean_image, 0.1))
    results = fdd.evaluate(tmp_path, output=tmp_path / "out")
    assert [condition.corruption for condition in results.conditions] == ["clean", "real"]
    assert results.row("none", "real").value == pytest.approx(20.8, abs=0.4)
    assert results.row("fast", "real").gain > 5


def test_invalid_label_fails_before_any_output_is_written(data, tmp_path):
    save_image(data / "labels/2.png", np.full((48, 64), 9, np.uint8))
    with pytest.raises(DataError, match=r"2\.png contains the label 9"):
        fdd.evaluate(data, "segmentation", get_model_source(data), output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"methods": ["fast+ensemble"]}, "sums probabilities"),
        ({"methods": ["tent"]}, "needs a PyTorch model"),
        ({"methods": ["adabn"]}, "with batch normalization"),
        ({"methods": ["fast:rain"]}, "rain"),
        ({"options": Settings(steps=5)}, "'fast'.*steps|steps.*'fast'"),
        ({"options": Settings(families=("light",)), "methods": ["fast:noise"]}, "--family requires"),
        ({"corruptions": ["pgd"]}, "needs a PyTorch model"),
        ({"corruptions": ["rain"]}, "unknown corruption"),
        ({"severities": [6]}, "1 to 5"),
        ({"options": Settings(prior="prior.safetensors")}, "none of the methods takes --prior"),
    ],
)
def test_invalid_options_are_rejected(data, tmp_path, options, expected_message):
    with pytest.raises(SettingError, match=expected_message):
        fdd.evaluate(data, "depth", get_model_source(data, "build_depth_model"), output=tmp_path / "out", **options)


def test_method_name_cannot_be_a_spreadsheet_formula():
    with pytest.raises(SettingError, match="must start with a letter"):
        Method("=1+1")


def test_adaptation_and_purification_run_under_pgd_attack(run_fdd, data, tmp_path, monkeypatch):
    monkeypatch.setattr("fdd.evaluation.adaptation.TTA_PAIRS", 4)
    monkeypatch.setattr("fdd.evaluation.adaptation.TTA_BATCH_SIZE", 2)
    prior = tmp_path / "labels.safetensors"
    task_options = ("--task", "segmentation", "--classes", 3)
    assert run_fdd("train", "prior", data, *task_options, "--steps", 3, "--batch", 2, "-o", prior)[0] == 0
    methods = ("--method", "tent", "--method", "diffusion-tta", "--label-prior", prior, "--method", "diffpure")
    options = ("--model", get_model_source(data), "--corruption", "pgd", "--limit", 1, "--crop", "32x32")
    status, output = run_fdd("evaluate", data, *task_options, *options, *methods, "-o", tmp_path / "out")
    assert status == 0
    assert "non-adaptive" in output
    actual = read_results(tmp_path / "out")
    assert actual["none", "pgd", "psnr"] == pytest.approx(30.1, abs=1)
    assert actual["tent", "clean", "miou"] > 50
    _, output = run_fdd("restore", data, "-o", tmp_path / "restored", "--method", "dda", "--prior", prior)
    assert "conditional on labels" in output


@pytest.fixture
def short_experiments(monkeypatch):
    """Reduce every diffusion run to two steps, and every corruption list to two entries."""
    monkeypatch.setattr(
        "fdd.diffusion.guided.make_respaced_levels",
        lambda alpha_bars, steps, *arguments: make_respaced_levels(alpha_bars, 2, *arguments),
    )
    monkeypatch.setattr("fdd.evaluation.adaptation.TTA_UPDATES", 1)
    monkeypatch.setattr("fdd.evaluation.adaptation.TTA_PAIRS", 2)
    monkeypatch.setattr("fdd.evaluation.adaptation.TTA_BATCH_SIZE", 2)
    for name in ("TABLE_1", "TABLE_2", "TABLE_6", "COMMON"):
        monkeypatch.setattr(f"fdd.evaluation.experiments.tables.{name}", ("fog", "pixelate"))
    monkeypatch.setattr("fdd.evaluation.experiments.tables.GROUPS", {"weather": ["fog"]})


def format_section(task, directory, model_source):
    return f"[[{task}]]\ndata = '{directory}'\nmodel = '{model_source}'\nlimit = 1\n"


@pytest.mark.slow
@pytest.mark.usefixtures("short_experiments")
def test_experiments_writes_every_table(run_fdd, data, tmp_path):
    config = f"photos = '{data}'\ntraining_steps = 1\nfilter_steps = 2\nstride = 2\n"
    config += format_section("segmentation", data, get_model_source(data))
    config += f"training_data = '{data}'\n"
    config += format_section("depth", data / "images", get_model_source(data, "build_depth_model"))
    config += f"training_data = '{data}'\n"
    config += format_section("classification", data / "images", get_model_source(data, "build_classifier"))
    (tmp_path / "config.toml").write_text(config)
    assert run_fdd("experiments", tmp_path / "config.toml", "-o", tmp_path / "out")[0] == 0
    tables = (tmp_path / "out/tables.md").read_text()
    assert set(re.findall(r"## (\w+ \d)", tables)) == {*(f"Table {number}" for number in range(1, 9)), "Figure 3"}
    assert "diffusion-tta" in tables
    assert "| fixed-both | learned-low | paper | paper, general Y-FPN |" in tables
    assert "pretrained filters" not in (tmp_path / "out/table-3-depth-1/report.html").read_text()
    assert "pretrained filters" in (tmp_path / "out/figure-3-classification-1/report.html").read_text()
    assert re.search(r"mean gain over dda \(95% interval\) \|  \|  \| [+-]\d.* to ", tables)


@pytest.mark.usefixtures("short_experiments")
def test_experiments_does_not_overwrite_edited_tables(run_fdd, data, tmp_path):
    config = format_section("classification", data / "images", get_model_source(data, "build_classifier"))
    (tmp_path / "config.toml").write_text(config, "utf-8-sig")
    arguments = ("experiments", tmp_path / "config.toml", "-o", tmp_path / "out")
    assert run_fdd(*arguments)[0] == 0
    tables = (tmp_path / "out/tables.md").read_text()
    assert tables.startswith("## Figure 3")
    (tmp_path / "out/tables.md").write_text(tables + "User notes.")
    assert "tables.md was not written by fdd" in run_fdd(*arguments)[1]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("limt = 2", "unknown key 'limt'"),
        ("stride = 0", "'stride' must be 1 or more"),
        ("stride = '2'", "'stride' must be an integer, got '2'"),
        ("prior = 2", "'prior' must be a string, got 2"),
        ("filter_steps = 2", "needs a section with 'training_data'"),
        ("[[depth]]\nlimt = 2", "unknown key 'limt'"),
    ],
)
def test_invalid_experiment_config_is_rejected(run_fdd, data, tmp_path, options, expected_message):
    config = options + "\n" + format_section("segmentation", data, get_model_source(data))
    (tmp_path / "config.toml").write_text(config)
    assert expected_message in run_fdd("experiments", tmp_path / "config.toml", "-o", tmp_path / "out")[1]


@pytest.mark.usefixtures("fake_backend")
def test_in_place_model_does_not_change_image_metrics(data, tmp_path):
    results = fdd.evaluate(
        data / "images", "segmentation", lambda images: images.sub_(0.5), output=tmp_path / "out", corruptions="none"
    )
    assert results.row("none", "clean", metric="psnr").value == pytest.approx(100)
