import json

import numpy as np
import pytest
import torch
from conftest import stack_images
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from hypothesis import given
from hypothesis import strategies as st

from fdd import Restorer
from fdd.diffusion.adm import build_adm_unet
from fdd.diffusion.fixed_filters import apply_hann_low_pass, apply_resize_low_pass
from fdd.diffusion.guides import BandGradient, BandSwap, Unguided
from fdd.diffusion.noise import generate_white_noise
from fdd.diffusion.prior import DiffusersNoisePredictor, Prior
from fdd.diffusion.sampling import run_reverse_step, sample_images
from fdd.diffusion.schedule import Level, make_linear_alpha_bars, make_respaced_levels
from fdd.diffusion.small import DATA_STD, SmallPrior, SmallPriorConfig
from fdd.diffusion.sources import load_prior
from fdd.errors import PriorError, SettingError
from fdd.ops.similarity import compute_psnr
from fdd.runtime.weights import save_weights

ALPHA_BARS = make_linear_alpha_bars()


def make_gaussian_prior(std):
    """Return the exact noise predictor for pixels drawn from N(0, std²)."""

    def predict(noisy, timestep):
        alpha_bar = ALPHA_BARS[timestep][:, None, None, None]
        return noisy * (1 - alpha_bar).sqrt() / (alpha_bar * std**2 + 1 - alpha_bar)

    return predict


def run_sampler(guide, image, steps):
    levels = make_respaced_levels(ALPHA_BARS, steps, image)
    return (
        2 * sample_images(make_gaussian_prior(0.25), guide, (image + 1) / 2, levels, generate_white_noise(0, image)) - 1
    )


def make_tiny_unet(**options):
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    return UNet2DModel(16, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4, **blocks, **options)


def test_dda_steps_match_the_reference_implementation(shared):
    reference = {name: torch.tensor(array) for name, array in np.load(shared / "reference/dda_steps.npz").items()}
    prior, image = load_prior(shared / "reference/adm_tiny.pt"), reference["image"][None]
    levels = make_respaced_levels(prior.alpha_bars, 100, image)
    assert [int(level.timestep) for level in reversed(levels)] == reference["timesteps"].tolist()
    level_pairs = {
        int(level.timestep): (level, next_level) for level, next_level in zip(levels, [*levels[1:], None], strict=True)
    }
    # DDA's weight of 6 is for this 32x48 image, and the weight of BandGradient is for 256x256.
    guide = BandGradient(image, [apply_resize_low_pass], 6 * 256 / (32 * 48) ** 0.5)
    assert len(reference["t"]) == 5
    for index, timestep in enumerate(reference["t"]):
        noisy, noise, output, expected = (
            reference[name][index][None] for name in ("x_t", "noise", "network_output", "x_next")
        )
        torch.testing.assert_close(prior(noisy, timestep[None]), output, atol=1e-4, rtol=0)
        result = run_reverse_step(prior, guide, noisy, *level_pairs[int(timestep)], iter([noise]))
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)


def test_every_key_and_shape_of_the_real_adm_checkpoint_is_used(shared):
    shapes = json.loads((shared / "reference/adm_256_uncond_shapes.json").read_text())
    state = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    assert sum(parameter.numel() for parameter in build_adm_unet(state).parameters()) == 552_814_086
    with pytest.raises(RuntimeError, match="Missing"):
        build_adm_unet({key: value for key, value in state.items() if key != "middle_block.1.norm.bias"})


def test_unguided_step_matches_diffusers():
    scheduler, noisy = DDPMScheduler(), torch.randn(1, 3, 8, 8)
    scheduler.set_timesteps(timesteps=[494, 484])
    level, next_level = make_respaced_levels(ALPHA_BARS, 50, noisy)[:2]
    predict = make_gaussian_prior(0.5)
    generator = torch.Generator().manual_seed(3)
    expected = scheduler.step(predict(noisy, level.timestep), 494, noisy, generator).prev_sample
    actual = run_reverse_step(predict, Unguided(), noisy, level, next_level, generate_white_noise(3, noisy))
    torch.testing.assert_close(actual, expected)


def test_unguided_sampling_draws_from_the_prior():
    result = run_sampler(Unguided(), torch.full((1, 3, 64, 64), 0.8), steps=100)
    assert result.mean() == pytest.approx(0, abs=0.01)
    assert result.std() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(("guide", "weight"), [(BandSwap, 1), (BandGradient, 20)])
def test_guide_constrains_only_its_band(guide, weight):
    image = apply_hann_low_pass(torch.randn(1, 3, 32, 32), 0.04) * 3
    result = run_sampler(
        guide(image, [apply_hann_low_pass] if guide is BandGradient else apply_hann_low_pass, weight), image, 50
    )
    unguided = run_sampler(Unguided(), image, 50)
    assert apply_hann_low_pass(result - image).std() < apply_hann_low_pass(unguided - image).std() / 3
    assert (result - apply_hann_low_pass(result)).std() > 0.15


def test_guidance_strength_is_independent_of_image_size():
    images = [torch.full((1, 3, size, size), 0.5) for size in (16, 96)]
    small, large = (run_sampler(BandGradient(image, [apply_hann_low_pass], 12), image, 50).mean() for image in images)
    assert 0.1 < large < 0.45
    assert abs(small - large) < 0.03


def test_tiled_prior_matches_untiled_values_and_gradients():
    def predict_fixed_size(noisy, timestep):
        assert noisy.shape[-2:] == (64, 64)
        return make_gaussian_prior(0.5)(noisy, timestep).tanh()

    noisy, timestep = torch.randn(2, 3, 150, 201, requires_grad=True), torch.tensor([100, 700])
    tiled = Prior(predict_fixed_size, tile=(64, 64), multiple=64)(noisy, timestep)
    untiled = make_gaussian_prior(0.5)(noisy, timestep).tanh()
    torch.testing.assert_close(tiled, untiled)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), noisy) for output in (tiled, untiled)))


@pytest.mark.parametrize("prediction_type", ["epsilon", "sample", "v_prediction"])
def test_clean_estimate_matches_diffusers_for_every_prediction_type(prediction_type):
    unet, noisy = make_tiny_unet(), torch.randn(1, 3, 16, 16)
    level = make_respaced_levels(ALPHA_BARS, 31, noisy)[0]
    actual = level.remove_noise(
        noisy, DiffusersNoisePredictor(unet, ALPHA_BARS, prediction_type)(noisy, level.timestep)
    )
    expected = DDPMScheduler(prediction_type=prediction_type, clip_sample=False).step(
        unet(noisy, 303).sample, 303, noisy
    )
    torch.testing.assert_close(actual, expected.pred_original_sample, atol=1e-4, rtol=0)


def test_diffusers_directory_loads_its_schedule_and_accepts_any_size(tmp_path):
    scheduler = DDPMScheduler(500, beta_schedule="squaredcos_cap_v2")
    DDPMPipeline(make_tiny_unet(), scheduler).save_pretrained(tmp_path)
    torch.testing.assert_close(load_prior(tmp_path).alpha_bars, scheduler.alphas_cumprod)
    assert Restorer("dda", prior=tmp_path, steps=2)(torch.rand(3, 9, 41)).shape == (3, 9, 41)


@pytest.mark.parametrize(
    ("file", "change", "expected_message"),
    [
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "latent"),
        ("model_index.json", {"text_encoder": ["transformers", "T5EncoderModel"]}, "conditional"),
        ("unet/config.json", {"num_class_embeds": 10}, "conditional"),
        ("unet/config.json", {"in_channels": 4}, "4 channels"),
        ("unet/config.json", {"_class_name": "UNet1DModel"}, "no diffusers UNet2DModel"),
    ],
)
def test_unsupported_diffusers_model_raises_prior_error(tmp_path, file, change, expected_message):
    DDPMPipeline(make_tiny_unet(), DDPMScheduler()).save_pretrained(tmp_path)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    with pytest.raises(PriorError, match=expected_message):
        load_prior(tmp_path)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ({"weight": torch.ones(1)}, "not an ADM checkpoint"),
        ({"input_blocks.0.0.weight": torch.ones(1), "label_emb.weight": torch.ones(1)}, "conditional"),
        ({"input_blocks.0.0.weight": torch.ones(1)}, "does not have the architecture"),
        (torch.nn.ReLU(), "plain tensors"),
    ],
)
def test_unsupported_checkpoint_raises_prior_error(tmp_path, content, expected_message):
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(PriorError, match=expected_message):
        load_prior(tmp_path / "model.pt")


@pytest.mark.parametrize("margin", [1, 1.25])
def test_untrained_prior_is_the_wiener_filter_for_its_noise_margin(margin):
    noisy, level = torch.randn(3, 3, 8, 8), Level.from_timesteps(ALPHA_BARS, torch.tensor([0, 100, 494]))
    clean = level.remove_noise(noisy, SmallPrior(SmallPriorConfig((8, 8), margin=margin))(noisy, level.timestep))
    wiener_gain = DATA_STD**2 / (DATA_STD**2 + margin**2 * (1 / level.alpha_bar - 1))
    torch.testing.assert_close(clean, wiener_gain * noisy / level.alpha_bar.sqrt())


@pytest.mark.parametrize(("margin", "weight"), [(1, 3), (1.25, 16)])
def test_default_guidance_weight_depends_on_the_prior_margin(tmp_path, margin, weight):
    save_weights(SmallPrior(SmallPriorConfig((8, 8), margin=margin)), path := tmp_path / "prior.safetensors")
    image = torch.rand(1, 3, 16, 16)
    default, explicit, other = (
        Restorer("dda", prior=path, steps=3, guidance=guidance)(image) for guidance in (None, weight, 8)
    )
    assert torch.equal(default, explicit)
    assert not torch.equal(default, other)


@pytest.mark.slow
def test_hub_prior_denoises_cifar(shared, hub):
    clean = stack_images(*np.load(shared / "data/cifar10_test_100.npy")[:4])
    noisy = (clean + 0.1 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)
    restored = Restorer("paper", prior=hub("google/ddpm-cifar10-32"), steps=20)(noisy)
    assert (compute_psnr(restored, clean) - compute_psnr(noisy, clean)).mean() >= 2


@given(st.integers(1, 100), st.integers(1, 120))
def test_strided_schedule_starts_at_the_same_level_and_spans_every_step(steps, stride):
    full, strided = (make_respaced_levels(ALPHA_BARS, steps, torch.zeros(1, 3, 2, 2), value) for value in (1, stride))
    assert [level.span for level in full] == [1] * steps
    assert len(strided) == -(-steps // stride)
    assert strided[0].timestep == full[0].timestep
    assert sum(level.span for level in strided) == steps
    assert min(level.span for level in strided) >= 1


@pytest.mark.slow
def test_stride_retains_most_of_the_psnr_gain(clean_image, noisy_image):
    clean, degraded = stack_images(clean_image, noisy_image).split(1)
    full_gain, strided_gain = (
        compute_psnr(Restorer("paper", stride=value)(degraded), clean) - compute_psnr(degraded, clean)
        for value in (None, 3)
    )
    assert strided_gain > 0.9 * full_gain > 0


@pytest.mark.parametrize("method", ["paper", "fixed-both"])
def test_large_stride_does_not_overshoot_on_a_clean_image(clean_image, method):
    clean = stack_images(clean_image)
    assert compute_psnr(Restorer(method, stride=10)(clean), clean) > 28


@pytest.mark.parametrize(("method", "stride"), [("paper", 0), ("paper", 1.5), ("fast", 2)])
def test_invalid_stride_raises_setting_error(method, stride):
    with pytest.raises(SettingError, match="stride"):
        Restorer(method, stride=stride)


@pytest.mark.parametrize("band", [apply_hann_low_pass, apply_resize_low_pass])
def test_fixed_filter_cached_in_inference_mode_is_differentiable(band):
    with torch.inference_mode():
        band(torch.rand(1, 3, 23, 29))
    image = torch.rand(1, 3, 23, 29, requires_grad=True)
    assert torch.autograd.grad(band(image).sum(), image)[0].mean() > 0.8
