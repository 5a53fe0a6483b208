"""Zoom blur: the ray resampling, the radial Wiener filter, and the gate's detector."""

import numpy as np
import pytest
import torch
from conftest import stack_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data

from fdd.fast.network import FastNetwork
from fdd.fast.radial_deblur import get_corrections
from fdd.ops.rays import count_ray_features, extract_ray_spectra, render_rays, sample_rays
from fdd.ops.similarity import compute_psnr
from fdd.runtime.weights import load_weights


def add_zoom_blur(pixels, zoom_factor):
    """Average 40 enlargements by Pillow, which shares no code with the training degradation."""
    image, (height, width) = Image.fromarray(pixels), pixels.shape[:2]
    margins = (1 - 1 / np.linspace(1, zoom_factor, 40)) / 2
    boxes = [(width * margin, height * margin, width * (1 - margin), height * (1 - margin)) for margin in margins]
    return np.mean([image.resize(image.size, box=box) for box in boxes], 0).round().astype(np.uint8)


@pytest.fixture(scope="module")
def deconvolution():
    return load_weights(FastNetwork).experts["distortion"].radial_deconvolution


def test_rendering_inverts_the_sampling_of_a_smooth_image():
    image = torch.nn.functional.interpolate(torch.rand(2, 3, 4, 4), 64, mode="bicubic")
    rays = sample_rays(image, 400, 64)
    torch.testing.assert_close(render_rays(rays, 64), image, atol=0.02, rtol=0)


@given(st.integers(4, 70))
def test_ray_feature_count_matches_the_spectra_which_are_finite_on_black(half_size):
    features = extract_ray_spectra(torch.zeros(1, 3, 2 * half_size, 2 * half_size))
    assert features.shape == (1, count_ray_features(2 * half_size))
    assert features.isfinite().all()


def test_no_filter_changes_a_constant_ray():
    assert get_corrections(torch.device("cpu")).sum(1).abs().max() < 1e-3


@pytest.mark.parametrize("zoom_factor", [1.12, 1.3])
@pytest.mark.parametrize("size", [(224, 224), (600, 400), (1500, 1000)])
def test_zoom_blur_is_detected_and_inverted(restorer, deconvolution, size, zoom_factor):
    pixels = np.array(Image.fromarray(data.coffee()).resize(size))
    clean, blurred = stack_images(pixels), stack_images(add_zoom_blur(pixels, zoom_factor))
    assert compute_psnr(deconvolution(blurred).clamp(0, 1), clean) > compute_psnr(blurred, clean) + 3
    result = restorer.restore(blurred)
    assert result.plans == [(("distortion", 1),)]
    assert compute_psnr(result.images, clean) > compute_psnr(blurred, clean) + 3
    assert "motion_blur" in restorer.analyze(blurred).conditions[0]


@pytest.mark.parametrize("load_image", [data.coffee, data.astronaut, data.rocket])
def test_deconvolution_preserves_a_sharp_image(deconvolution, load_image):
    image = stack_images(load_image())
    assert compute_psnr(deconvolution(image), image) > 45


def test_constants_cached_in_inference_mode_allow_gradients():
    image = torch.rand(1, 3, 146, 146, requires_grad=True)
    with torch.inference_mode():
        expected = extract_ray_spectra(image)
    features = extract_ray_spectra(image)
    features.sum().backward()
    assert torch.equal(features, expected)
    assert image.grad.isfinite().all()
