import re
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import make_command, save_image, stack_images
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from skimage.metrics import structural_similarity

from fdd import Restorer
from fdd.fast.network import FastNetwork
from fdd.jobs.tune import tune_weights
from fdd.ops.similarity import compute_ssim
from fdd.runtime.weights import PRETRAINED_DIRECTORY, load_weights
from fdd.task_models.preprocessing import Preprocessing
from fdd.training import deblur_loss, frequencymix, loop, radial_deblur_loss, recipes
from fdd.training.dataset import split_dataset
from fdd.training.degradations.chains import DegradationSampler
from fdd.training.fast_objective import FastObjective
from fdd.training.feature_loss import MOBILENET, RESNET, SMALL_RESNET, FeatureLoss
from fdd.training.losses import PaperLoss, compute_band_loss, compute_color_loss, compute_frequency_loss
from fdd.training.muon import make_optimizers, orthogonalize_matrix
from fdd.training.rng import Rng

TINY_OPTIONS = ("--batch", 4, "--crop", 32, "--device", "cpu")


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory, clean_image):
    directory = tmp_path_factory.mktemp("images")
    for index in range(4):
        save_image(directory / f"{index}.png", np.rot90(clean_image, index))
    save_image(directory / "nested/tiny gray.jpg", clean_image[:20, :20, 0])
    return directory


def test_ssim_matches_scikit_image(clean_image, noisy_image):
    options = {"channel_axis": 2, "gaussian_weights": True, "use_sample_covariance": False, "data_range": 255}
    assert compute_ssim(stack_images(clean_image), stack_images(noisy_image)) == pytest.approx(
        structural_similarity(clean_image, noisy_image, **options), abs=1e-4
    )


def test_paper_loss_matches_closed_form_values():
    clean = torch.full((1, 3, 16, 16), 0.5)
    # A constant error of 0.1 is one Fourier coefficient of 0.1 HW, and leaves only SSIM's luminance term.
    assert compute_frequency_loss(clean + 0.1, clean) == pytest.approx(np.log(1.1))
    expected = 0.1 - 0.2 * (0.6 + 1e-4) / (0.61 + 1e-4) + 0.1 * np.log(1.1)
    assert PaperLoss()(clean + 0.1, clean) == pytest.approx(expected, abs=1e-4)
    assert PaperLoss()(clean, clean) == pytest.approx(-0.2)


@pytest.mark.parametrize(
    ("perturb", "zero_frequency_std", "corner_std"),
    [
        (frequencymix.perturb_high_frequencies, 0.3, 4.3),
        (frequencymix.perturb_low_frequencies, 4.3, 0.3),
        (frequencymix.perturb_all_frequencies, 1.2, 1.2),
        (frequencymix.apply_pasta, 0.25, 9.25),
    ],
)
def test_amplitude_perturbations_have_the_specified_std(monkeypatch, perturb, zero_frequency_std, corner_std):
    monkeypatch.setattr(frequencymix, "ALPHA_RANGE", (4, 4))
    monkeypatch.setattr(frequencymix, "perturb_amplitude", lambda image, std, rng: std.expand_as(image))
    std = perturb(torch.zeros(1, 3, 8, 12), Rng("0"))[0, 0]
    assert (std[0, 0], std[4, 6]) == pytest.approx((zero_frequency_std, corner_std))


def test_amplitude_perturbation_preserves_the_phase():
    image = 0.5 + 0.02 * torch.randn(1, 3, 32, 32)
    ratio = torch.fft.fft2(frequencymix.perturb_amplitude(image, torch.tensor(0.1), Rng("0"))) / torch.fft.fft2(image)
    assert ratio.imag.abs().max() < 1e-2
    assert ratio.real.std() == pytest.approx(0.1 / 2**0.5, rel=0.1)


def test_frequency_mix_is_a_convex_blend_of_four_chains(monkeypatch):
    starts = []

    def mark_chain(chain, rng):
        """Return a one-hot row for each chain, so that the output's columns are the mixing weights."""
        if chain is image:
            starts.append(True)
        return torch.eye(5)[len(starts)].expand_as(chain)

    image = torch.eye(5)[0].expand(4000, 3, 1, 5)
    monkeypatch.setattr(frequencymix, "OPERATIONS", (mark_chain,))
    weights = frequencymix.apply_frequency_mix(image, Rng("0"))[:, 0, 0]
    assert len(starts) == 4
    torch.testing.assert_close(weights.sum(1), torch.ones(4000))
    assert torch.histc(weights[:, 0], 4, 0, 1) / 4000 == pytest.approx([0.25] * 4, abs=0.03)
    chains = weights[:, 1:] / weights[:, 1:].sum(1, keepdim=True)
    assert chains.var(0) == pytest.approx([3 / 80] * 4, rel=0.1)  # the variance of Dirichlet(1, 1, 1, 1)


@given(st.integers(8, 40), st.integers(60, 200), st.booleans())
def test_muon_update_is_nearly_orthogonal(short, long, is_tall):
    values = torch.linalg.svdvals(
        orthogonalize_matrix(torch.randn((long, short) if is_tall else (short, long))).float()
    )
    assert 0.6 < values.min() <= values.max() < 1.25


def test_muon_receives_only_the_hidden_weights():
    network = load_weights(FastNetwork)
    names = {parameter: name for name, parameter in network.named_parameters()}
    muon_names, adam_names = (
        {names[parameter] for parameter in optimizer.param_groups[0]["params"]}
        for optimizer in make_optimizers(network, 1e-3)
    )
    assert muon_names
    assert muon_names == set(names.values()) - adam_names
    for substring in ("modulation", "head.weight", "bias"):
        matching_names = {name for name in names.values() if substring in name}
        assert matching_names
        assert matching_names <= adam_names


def test_training_and_validation_sets_are_disjoint(image_directory):
    training, validation = split_dataset(image_directory, torch.device("cpu"), {})
    assert (len(training.paths), len(validation.paths)) == (4, 1)
    assert not set(training.paths) & set(validation.paths)


def test_dataset_excludes_label_maps_by_content_and_not_by_directory_name(tmp_path, clean_image):
    for name in ("gt/0.png", "gt/1.png", "masks/2.png"):
        save_image(tmp_path / name, clean_image)
    save_image(tmp_path / "labels/0.png", clean_image[..., 0] // 100)
    paths = [path for dataset in split_dataset(tmp_path, torch.device("cpu"), {}) for path in dataset.paths]
    assert sorted(path.relative_to(tmp_path).as_posix() for path in paths) == ["gt/0.png", "gt/1.png", "masks/2.png"]


@pytest.mark.parametrize("input_path", ["images/0.png", "start"])
def test_training_never_overwrites_an_input(run_fdd, tmp_path, clean_image, input_path):
    save_image(tmp_path / "images/0.png", clean_image)
    save_image(tmp_path / "images/1.png", clean_image)
    (tmp_path / "start").write_bytes((PRETRAINED_DIRECTORY / "prior.safetensors").read_bytes())
    before = (tmp_path / input_path).read_bytes()
    options = ("--init", tmp_path / "start", "-o", tmp_path / input_path, "--overwrite", "--steps", 1)
    assert "is an input" in run_fdd("train", "prior", tmp_path / "images", *options)[1]
    assert (tmp_path / input_path).read_bytes() == before


@pytest.mark.slow
def test_feature_loss_grows_with_degradation(hub, clean_image, noisy_image):
    for name in (RESNET, MOBILENET, SMALL_RESNET):
        hub(f"timm/{name}")
    loss, (clean, degraded) = FeatureLoss(1), stack_images(clean_image, noisy_image).split(1)
    for seed in "abcd":
        clean_loss, blended_loss, degraded_loss = (
            loss(clean.lerp(degraded, fraction), clean, Rng(seed)) for fraction in (0, 0.5, 1)
        )
        assert clean_loss < blended_loss < degraded_loss


def test_color_loss_detects_a_faint_cast_despite_a_large_luma_error():
    clean = torch.full((1, 3, 32, 32), 0.4)
    brighter = clean + 0.2
    tinted = brighter + torch.tensor([0.02, -0.01, 0])[:, None, None]
    assert compute_band_loss(tinted, clean) - compute_band_loss(brighter, clean) < 0.01
    assert compute_color_loss(tinted, clean) - compute_color_loss(brighter, clean) > 0.5


@pytest.mark.parametrize("network_type", ["filters", "prior"])
def test_training_lowers_the_validation_loss_and_writes_loadable_weights(
    run_fdd, image_directory, tmp_path, noisy_image, network_type
):
    weights_path = tmp_path / "weights.safetensors"
    status, output = run_fdd(
        "train",
        network_type,
        image_directory,
        "-o",
        weights_path,
        "--steps",
        20,
        "--checkpoint-seconds",
        0,
        *TINY_OPTIONS,
    )
    losses = [float(line.split("validation ")[1].split(";")[0]) for line in output.splitlines()]
    assert status == 0
    assert losses[-1] < losses[0]
    assert Restorer("paper", steps=2, **{network_type: weights_path})(noisy_image).shape == noisy_image.shape
    assert [path.name for path in tmp_path.iterdir()] == [weights_path.name]
    assert "--overwrite" in run_fdd("train", network_type, image_directory, "-o", weights_path)[1]


@pytest.mark.parametrize("parts", [pytest.param((), marks=pytest.mark.slow), ("gate",), ("light-tone",)])
def test_only_the_selected_parts_are_updated(run_fdd, image_directory, tmp_path, parts):
    step_count = 3 if parts else 11
    options = ["--preset", "fast", "--init", "shipped", "--steps", step_count, "--learning-rate", 0.01, *TINY_OPTIONS]
    for part in parts:
        options += ["--part", part]
    assert run_fdd("train", "filters", image_directory, "-o", tmp_path / "fast.safetensors", *options)[0] == 0
    before = load_weights(FastNetwork).state_dict()
    after = load_weights(FastNetwork, tmp_path / "fast.safetensors").state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    if parts:
        prefix = {"gate": "gate.", "light-tone": "experts.light.tone."}[parts[0]]
        assert changed
        assert all(name.startswith(prefix) for name in changed)
    else:
        assert {name for name in before if name.endswith("stem.weight") and name.startswith("experts.")} <= changed
        assert "gate.head.4.weight" in changed


def test_resumed_run_writes_identical_weights(run_fdd, image_directory, tmp_path, monkeypatch):
    def run_training(name, *extra_options):
        options = ("--steps", 6, "--checkpoint-seconds", 0, "--augmentation", "pasta", *TINY_OPTIONS, *extra_options)
        return run_fdd("train", "filters", image_directory, "-o", tmp_path / name, *options)

    run_training("uninterrupted")
    with monkeypatch.context() as patch:
        patch.setattr(recipes, "train_network", lambda *arguments: islice(loop.train_network(*arguments), 3))
        run_training("interrupted")
    assert (tmp_path / "interrupted").read_bytes() != (tmp_path / "uninterrupted").read_bytes()
    assert "other settings (ssim_weight)" in run_training("interrupted", "--ssim-weight", 0)[1]
    assert "step 3," not in run_training("interrupted")[1]
    assert (tmp_path / "interrupted").read_bytes() == (tmp_path / "uninterrupted").read_bytes()


@pytest.mark.slow
def test_tune_rejects_resuming_with_another_learning_rate(run_fdd, image_directory, tmp_path):
    (tmp_path / "model.py").write_text("def load_model():\n    return lambda images: images")
    model = f"{tmp_path}/model.py:load_model"

    def interrupt_training(states):
        next(states)
        raise KeyboardInterrupt

    run = loop.TrainingRun(image_directory, tmp_path / "out", steps=9, learning_rate=7e-4, checkpoint_seconds=0)
    with pytest.raises(KeyboardInterrupt):
        tune_weights(model, Preprocessing(), None, run, 4, 32, interrupt_training)
    options = ("--model", model, "--steps", 9, "--crop", 32, "--learning-rate", 1e-4)
    assert "other settings (learning_rate)" in run_fdd("tune", image_directory, "-o", tmp_path / "out", *options)[1]


def test_validation_covers_every_trained_part():
    objective = recipes.FilterRecipe(preset="fast").build_objective(Path("absent"))
    assert objective.validation_steps >= len(objective.parts) > 8


def test_time_budget_ends_a_run(run_fdd, image_directory, tmp_path):
    status, output = run_fdd(
        "train", "prior", image_directory, "-o", tmp_path / "prior", "--minutes", 0.005, "--steps", 10**6, *TINY_OPTIONS
    )
    assert status == 0
    assert "0.0 min" in output


@pytest.mark.slow
def test_two_processes_train_one_network(run_fdd, image_directory, tmp_path):
    options = (
        "train",
        "filters",
        image_directory,
        "--preset",
        "fast",
        "--part",
        "noise",
        "--part",
        "gate",
        "--steps",
        4,
        *TINY_OPTIONS,
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run = subprocess.run(
        [*launcher, *make_command(*options, "-o", tmp_path / "two")[1:]], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("saved") == 1
    run_fdd(*options, "-o", tmp_path / "one")
    two, one = load_file(tmp_path / "two"), load_file(tmp_path / "one")
    # The second process samples other crops, and both runs initialize the untrained parts identically.
    assert not torch.equal(two["experts.noise.trunk.head.weight"], one["experts.noise.trunk.head.weight"])
    assert torch.equal(two["experts.blur.trunk.stem.weight"], one["experts.blur.trunk.stem.weight"])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--crop", 50), "multiple of 16"),
        (("--augmentation", "mixup"), "choose from"),
        (("--part", "gate"), "--preset fast"),
        (("--preset", "fast", "--part", "rain"), "unknown part"),
        (("--preset", "fast", "--leave-out", "hail"), "unknown degradation type"),
        (("--preset", "fast", "--leave-out", "sensor_grain"), "every type of grain"),
        (("--preset", "fast", "--part", "planner", "--part", "gate"), "train it alone"),
        (("--steps", 0), "budget"),
    ],
)
def test_train_reports_invalid_options(run_fdd, image_directory, tmp_path, options, expected_message):
    status, output = run_fdd("train", "filters", image_directory, "-o", tmp_path / "out", *options)
    assert status == 1
    assert expected_message in output


@pytest.mark.slow
@pytest.mark.parametrize(("learning_rate", "expected_weights"), [(7e-4, "tuned"), (0.02, "starting")])
def test_tune_keeps_the_tuned_weights_only_if_they_are_better(
    run_fdd, image_directory, tmp_path, learning_rate, expected_weights
):
    # This model reads only the blue channel, which the pretrained weights do not prioritize.
    (tmp_path / "model.py").write_text(
        "def load_model():\n    return lambda images: {'out': [images[:, 2:]], 'name': 'blue'}"
    )
    options = (
        "--model",
        tmp_path / "model.py:load_model",
        "--steps",
        56,
        "--crop",
        64,
        "--learning-rate",
        learning_rate,
    )
    status, output = run_fdd("tune", image_directory, "-o", tmp_path / "out/tuned.safetensors", *options)
    before, after = map(float, re.findall(r"-?\d\.\d+(?= before| after)", output))
    assert status == 0
    assert f"Wrote the {expected_weights} weights" in output
    assert (after < before) == (expected_weights == "tuned")
    (file,) = (tmp_path / "out").iterdir()
    written, pretrained = load_weights(FastNetwork, file).state_dict(), load_weights(FastNetwork).state_dict()
    assert all(torch.equal(written[name], pretrained[name]) for name in pretrained) == (expected_weights == "starting")


def test_blur_estimators_do_not_train_on_left_out_types(image_directory, monkeypatch):
    monkeypatch.setattr(radial_deblur_loss, "add_zoom_blur", lambda *_: pytest.fail("applied zoom blur"))
    monkeypatch.setattr(deblur_loss, "apply_blur", lambda *_: pytest.fail("applied a catalog blur"))
    sampler = DegradationSampler(("approach", "defocus", "misted_lens", "shake"))
    objective = FastObjective(load_weights(FastNetwork), 2, 32, ("deconvolution",), None, sampler)
    training_set, _ = split_dataset(image_directory, torch.device("cpu"), {})
    assert objective(training_set, 0, Rng("0")).isfinite()
