import io

import numpy as np
import pytest
import torch
from conftest import stack_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fdd.fast.conditions import CONDITIONS
from fdd.ops.similarity import compute_psnr
from fdd.training.degradations.catalog import CATALOG, DEGRADATION_TYPES
from fdd.training.degradations.chains import DegradationSampler
from fdd.training.degradations.codecs import apply_video_codec, simulate_jpeg
from fdd.training.degradations.light import synthesize_haze
from fdd.training.degradations.overlays import sample_overlay
from fdd.training.graphics import sample_graphics
from fdd.training.rng import Rng


@pytest.mark.parametrize("name", DEGRADATION_TYPES)
def test_degradation_is_deterministic_and_grows_with_strength(name, clean_image, device):
    degrade = DEGRADATION_TYPES[name].apply
    clean = stack_images(*[clean_image[:96, 64:160]] * 4).to(device)
    mild, repeated, severe = (
        degrade(clean, torch.full((4, 1, 1, 1), strength, device=device), Rng("0", device)).clamp(0, 1)
        for strength in (0.0, 0.0, 1.0)
    )
    assert torch.equal(mild, repeated)
    assert 45 > compute_psnr(mild, clean).mean() > compute_psnr(severe, clean).mean()


def test_left_out_types_are_never_sampled():
    sampler = DegradationSampler(("fog", "stuck_pixels"))
    rng = Rng("0")
    sampled = {sampler.sample_type(family, rng) for family in list(CATALOG) * 1000}
    assert set(DEGRADATION_TYPES) - sampled == {"fog", "stuck_pixels"}


def test_every_condition_has_a_degradation_type():
    assert {entry.condition for entry in DEGRADATION_TYPES.values()} == set(CONDITIONS)


def test_haze_target_is_independent_of_occluded_content(clean_image):
    scenes, strength = stack_images(*[clean_image] * 32), torch.ones(32, 1, 1, 1)
    (hazy, target), (swapped_hazy, swapped_target) = (
        synthesize_haze(images, strength, Rng("0")) for images in (scenes, scenes.flip(1))
    )
    is_hidden = (hazy - swapped_hazy).abs().amax(1) < 1e-3
    is_hidden &= (scenes - scenes.flip(1)).abs().amax(1) > 0.3
    assert is_hidden.float().mean() > 0.01
    assert (target - swapped_target).abs().amax(1)[is_hidden].mean() < 0.03


@pytest.mark.parametrize("quality", [8, 60])
def test_simulated_jpeg_matches_libjpeg(clean_image, quality):
    file = io.BytesIO()
    Image.fromarray(clean_image[:144, :224]).save(file, "JPEG", quality=quality)
    clean, expected = stack_images(clean_image[:144, :224], np.asarray(Image.open(file))).split(1)
    actual = simulate_jpeg(clean, torch.full((1, 1, 1, 1), float(quality)))
    assert compute_psnr(actual, expected) > compute_psnr(clean, expected) + 8


def test_grain_pair_compresses_input_and_target_alike(clean_image):
    clean = stack_images(clean_image)
    strength = torch.zeros(1, 1, 1, 1)
    pairs = [DegradationSampler().sample_pair(clean, "grain", strength, Rng(str(index))) for index in range(8)]
    compressed = [pair for pair in pairs if not torch.equal(pair.target, clean)]
    assert compressed
    assert all(compute_psnr(pair.degraded, pair.target) > compute_psnr(pair.degraded, clean) for pair in compressed)


@pytest.mark.parametrize("seed", range(8))
def test_video_codec_error_grows_with_the_quantizer(clean_image, seed):
    clean = stack_images(clean_image[:50, :70], clean_image[-50:, -70:])
    fine, coarse = (compute_psnr(apply_video_codec(clean, quantizer, Rng(str(seed))), clean) for quantizer in (20, 44))
    assert (fine > 30).all()
    assert (coarse < fine - 2).all()


@given(st.sets(st.sampled_from(list(CATALOG)), min_size=1, max_size=3), st.text(max_size=4), st.sampled_from([32, 48]))
def test_chain_output_is_quantized_to_8_bits(families, key, size):
    rng = Rng(key)
    graphics = sample_graphics(2, size, rng)
    clean = torch.lerp(graphics, *sample_overlay(graphics, rng))
    strengths = dict.fromkeys(families, rng.sample_uniform(0, 1, clean))
    degraded = 255 * DegradationSampler().apply_chain(clean, strengths, rng)
    assert degraded.shape == clean.shape
    torch.testing.assert_close(degraded, degraded.round().clamp(0, 255))


def test_training_pair_keeps_later_degradations_and_names_the_preceding_expert(clean_image):
    clean = stack_images(clean_image[:32, :32])
    strength = torch.ones(1, 1, 1, 1)
    pairs = [DegradationSampler().sample_pair(clean, "blur", strength, Rng(str(index))) for index in range(60)]
    assert {pair.preceding_expert for pair in pairs} == {None, "noise", "digital"}
    assert 5 < sum(not torch.equal(pair.target, clean) for pair in pairs) < 25
