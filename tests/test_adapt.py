from itertools import islice

import numpy as np
import pytest
import torch
from conftest import add_noise, compute_psnr, load_image, save_image, stack_images
from PIL import Image
from skimage import data
from torch import nn

import fdd
from fdd import Restorer
from fdd.errors import SettingError
from fdd.export.tracing import open_session, trace_plan
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import DEFAULT_THRESHOLD, make_plan
from fdd.runtime.weights import PRETRAINED_DIRECTORY, load_weights
from fdd.training import loop
from fdd.training.adapting import fitting
from fdd.training.adapting.criteria import StatisticsCriterion
from fdd.training.adapting.frames import WINDOW_PIXELS, CameraFrames
from fdd.training.adapting.search import find_groups
from fdd.training.rng import Rng

SCENES = [
    np.asarray(
        Image.fromarray(data.coffee()).resize((96, 80), box=(8 * step, 4 * step, 480 + 8 * step, 344 + 4 * step))
    )
    for step in range(14)
]
MODEL_SOURCE = """
import torch
def model():
    return torch.load(__file__.replace(".py", ".pt"), weights_only=False)
"""


def mix_channels(pixels):
    """Mix the color channels, a degradation that no expert was trained on."""
    return (pixels @ np.array([[0.5, 0.1, 0.4], [0.1, 0.8, 0.3], [0.2, 0.1, 0.3]])).astype(np.uint8)


def save_frames(path, frames):
    for index, frame in enumerate(frames):
        save_image(path / f"{index:02}.png", frame)
    return path


def build_network(make_normalization_layer):
    torch.manual_seed(0)
    layers = [
        layer
        for input_channels in (3, 16, 16, 16)
        for layer in (nn.Conv2d(input_channels, 16, 3, padding=1), make_normalization_layer(16), nn.ReLU())
    ]
    network = nn.Sequential(*layers)
    with torch.no_grad():
        network(stack_images(*SCENES))
    return network


@pytest.fixture(scope="module")
def model():
    """A network whose running statistics are those of the clean scenes."""
    return build_network(lambda width: nn.BatchNorm2d(width, momentum=1))


@pytest.fixture
def source(tmp_path, model):
    torch.save(model, tmp_path / "model.pt")
    (tmp_path / "model.py").write_text(MODEL_SOURCE)
    return f"{tmp_path}/model.py:model"


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, model):
    directory = tmp_path_factory.mktemp("adapted")
    frames = save_frames(directory / "frames", map(mix_channels, SCENES[:-1]))
    return fdd.adapt(frames, model, steps=120, output=directory / "camera.safetensors"), directory


@pytest.fixture(scope="module")
def two_step_weights(tmp_path_factory, model):
    """The path of weights that were adapted for two steps, and kept although that is too few to improve them."""
    directory = tmp_path_factory.mktemp("two_steps")
    frames = save_frames(directory / "frames", [scene[:48, :48] // 8 for scene in SCENES[:3]])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "MAX_FITTED_DISTANCE_RATIO", 1e9)
        patch.setattr(fitting, "MAX_ADAPTED_DISTANCE_RATIO", 1e9)
        fdd.adapt(frames, model, steps=2, output=directory / "camera.safetensors")
    return directory / "camera.safetensors"


@pytest.mark.slow
def test_adapt_learns_an_unknown_degradation(adapted, restorer):
    degraded, clean = mix_channels(SCENES[-1]), SCENES[-1]
    assert compute_psnr(adapted[0](degraded), clean) > compute_psnr(restorer(degraded), clean) + 2


@pytest.mark.slow
def test_adapted_weights_still_gate_clean_frames_and_other_degradations(adapted):
    assert np.array_equal(adapted[0](SCENES[-1]), SCENES[-1])
    noisy = add_noise(SCENES[-1])
    assert compute_psnr(adapted[0](noisy), SCENES[-1]) > compute_psnr(noisy, SCENES[-1]) + 4


@pytest.mark.slow
def test_adapted_weights_work_with_restore_stream_and_families(adapted, run_fdd):
    restorer, directory = adapted
    weights = directory / "camera.safetensors"
    assert run_fdd("restore", directory / "frames", "-o", directory / "out", "--weights", weights)[0] == 0
    frame = mix_channels(SCENES[0])
    assert np.array_equal(load_image(directory / "out/00.png"), restorer(frame))
    assert compute_psnr(next(restorer.stream([frame])), restorer(frame)) > 50
    (steps,) = restorer.restore(frame).plans
    assert np.array_equal(Restorer(weights=weights, families=[*dict(steps)])(frame), restorer(frame))
    assert load_image(directory / "camera.before-after.jpg").shape[0] == 720


def test_adapt_fits_copies_and_leaves_the_pretrained_experts_unchanged(two_step_weights):
    weights, pretrained = (load_weights(FastNetwork, path) for path in (two_step_weights, None))
    assert weights.config.copies
    assert weights.config.gate.cameras == (tuple(name for name, _ in weights.config.copies),)
    state = weights.state_dict()
    assert all(torch.equal(state[name], tensor) for name, tensor in pretrained.state_dict().items())


def test_adapt_does_not_modify_the_model(two_step_weights, model):
    assert model.training
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert model[1].num_batches_tracked == 1


def test_adapt_writes_the_initial_weights_for_clean_frames(run_fdd, tmp_path, source):
    status, output = run_fdd("adapt", save_frames(tmp_path / "in", SCENES), "--model", source, "-o", tmp_path / "out")
    assert status == 0
    assert "they seem clean" in output
    assert "Wrote the starting weights" in output
    written, pretrained = (load_weights(FastNetwork, path).state_dict() for path in (tmp_path / "out", None))
    assert all(torch.equal(written[name], pretrained[name]) for name in written | pretrained)


def test_find_groups_separates_day_and_night_frames(tmp_path, model):
    directory = save_frames(tmp_path, [scene // 8 if index % 2 else scene for index, scene in enumerate(SCENES)])
    frames = CameraFrames(sorted(directory.iterdir()), torch.device("cpu"))
    criterion = StatisticsCriterion(model.eval(), model, frames.crop_frame(0)[0], None)
    plans = {tuple(indices): steps for indices, steps, *_ in find_groups(load_weights(FastNetwork), frames, criterion)}
    model.train()
    assert plans[tuple(range(0, 14, 2))] == ()
    assert "light" in plans[tuple(range(1, 14, 2))]


def test_model_without_batch_normalization_requires_clean_images(tmp_path):
    model = build_network(lambda width: nn.GroupNorm(2, width))
    with pytest.raises(SettingError, match="--clean"):
        fdd.adapt(save_frames(tmp_path, map(mix_channels, SCENES[:2])), model)


@pytest.mark.slow
def test_model_without_batch_normalization_uses_clean_images_as_reference(tmp_path):
    model = build_network(lambda width: nn.GroupNorm(2, width))
    frames, clean = (
        save_frames(tmp_path / "in", map(mix_channels, SCENES[:6])),
        save_frames(tmp_path / "clean", SCENES[6:12]),
    )
    restorer = fdd.adapt(frames, model, clean=clean, steps=90)
    assert (
        compute_psnr(restorer(mix_channels(SCENES[-1])), SCENES[-1])
        > compute_psnr(mix_channels(SCENES[-1]), SCENES[-1]) + 1
    )


@pytest.mark.slow
def test_adapt_uses_a_proxy_model_for_an_onnx_file(run_fdd, hub, shared, tmp_path):
    frames = save_frames(tmp_path / "in", [scene[:48, :48] // 8 for scene in SCENES[:3]])
    options = ("--model", shared / "judges/camvid_segmentation.onnx", "--steps", 2, "-o", tmp_path / "out")
    name = hub("timm/resnet50.a1_in1k")
    status, output = run_fdd("adapt", frames, *options)
    assert status == 0
    assert f"{name} is the proxy model" in output
    assert "light" in output


def test_adapt_resumes_an_interrupted_run_and_protects_a_finished_one(run_fdd, tmp_path, source, monkeypatch):
    def interrupt_training(*arguments):
        yield from islice(loop.train_network(*arguments), 2)
        raise KeyboardInterrupt

    frames = save_frames(tmp_path / "in", map(mix_channels, SCENES[:3]))
    command = ("adapt", frames, "--model", source, "--steps", 4, "-o", frames / "camera.safetensors")
    monkeypatch.setattr("fdd.jobs.adapt.CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "train_network", interrupt_training)
        assert run_fdd(*command)[0] != 0
    assert "other settings (seed)" in run_fdd(*command, "--seed", 1)[1]
    status, output = run_fdd(*command)
    assert (status, "step 2," in output, "step 3," in output) == (0, False, True)
    assert "--overwrite" in run_fdd(*command)[1]
    assert "Analyzing 3 frames" in run_fdd(*command, "--overwrite")[1]  # the comparison grid is not read as a frame
    assert not list(frames.glob(".*"))


@pytest.mark.parametrize(
    ("frame_count", "options", "expected_message"),
    [
        (0, (), "no images"),
        (1, (), "at least 2 are required"),
        (2, ("--minutes", 0), "budget"),
        (2, ("--clean", "no"), "no such directory"),
    ],
)
def test_adapt_reports_invalid_input(run_fdd, tmp_path, source, frame_count, options, expected_message):
    (tmp_path / "in").mkdir()
    directory = save_frames(tmp_path / "in", SCENES[:frame_count])
    status, output = run_fdd("adapt", directory, "--model", source, "-o", tmp_path / "out", *options)
    assert status == 1
    assert expected_message in output


@pytest.mark.parametrize("input_path", ["in/00.png", "clean/00.png", "start", "model.py"])
def test_adapt_never_overwrites_an_input(run_fdd, tmp_path, source, input_path):
    frames, clean = (save_frames(tmp_path / name, SCENES[:2]) for name in ("in", "clean"))
    (tmp_path / "start").write_bytes((PRETRAINED_DIRECTORY / "fast.safetensors").read_bytes())
    options = ("--model", source, "--clean", clean, "--weights", tmp_path / "start", "--overwrite")
    assert "is an input" in run_fdd("adapt", frames, "-o", tmp_path / input_path, *options)[1]


def test_large_frame_is_cropped_and_not_resized(tmp_path):
    stripes = np.tile(np.array([0, 255], np.uint8), (1200, 1000))
    crop, _ = CameraFrames([save_image(tmp_path / "0.png", stripes)], torch.device("cpu")).crop_frame(0, Rng("0"))
    assert crop.shape[-2:].numel() == pytest.approx(WINDOW_PIXELS, rel=0.01)
    assert crop.unique().tolist() == [0, 1]


@pytest.mark.slow
def test_tune_learns_from_pairs(run_fdd, tmp_path, source):
    save_frames(tmp_path / "pairs/degraded", map(mix_channels, SCENES[:6]))
    save_frames(tmp_path / "pairs/clean", SCENES[:6])
    status, output = run_fdd("tune", tmp_path / "pairs", "--model", source, "--steps", 80, "-o", tmp_path / "out")
    assert (status, "Wrote the tuned weights" in output) == (0, True)
    restorer, clean = Restorer(weights=tmp_path / "out"), SCENES[-1]
    assert compute_psnr(restorer(mix_channels(clean)), clean) > compute_psnr(mix_channels(clean), clean) + 4
    assert np.array_equal(restorer(clean), clean)


def test_tune_suggests_adapt_for_degraded_images(run_fdd, tmp_path, source):
    command = ("tune", save_frames(tmp_path / "in", map(add_noise, SCENES[:3])), "--model", source, "--steps", 1)
    status, output = run_fdd(*command, "-o", tmp_path / "out")
    assert (status, "`fdd adapt`" in output, (tmp_path / "out").exists()) == (1, True, False)
    assert run_fdd(*command, "-o", tmp_path / "out", "--crop", 32, "--force")[0] == 0


@pytest.mark.slow
def test_exported_gate_recognizes_the_camera(adapted):
    network = load_weights(FastNetwork, adapted[1] / "camera.safetensors")
    session = open_session(trace_plan(network, DEFAULT_THRESHOLD, SCENES[0].shape[:2]))
    for image in stack_images(SCENES[-1], mix_channels(SCENES[-1])).split(1):
        _, *strengths = session.run(None, {session.get_inputs()[0].name: image.numpy()})
        assert np.concatenate(strengths).tolist() == make_plan(network, image, DEFAULT_THRESHOLD).strengths[0].tolist()
    assert any(strengths)
