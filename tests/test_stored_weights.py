"""Files of format 1 to 4, written by commits f97791e, 041b300, 81574f6 and e6c6427. Tensors repeat to stay small."""

import lzma
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import ROOT, save_image, stack_images
from safetensors.torch import load_file

from fdd import Restorer, adapt
from fdd.diffusion.small import SmallPrior
from fdd.diffusion.yfpn import YFPN
from fdd.fast.network import FastNetwork
from fdd.runtime.weights import load_weights
from fdd.training import checkpoints
from fdd.training.adapting import fitting, search
from fdd.training.muon import make_optimizers

STORED_DIRECTORY = ROOT / "tests/stored"


def decompress_stored_file(name, path):
    path.write_bytes(lzma.decompress((STORED_DIRECTORY / name).read_bytes()))
    return path


@pytest.fixture
def image_directory(tmp_path, clean_image):
    for index in range(2):
        save_image(tmp_path / f"images/{index}.png", clean_image)
    return tmp_path / "images"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return decompress_stored_file("weights-1.safetensors.xz", tmp_path_factory.mktemp("stored") / "old.safetensors")


def test_version_1_weights_reproduce_their_stored_pixels(weights, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    expected = np.load(STORED_DIRECTORY / "weights-1-pixels.npz")
    original_bytes = weights.read_bytes()
    image = torch.from_numpy(expected["image"])
    restorer = Restorer(weights=weights, threshold=0, device="cpu")
    result = restorer.restore(image)
    np.testing.assert_allclose(result.images, expected["restored"], atol=1e-4)
    np.testing.assert_allclose(result.damage, expected["damage"], atol=1e-5)
    assert len(result.plans[0]) == 1
    for family in restorer.backend.network.families:
        forced = Restorer(weights=weights, families=family, device="cpu")
        np.testing.assert_allclose(forced(image), expected[family], atol=1e-3)
    assert weights.read_bytes() == original_bytes


@pytest.mark.parametrize("version", [3, 4])
def test_weights_with_conditions_reproduce_their_stored_outputs(version, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    expected = np.load(STORED_DIRECTORY / f"weights-{version}-pixels.npz")
    path = decompress_stored_file(f"weights-{version}.safetensors.xz", tmp_path / "weights.safetensors")
    restorer = Restorer(weights=path, threshold=0, device="cpu")
    analysis = restorer.analyze(expected["image"])
    np.testing.assert_allclose(restorer.restore(expected["image"]).images, expected["restored"], atol=1e-4)
    np.testing.assert_allclose(analysis.damage, expected["damage"], atol=1e-5)
    np.testing.assert_allclose(analysis.probabilities, expected["probabilities"], atol=1e-5)
    if version == 4:  # it added the radial deconvolution
        forced = Restorer(weights=path, families="distortion", device="cpu")
        np.testing.assert_allclose(forced.restore(expected["image"]).images, expected["distortion"], atol=1e-4)


def test_version_1_gate_scales_digital_strength_by_degradation_score(weights):
    network = load_weights(FastNetwork, weights)
    digital = network.families.index("digital")
    strengths = network.gate.compute_strengths(torch.tensor([digital, digital, 0]), torch.tensor([0.5, 1, 0.5]))
    assert strengths[:, digital].tolist() == pytest.approx([0.4, 1, 0])
    assert strengths.sum(1).tolist() == pytest.approx([0.4, 1, 1])


def test_version_1_weights_initialize_training(run_fdd, weights, tmp_path, image_directory):
    options = ("--preset", "fast", "--init", weights, "--part", "gate", "--steps", 2, "--batch", 2, "--crop", 32)
    assert run_fdd("train", "filters", image_directory, "-o", tmp_path / "new", *options)[0] == 0
    assert not torch.equal(load_file(tmp_path / "new")["gate.head.0.bias"], load_file(weights)["inspector.head.0.bias"])
    assert load_weights(FastNetwork, tmp_path / "new").config == load_weights(FastNetwork, weights).config


def test_version_1_checkpoint_resumes(run_fdd, weights, tmp_path, image_directory):
    decompress_stored_file("checkpoint-1.xz", tmp_path / "out.checkpoint")
    options = ("--preset", "fast", "--part", "grain", "--steps", 8, "--batch", 4, "--crop", 32, "--device", "cpu")
    status, output = run_fdd("train", "filters", image_directory, "-o", tmp_path / "out", *options)
    assert status == 0, output
    stored, resumed = load_file(weights), load_file(tmp_path / "out")
    changed = {
        name.split(".")[1]
        for name in resumed
        if not torch.equal(resumed[name], stored[name.replace("gate.", "inspector.")])
    }
    assert changed == {"grain"}
    # One step remained, which changes a weight far less than reinitialization would.
    torch.testing.assert_close(
        resumed["experts.grain.trunk.stem.weight"], stored["experts.grain.trunk.stem.weight"], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(("name", "threshold"), [("adapted", None), ("tuned", 0)])
def test_version_2_weights_reproduce_their_stored_pixels(name, threshold, tmp_path, monkeypatch, restorer):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    expected = np.load(STORED_DIRECTORY / "weights-2-pixels.npz")
    path = decompress_stored_file(f"{name}-2.safetensors.xz", tmp_path / "weights")
    image = stack_images(expected["image"])
    stored = Restorer(weights=path, threshold=threshold, device="cpu")
    result = stored.restore(image)
    assert result.plans == [(("distortion", 1),)]
    np.testing.assert_allclose(result.images, expected[name], atol=1e-4)
    np.testing.assert_allclose(result.damage, expected[f"{name}_damage"], atol=1e-5)
    *_, last_frame = stored.stream([image, image.roll(1, 3)])
    np.testing.assert_allclose(last_frame, expected[f"{name}_stream"], atol=1e-4)
    # A version 2 gate does not classify conditions, so they come from the pretrained gate.
    analysis, step = stored.analyze(image), stored.open_stream().step(image)
    assert analysis.damage == result.damage == step.damage
    assert list(step.conditions) == list(analysis.conditions[0]) == list(restorer.analyze(image).conditions[0])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("model_type", "network_type"), [("prior", SmallPrior), ("filters", YFPN)])
def test_stored_diffusion_checkpoints_resume_and_their_weights_restore(
    run_fdd, tmp_path, clean_image, image_directory, version, model_type, network_type
):
    weights = decompress_stored_file(f"{model_type}-weights-{version}.safetensors.xz", tmp_path / "stored")
    decompress_stored_file(f"{model_type}-checkpoint-{version}.xz", tmp_path / "out.checkpoint")
    options = ("--steps", 2, "--batch", 2, "--crop", 32, "--device", "cpu")
    status, output = run_fdd("train", model_type, image_directory, "-o", tmp_path / "out", *options)
    assert status == 0, output
    stored, resumed = (load_weights(network_type, path) for path in (weights, tmp_path / "out"))
    assert resumed.config == stored.config
    torch.testing.assert_close(resumed.state_dict(), stored.state_dict(), atol=1e-3, rtol=0)
    assert Restorer("paper", steps=1, **{model_type: weights})(clean_image[:32, :32]).shape == (32, 32, 3)


def test_version_2_fast_checkpoint_resumes(run_fdd, tmp_path, image_directory):
    saved = torch.load(
        decompress_stored_file("experts-checkpoint-2.xz", tmp_path / "out.checkpoint"), weights_only=True
    )
    options = ("--preset", "fast", "--part", "grain", "--init", saved["settings"]["init"], "--batch", 2, "--crop", 32)
    status, output = run_fdd("train", "filters", image_directory, "-o", tmp_path / "out", "--steps", 2, *options)
    assert status == 0, output
    resumed = load_weights(FastNetwork, tmp_path / "out").state_dict()
    torch.testing.assert_close(resumed, dict(saved["states"][0]), atol=1e-3, rtol=0)


def test_version_2_camera_checkpoint_resumes_with_its_expert_as_a_copy(tmp_path, clean_image, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(4):
        save_image(tmp_path / f"frames/{index}.png", clean_image[8 * index : 8 * index + 48, :64] // 4)
    saved = torch.load(
        decompress_stored_file("camera-checkpoint-2.xz", tmp_path / ".out.tuning.checkpoint"), weights_only=True
    )
    decompress_stored_file("tuned-2.safetensors.xz", tmp_path / "start")
    monkeypatch.setattr(search, "_select_plan", lambda *_: (("distortion",), False))
    for name in (
        "MAX_FITTED_DISTANCE_RATIO",
        "MAX_ADAPTED_DISTANCE_RATIO",
    ):  # keep the result of these untrained weights
        monkeypatch.setattr(fitting, name, 1e9)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    adapt("frames", model, steps=2, weights="start", output="out", device="cpu")
    copy = load_weights(FastNetwork, tmp_path / "out").get_expert("distortion-1").state_dict()
    expected = {name: saved["states"][0][f"experts.distortion.{name}"] for name in copy}
    torch.testing.assert_close(dict(copy), expected, atol=1e-3, rtol=0)


def test_version_3_camera_checkpoint_keeps_its_fitted_copy_under_newer_pretrained_weights(
    tmp_path, clean_image, monkeypatch
):
    stored = load_weights(FastNetwork, decompress_stored_file("weights-3.safetensors.xz", tmp_path / "weights"))
    families = tuple(replace(family, radial=family.name == "distortion") for family in stored.config.families)
    network, path = FastNetwork(replace(stored.config, families=families)), tmp_path / "checkpoint"
    (name,) = {stored.copy_expert("distortion"), network.copy_expert("distortion")}
    settings = {"learning_rate": 1e-3}
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "VERSION", 3)
        checkpoints.save_checkpoint(path, stored, make_optimizers(stored, 1e-3), settings, 5, 2.0)
    checkpoints.migrate_camera_checkpoint(path, network, [name])
    assert checkpoints.load_checkpoint(path, network, make_optimizers(network, 1e-3), settings) == (5, 2.0)
    image = stack_images(clean_image[:64, :64])
    torch.testing.assert_close(*(weights.get_expert(name)(image, image, None) for weights in (network, stored)))
