"""`Restorer.analyze`, and the pretrained weights on real degradations and on clean images that resemble them."""

import numpy as np
import pytest
import torch
from conftest import add_noise, load_image, stack_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter, ImageOps
from skimage import data

from fdd.fast.conditions import CONDITIONS
from fdd.fast.gate import LIGHTING_CONDITIONS
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import prepare_gate_inputs
from fdd.ops.histograms import HISTOGRAM_FEATURE_COUNT, extract_histograms
from fdd.ops.similarity import compute_psnr
from fdd.runtime.weights import load_weights
from fdd.training.feature_loss import MOBILENET


def load_images(directory, height=None):
    images = [Image.fromarray(load_image(path)).convert("RGB") for path in sorted(directory.iterdir())]
    return [np.array(ImageOps.contain(image, (10**4, height)) if height else image) for image in images]


def add_pole(pixels):
    pixels = pixels.copy()
    width = pixels.shape[1]
    pixels[:, int(0.3 * width) : int(0.35 * width)] = 20
    return pixels


def add_mud(pixels):
    random_grid = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9), np.uint8))
    opacity = (np.array(random_grid.resize(pixels.shape[1::-1], Image.Resampling.BICUBIC)) / 255 - 0.6) * 8
    return pixels + opacity.clip(0, 0.95)[..., None] * (np.array((70, 50, 30)) - pixels)


@pytest.mark.parametrize(
    ("degrade", "condition"),
    [
        (add_noise, "noise"),
        (lambda pixels: np.array(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(4))), "defocus"),
        (lambda pixels: pixels // 10, "low_light"),
        (lambda pixels: 110 + 0.12 * pixels, "low_contrast"),
        (lambda pixels: 2.6 * pixels, "overexposure"),
        (lambda pixels: pixels * (1.2, 0.75, 1.2), "color_cast"),
        (add_mud, "lens_obstruction"),
    ],
)
def test_analyze_detects_the_condition(restorer, degrade, condition):
    clean = np.array(Image.fromarray(data.astronaut()).resize((256, 256)))
    analysis = restorer.analyze(stack_images(clean, degrade(clean).clip(0, 255).astype(np.uint8)))
    assert analysis.conditions[0] == {}
    assert next(iter(analysis.conditions[1])) == condition
    assert analysis.conditions[1][condition] == analysis.probabilities[1, CONDITIONS.index(condition)].item()
    assert analysis.damage[0] < restorer.threshold < analysis.damage[1]


@pytest.mark.parametrize(
    ("degrade", "condition"),
    [(lambda pixels: pixels * (1.2, 0.75, 1.2), "color_cast"), (lambda pixels: 2.6 * pixels, "overexposure")],
)
def test_cast_and_overexposure_are_detected_and_reduced_in_varied_scenes(restorer, shared, degrade, condition):
    clean_images = load_images(shared / "data/photos/test", 256)
    gains = []
    for clean in clean_images:
        degraded = degrade(clean).clip(0, 255).astype(np.uint8)
        if condition in restorer.analyze(degraded).conditions[0]:
            psnr = compute_psnr(stack_images(degraded, restorer(degraded)), stack_images(clean, clean))
            gains.append(psnr[1] - psnr[0])
    assert len(gains) >= 0.9 * len(clean_images)
    assert np.median(gains) > 2


def test_mud_is_detected_in_varied_scenes(restorer, shared):
    images = [add_mud(pixels).astype(np.uint8) for pixels in load_images(shared / "data/photos/test", 256)]
    assert np.mean(["lens_obstruction" in restorer.analyze(image).conditions[0] for image in images]) >= 0.8


@given(st.integers(0, 2**16), st.sampled_from([0, 0.01, 1, 3]))
def test_histograms_are_finite_and_invariant_to_the_order_of_blocks(seed, gain):
    image = (gain * torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(seed))).clamp(0, 1)
    histograms = extract_histograms(image)
    assert histograms.shape == (1, HISTOGRAM_FEATURE_COUNT)
    torch.testing.assert_close(extract_histograms(image.roll((4, 6), (2, 3))), histograms)


def test_analyze_agrees_with_restore_and_does_not_depend_on_the_batch(restorer, clean_image, noisy_image):
    batch = stack_images(clean_image, noisy_image, clean_image // 8)
    analysis = restorer.analyze(batch)
    assert torch.equal(analysis.damage, restorer.restore(batch).damage)
    assert analysis.conditions == [restorer.analyze(image).conditions[0] for image in batch]
    assert restorer.analyze(batch[:0]).probabilities.shape == (0, len(CONDITIONS))


@pytest.mark.parametrize("size", [32, 48, 96])
@pytest.mark.parametrize("load_subject", [data.astronaut, data.coffee, data.chelsea])
def test_clean_subject_on_black_background_keeps_its_exposure(restorer, load_subject, size):
    subject, canvas = ImageOps.fit(Image.fromarray(load_subject()), (size, size)), Image.new("RGB", (320, 240))
    canvas.paste(subject, (130, 90))
    restored = restorer(canvas).crop((130, 90, 130 + size, 90 + size))
    assert np.mean(restored) == pytest.approx(np.mean(subject), abs=5)


@pytest.mark.parametrize("load_texture", [data.gravel, data.grass])
@pytest.mark.parametrize("brightness", [25, 120])
def test_bare_surface_keeps_its_exposure_and_has_no_lighting_condition(restorer, load_texture, brightness):
    rows, columns = np.ogrid[-1:1:512j, -1:1:512j]
    surface = brightness * (0.9 + 0.2 * load_texture() / 255) * (1 - 0.3 * (rows**2 + columns**2))
    pixels = np.dstack([surface.round().astype(np.uint8)] * 3)
    assert "light" not in [step.family for step in restorer.restore(pixels).plans[0]]
    assert set(LIGHTING_CONDITIONS).isdisjoint(restorer.analyze(pixels).conditions[0])


@pytest.mark.parametrize("load_texture", [data.gravel, data.grass])
def test_underexposed_surface_is_not_a_bare_surface(restorer, load_texture):
    surface = np.dstack([100 + load_texture() // 4] * 3)
    gate = restorer.backend.network.gate
    features = gate.extract_features(*prepare_gate_inputs(gate, stack_images(surface, surface // 12)))
    lit_logit, dark_logit = gate.detectors(features).bare_surface
    assert dark_logit < 0 < lit_logit


@pytest.mark.slow
def test_real_fog_is_restored_with_and_without_an_occluding_pole(restorer, shared):
    def has_light_step(pixels):
        return "light" in dict(restorer.restore(pixels).plans[0])

    images = load_images(shared / "data/real/fog/images", 240)
    restored = [image for image in images if has_light_step(image)]
    assert len(restored) >= 0.75 * len(images)
    assert sum(has_light_step(add_pole(image)) for image in restored) >= 0.8 * len(restored)


@pytest.mark.slow
def test_real_low_light_is_detected_inside_a_letterbox(restorer, shared):
    for pixels in load_images(shared / "data/real/low_light/degraded"):
        padded = np.pad(pixels, ((80, 80), (0, 0), (0, 0)), constant_values=114)
        assert restorer.restore(padded).damage > 0.5


@pytest.mark.slow
def test_real_low_light_is_detected(restorer, shared):
    images = load_images(shared / "data/real/low_light/degraded")
    assert all("low_light" in restorer.analyze(image).conditions[0] for image in images)


@pytest.mark.slow
@torch.no_grad()
def test_backbone_matches_timm_mobilenet(hub):
    import timm

    backbone, images = load_weights(FastNetwork).gate.scene.backbone, torch.randn(1, 3, 64, 64)
    model = timm.create_model(hub(f"timm/{MOBILENET}").removeprefix("timm/"), pretrained=True).eval()
    expected = model.blocks[5][0](model.blocks[:5](model.bn1(model.conv_stem(images))))
    assert (backbone(images)[-1] - expected).norm() < 0.02 * expected.norm()  # the stored weights are float16
