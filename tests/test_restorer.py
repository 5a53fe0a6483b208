import importlib
import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from conftest import add_noise, compute_psnr, make_camera_pair, stack_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torch.utils.data import DataLoader

import fdd
from fdd import Restorer
from fdd.diffusion.presets import PRESETS
from fdd.diffusion.yfpn import YFPN
from fdd.errors import ImageError, SettingError, WeightsError
from fdd.fast.network import FastConfig, FastNetwork
from fdd.fast.pipeline import apply_expert
from fdd.ops import similarity
from fdd.runtime.weights import PRETRAINED_DIRECTORY, load_weights, save_weights

FAMILIES = [family.name for family in FastConfig().families]
PUBLIC_API_MODULES = {
    "fdd.backend": ["Analysis", "Restoration", "Treatment"],
    "fdd.diffusion.prior": ["Prior"],
    "fdd.diffusion.sampling": ["Guide", "Step"],
    "fdd.errors": ["FddError", "ImageError"],
    "fdd.restorer": ["FrameResult", "FrameStream", "Restorer", "Settings"],
    "fdd.evaluation.benchmark": ["Benchmark"],
    "fdd.evaluation.run": ["evaluate"],
    "fdd.jobs.adapt": ["adapt"],
}


def make_restorer(method, **options):
    """Build a `Restorer` that takes only two steps if `method` is a diffusion method."""
    return Restorer(method, steps=0 if method == "fast" else 2, **options)


def apply_box_blur(pixels):
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.BoxBlur(4)))


def compress_jpeg(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=6)
    return np.asarray(Image.open(file))


def reduce_contrast(pixels):
    return (110 + pixels * 0.12).astype(np.uint8)


@pytest.mark.parametrize(
    ("degrade", "family", "min_gain"),
    [(add_noise, "noise", 8), (reduce_contrast, "light", 3), (compress_jpeg, "digital", 0.3)],
)
def test_degradation_is_classified_and_restored(restorer, clean_image, degrade, family, min_gain):
    degraded = degrade(clean_image)
    assert restorer.restore(degraded).families == [family]
    assert restorer.damage(degraded) > restorer.threshold > restorer.damage(clean_image)
    assert compute_psnr(restorer(degraded), clean_image) > compute_psnr(degraded, clean_image) + min_gain


def test_faint_camera_noise_is_removed_and_a_soft_clean_image_is_unchanged(restorer, clean_image):
    clean, grainy = make_camera_pair(clean_image)
    assert restorer.restore(grainy).families == ["grain"]
    assert np.array_equal(restorer(clean), clean)
    assert compute_psnr(restorer(grainy), clean) > compute_psnr(grainy, clean) + 2


def test_dark_image_with_a_highlight_is_brightened(restorer, clean_image):
    dark = clean_image // 8
    dark[40:43, 100:103] = 255
    assert compute_psnr(restorer(dark), clean_image) > compute_psnr(dark, clean_image) + 5


@pytest.mark.parametrize("overlay", ["timestamp", "lamp", "letterbox"])
def test_dark_image_with_an_overlay_is_brightened(restorer, clean_image, overlay):
    dark = Image.fromarray(clean_image // 8)
    if overlay == "timestamp":
        ImageDraw.Draw(dark).text((4, 2), "2026-03-14 02:17:45", "white", font_size=14)
    elif overlay == "lamp":
        ImageDraw.Draw(dark).circle((180, 12), 10, (255, 244, 214))
    border_height = 36 if overlay == "letterbox" else 0
    restored = np.asarray(restorer(ImageOps.expand(dark, (0, border_height), (114,) * 3)))
    assert (restored[:border_height] == 114).all()
    input_psnr = compute_psnr(clean_image[30:] // 8, clean_image[30:])
    assert compute_psnr(restored[border_height + 30 : border_height + 150], clean_image[30:]) > input_psnr + 7


@pytest.mark.parametrize("std", [0, 0.008, 0.016])
def test_restoring_a_white_page_does_not_lower_its_psnr(restorer, std):
    page = Image.new("RGB", (320, 400), (250,) * 3)
    for row in range(20, 380, 24):
        ImageDraw.Draw(page).text((20, row), f"Item {row} on this invoice costs 12.50", (20,) * 3, font_size=16)
    scan = add_noise(np.asarray(page), std)
    assert compute_psnr(restorer(scan), np.asarray(page)) >= compute_psnr(scan, np.asarray(page))


def test_combined_degradations_get_a_plan_with_several_experts(restorer, clean_image):
    degraded = add_noise((70 + 0.3 * clean_image).astype(np.uint8), 0.05)
    assert [step.family for step in restorer.restore(degraded).plans[0]] == ["noise", "light"]
    single_expert_psnr = max(
        compute_psnr(Restorer(families=family)(degraded), clean_image) for family in ("noise", "light")
    )
    assert compute_psnr(restorer(degraded), clean_image) > single_expert_psnr


def test_gaussian_blur_is_reduced_although_absent_from_training(restorer, clean_image):
    blurry = np.asarray(Image.fromarray(clean_image).filter(ImageFilter.GaussianBlur(4)))
    assert compute_psnr(restorer(blurry), clean_image) > compute_psnr(blurry, clean_image) + 0.5


def test_families_run_in_order_on_every_image_without_the_gate(clean_image):
    image = stack_images(clean_image)
    result = Restorer(families=["light", "noise"]).restore(image)
    assert result.plans == [(("light", 1), ("noise", 1))]
    assert (result.families, result.damage, result.repaired.tolist()) == (["light"], None, [True])
    assert torch.equal(result.images.cpu(), Restorer(families=["noise"])(Restorer(families="light")(image)))
    assert torch.equal(next(Restorer(families=["light", "noise"]).stream([image])), result.images.cpu())


@pytest.mark.parametrize("method", ["none", "paper"])
def test_ungated_method_loads_the_gate_only_for_analysis(method, restorer, noisy_image):
    other = Restorer(method)
    assert not any(isinstance(module, FastNetwork) for module in other.modules())
    assert other.damage(noisy_image) == restorer.damage(noisy_image)


def test_state_dict_round_trips_through_safetensors(restorer, tmp_path, noisy_image):
    safetensors.torch.save_file(torch.nn.Sequential(restorer).state_dict(), tmp_path / "state")
    pipeline = torch.nn.Sequential(Restorer(device=restorer.device))
    for parameter in pipeline.parameters():
        parameter.zero_()
    pipeline.load_state_dict(safetensors.torch.load_file(tmp_path / "state"))
    assert np.array_equal(pipeline(noisy_image), restorer(noisy_image))


@pytest.mark.parametrize(
    "options", [{"threshold": 0}, {"families": FAMILIES}, *({"method": name, "steps": 2} for name in PRESETS)]
)
def test_result_is_independent_of_the_default_dtype(options, noisy_image):
    def restore_image_and_frame():
        restorer = Restorer(**options)
        return restorer(noisy_image[:40, :56]), next(restorer.stream([noisy_image[:40, :56]]))

    expected = restore_image_and_frame()
    torch.set_default_dtype(torch.float64)
    try:
        actual = restore_image_and_frame()
    finally:
        torch.set_default_dtype(torch.float32)
    assert np.array_equal(actual, expected)


def test_package_exports_exactly_the_public_api():
    assert sorted(fdd.__all__) == sorted(name for names in PUBLIC_API_MODULES.values() for name in names)
    for module_name, names in PUBLIC_API_MODULES.items():
        for name in names:
            assert getattr(fdd, name) is getattr(importlib.import_module(module_name), name)
    with pytest.raises(AttributeError, match="no attribute 'Backend'"):
        _ = fdd.Backend


def test_degradation_score_increases_with_noise(restorer, clean_image):
    scores = restorer.damage(stack_images(*(add_noise(clean_image, std) for std in (0, 0.06, 0.15, 0.4))))
    assert scores.tolist() == sorted(scores.tolist())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_clean_image_is_returned_bit_for_bit_in_a_mixed_batch(restorer, clean_image, noisy_image, dtype):
    batch = (stack_images(clean_image, noisy_image).double() * 0.999).to(dtype)
    before, restored = batch.clone(), restorer(batch)
    assert restored.dtype == dtype
    assert torch.equal(restored[0], batch[0])
    assert not torch.equal(restored[1], batch[1])
    assert torch.equal(batch, before)


def test_every_input_type_is_returned_as_that_type_with_equal_pixels(restorer, noisy_image):
    array, pillow_image = restorer(noisy_image), restorer(Image.fromarray(noisy_image))
    float_tensor, uint8_tensor = (
        restorer(stack_images(noisy_image)[0]),
        restorer(torch.tensor(noisy_image).permute(2, 0, 1)),
    )
    assert (array.dtype, pillow_image.mode, uint8_tensor.dtype) == (np.uint8, "RGB", torch.uint8)
    for other in (pillow_image, (255 * float_tensor).round().permute(1, 2, 0), uint8_tensor.permute(1, 2, 0)):
        assert np.array_equal(other, array)
    assert np.array_equal(restorer(noisy_image[..., ::-1]), restorer(noisy_image[..., ::-1].copy()))


@pytest.mark.parametrize(
    ("mode", "expected_mode"), [("L", "L"), ("LA", "LA"), ("RGBA", "RGBA"), ("P", "RGB"), ("CMYK", "RGB")]
)
def test_pillow_mode_is_preserved_or_converted_to_rgb(restorer, noisy_image, mode, expected_mode):
    image = Image.fromarray(noisy_image).convert(mode)
    restored = restorer(image)
    assert (restored.mode, restored.size) == (expected_mode, image.size)


@pytest.mark.parametrize("method", ["fast", *PRESETS])
@pytest.mark.parametrize("size", [(32, 32), pytest.param((150, 225), marks=pytest.mark.slow)])
def test_result_is_independent_of_the_batch(method, size, clean_image, device):
    crop = clean_image[: size[0], : size[1]]
    batch = stack_images(add_noise(crop), crop, apply_box_blur(crop), add_noise(crop, 0.3), reduce_contrast(crop))
    restorer = make_restorer(method, threshold=0 if method == "fast" else None, device=device)
    batch_result = restorer(batch)
    assert torch.equal(restorer(batch.flip(0)).flip(0), batch_result)
    for image, expected in zip(batch[::2], batch_result[::2], strict=True):
        assert torch.equal(restorer(image), expected)


@given(st.integers(1, 130), st.integers(1, 130), st.sampled_from(FAMILIES), st.sampled_from([0, 0.5, 1, None]))
def test_every_expert_accepts_any_size_and_constant_images(restorer, height, width, family, gray_level):
    image = (
        torch.rand(1, 3, height, width) if gray_level is None else torch.full((1, 3, height, width), float(gray_level))
    )
    image = image.to(restorer.device)
    restored = apply_expert(restorer.backend.network.get_expert(family), image, restorer.damage(image))
    assert restored.shape == image.shape
    assert 0 <= restored.min() <= restored.max() <= 1


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from(list(PRESETS)))
def test_every_diffusion_method_accepts_any_size(height, width, method):
    restored = Restorer(method, steps=2)(torch.rand(3, height, width))
    assert restored.shape == (3, height, width)
    assert restored.isfinite().all()


@pytest.mark.parametrize(
    "family", ["noise", *(pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES if name != "noise")]
)
def test_tiled_expert_matches_untiled_expert(restorer, clean_image, family):
    pixels = add_noise(np.asarray(Image.fromarray(clean_image).resize((720, 400))), 0.03)
    image = stack_images(pixels).to(restorer.device)
    expert = restorer.backend.network.get_expert(family)
    strength = image.new_ones(1)
    tiled = apply_expert(expert, image, strength, tile_size=256)
    assert similarity.compute_psnr(tiled, apply_expert(expert, image, strength)) > 45


@pytest.mark.parametrize("method", ["fast", "paper"])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_result_is_independent_of_grad_autocast_and_training_modes(method, context, noisy_image):
    expected = make_restorer(method, device="cpu")(stack_images(noisy_image))
    with context():
        pipeline = torch.nn.Sequential(make_restorer(method, device="cpu"), torch.nn.Identity()).train()
        assert torch.equal(pipeline(stack_images(noisy_image)), expected)


def test_diffusion_noise_depends_only_on_the_seed(noisy_image):
    state = torch.get_rng_state()
    first, repeated, other = (Restorer("dda", steps=3, seed=seed)(noisy_image) for seed in (1, 1, 2))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_threshold_controls_the_gate_of_any_method(clean_image, noisy_image):
    assert np.array_equal(Restorer(threshold=1)(noisy_image), noisy_image)
    assert not np.array_equal(Restorer(threshold=0)(clean_image), clean_image)
    result = Restorer("dda", steps=2, threshold=0.45).restore(stack_images(clean_image, noisy_image))
    assert result.repaired.tolist() == [False, True]
    assert np.array_equal(Restorer("none")(noisy_image), noisy_image)


def test_custom_prior_and_guide_are_accepted_as_objects(clean_image):
    class IdentityGuide:
        needs_gradient = False

        def __init__(self, image):
            self.image = image

        def __call__(self, step):
            return step.proposal + step.clean_share * (self.image - step.clean)

    restorer = Restorer("dda", prior=lambda noisy, _: 0 * noisy, guide=IdentityGuide)
    assert np.array_equal(restorer(clean_image), clean_image)


def test_empty_batch_returns_an_empty_batch(restorer):
    assert restorer(torch.empty(0, 3, 8, 8)).shape == (0, 3, 8, 8)


@pytest.mark.parametrize(
    ("image", "expected_message"),
    [
        (torch.full((3, 8, 8), float("nan")), "NaN"),
        (torch.full((3, 8, 8), 255.0), "divide it by 255"),
        (torch.linspace(-2.1, 2.6, 192).view(3, 8, 8), "normali[sz]ed"),
        (torch.linspace(-1, 1, 192).view(3, 8, 8), "normali[sz]ed"),
        (torch.zeros(8, 8, 3), "permute"),
        (torch.zeros(1, 3, 0, 8), "empty"),
        (torch.zeros(3, 8, 8, dtype=torch.int64), "uint8"),
        (np.zeros((3, 8, 8), np.uint8), "RGB order"),
        ("photo.png", "Image.open"),
    ],
)
def test_invalid_image_raises_image_error_with_a_remedy(restorer, image, expected_message):
    with pytest.raises(ImageError, match=expected_message):
        restorer(image)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"method": "best"}, "choose from fast"),
        ({"steps": -1}, "0 to 100"),
        ({"method": "paper", "steps": 0}, "at least one"),
        ({"steps": 1}, "use method='paper'"),
        ({"families": ["fog"]}, "unknown family 'fog'; choose from noise"),
        ({"families": ["light"], "threshold": 0.5}, "threshold=None, got method='fast' and threshold=0.5"),
        ({"families": ["light"], "method": "paper"}, "requires method='fast' and threshold=None, got method='paper'"),
        ({"threshold": 40}, "threshold"),
        ({"prior": "google/ddpm-cifar10-32"}, "takes no prior"),
        ({"method": "dda", "filters": "mine.safetensors"}, "filters requires method='paper'"),
        ({"method": "paper", "filters": "mine.safetensors", "guide": object}, "guide=None"),
        ({"method": "diffpure", "guidance": 1}, "guidance cannot be combined"),
        ({"method": "dda", "guidance": 1, "guide": object}, "guidance cannot be combined"),
        ({"method": "ilvr", "guidance": 2}, "from 0 to 1, got 2"),
        ({"method": "dda", "guidance": -1}, "from 0 to 1000, got -1"),
        ({"seed": -1}, "seed must be"),
        ({"method": "paper", "weights": "mine.safetensors"}, "weights requires method='fast'"),
        ({"device": "abacus"}, "not available"),
    ],
)
def test_invalid_options_raise_setting_error(options, expected_message):
    with pytest.raises(SettingError, match=expected_message):
        Restorer(**options)


def test_invalid_weights_file_raises_weights_error(tmp_path):
    newer_header = {"fdd": json.dumps({"version": 99, "kind": "fast", "config": {}})}
    files = {
        "corrupt": (PRETRAINED_DIRECTORY / "fast.safetensors").read_bytes()[:100_000],
        "not written by fdd": safetensors.torch.save({"weight": torch.ones(1)}),
        "newer fdd": safetensors.torch.save({"weight": torch.ones(1)}, newer_header),
        "contains 'prior' weights": (PRETRAINED_DIRECTORY / "prior.safetensors").read_bytes(),
    }
    for expected_message, content in files.items():
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(WeightsError, match=expected_message):
            Restorer(weights=tmp_path / "file")
    with pytest.raises(WeightsError, match="no such"):
        Restorer(weights=tmp_path / "absent")


@pytest.mark.parametrize("network_type", [FastNetwork, YFPN])
def test_weights_file_round_trips_config_and_tensors(network_type, tmp_path):
    network = load_weights(network_type)
    save_weights(network, tmp_path / "copy.safetensors")
    copy = load_weights(network_type, tmp_path / "copy.safetensors")
    assert copy.config == network.config
    torch.testing.assert_close(copy.state_dict(), network.state_dict(), atol=0, rtol=0)


def test_pretrained_weights_fit_in_25_megabytes():
    assert sum(path.stat().st_size for path in PRETRAINED_DIRECTORY.glob("*.safetensors")) <= 25_000_000


@pytest.mark.parametrize("method", ["fast", "paper"])
def test_restorer_is_picklable_and_thread_safe(method, clean_image):
    restorer = make_restorer(method)
    images = [add_noise(clean_image, seed=seed) for seed in range(4)]
    expected = [restorer(image) for image in images]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(pickle.loads(pickle.dumps(restorer)), images)), expected)


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_restorer_runs_in_data_loader_workers(start_method, noisy_image):
    restorer = Restorer(device="cpu")
    expected = restorer(stack_images(noisy_image)[0])
    loader = DataLoader(
        stack_images(noisy_image), None, collate_fn=restorer, num_workers=1, multiprocessing_context=start_method
    )
    torch.testing.assert_close(next(iter(loader)), expected, atol=1 / 255, rtol=0)


@pytest.mark.parametrize("streamed", [False, True])
def test_out_of_memory_is_retried_with_smaller_tiles(clean_image, streamed):
    restorer, image = Restorer(steps=0), add_noise(np.tile(clean_image, (4, 3, 1)))
    expected = restorer(image)

    def raise_out_of_memory_on_large_input(module, inputs):
        if inputs[0][:, 0].numel() > 250 * 250:
            raise torch.OutOfMemoryError

    restorer.backend.network.experts["noise"].trunk.register_forward_pre_hook(raise_out_of_memory_on_large_input)
    assert compute_psnr(next(restorer.stream([image])) if streamed else restorer(image), expected) > 50


def test_casting_the_parent_model_to_half_does_not_change_the_result(noisy_image):
    pipeline, image = torch.nn.Sequential(Restorer(device="cpu")), stack_images(noisy_image).half()
    expected = pipeline(image)
    assert torch.equal(pipeline.half()(image), expected)
