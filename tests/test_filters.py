import math
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import stack_images
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fdd.diffusion.fixed_filters import apply_hann_high_pass, apply_hann_low_pass, apply_resize_low_pass
from fdd.diffusion.yfpn import PRESETS, YFPN
from fdd.fast.network import FastNetwork
from fdd.ops.bands import extract_fine_band
from fdd.ops.blur_kernels import (
    find_disk_index,
    find_streak_index,
    make_catalog_kernels,
    make_disk_kernel,
    make_streak_kernel,
)
from fdd.ops.fourier import compute_irfft2, compute_rfft2
from fdd.ops.kernels import KernelPair, apply_kernels, normalize_kernels
from fdd.ops.patches import extract_patches
from fdd.ops.similarity import compute_psnr
from fdd.runtime.weights import load_weights
from fdd.training.degradations.fields import convolve_image


def make_parameter(value):
    return torch.tensor(float(value)).view(1, 1, 1, 1)


@pytest.mark.parametrize(("frequency", "gain"), [(0, 1), (1 / 16, 0.853553), (1 / 8, 0.5), (1 / 4, 0), (3 / 8, 0)])
def test_hann_filters_scale_a_wave_by_the_window(frequency, gain):
    wave = torch.cos(2 * math.pi * frequency * torch.arange(64.0)).expand(1, 3, 32, 64)
    torch.testing.assert_close(apply_hann_low_pass(wave), gain * wave, atol=2e-5, rtol=0)
    torch.testing.assert_close(apply_hann_high_pass(wave), (1 - gain) * wave, atol=2e-5, rtol=0)


def test_apply_resize_low_pass_matches_dda(shared):
    reference = np.load(shared / "reference/dda_steps.npz")
    np.testing.assert_allclose(
        apply_resize_low_pass(torch.tensor(reference["image"])), reference["image_low_pass"], atol=1e-6
    )


def test_fine_band_is_the_residual_of_a_binomial_blur():
    pixels = np.random.default_rng(0).random((9, 7), np.float32)
    blurred = ndimage.correlate(pixels, np.outer([1, 2, 1], [1, 2, 1]) / 16, mode="nearest")
    np.testing.assert_allclose(extract_fine_band(torch.tensor(pixels)[None, None])[0, 0], pixels - blurred, atol=1e-6)


def test_apply_kernels_uses_a_separate_kernel_per_pixel():
    image, kernels = torch.rand(1, 3, 5, 6), torch.rand(1, 3, 9, 5, 6)
    padded = np.pad(image[0].numpy(), ((0, 0), (1, 1), (1, 1)), "reflect")
    filtered = apply_kernels(image, kernels)[0]
    for channel, row, column in np.ndindex(3, 5, 6):
        expected = (
            padded[channel, row : row + 3, column : column + 3].ravel() @ kernels[0, channel, :, row, column].numpy()
        )
        assert filtered[channel, row, column] == pytest.approx(expected, abs=1e-5)


@given(st.floats(0, 1e4), st.floats(0, 1))
def test_constant_image_is_entirely_in_the_low_band(scale, gray_level):
    kernels = KernelPair(*(normalize_kernels(scale * torch.randn(1, 27, 4, 4)) for _ in range(2)))
    flat = torch.full((1, 3, 4, 4), gray_level)
    assert kernels.first.min() > 1e-6
    torch.testing.assert_close(kernels.apply_low_pass(flat), flat)
    torch.testing.assert_close(kernels.apply_high_pass(flat), 0 * flat)


@pytest.mark.parametrize("preset", PRESETS)
def test_yfpn_predicts_two_fields_whose_bands_sum_to_its_output(preset):
    image = torch.rand(2, 3, 16, 32)
    kernels = YFPN(PRESETS[preset])(image)
    assert kernels.first.shape == kernels.second.shape == (2, 3, 9, 16, 32)
    assert not torch.equal(kernels.first, kernels.second)
    torch.testing.assert_close(kernels.filter(image), kernels.apply_low_pass(image) + kernels.apply_high_pass(image))


def test_pretrained_yfpn_removes_noise(clean_image, noisy_image):
    clean, degraded = stack_images(clean_image, noisy_image)[..., :144, :224].split(1)
    assert compute_psnr(load_weights(YFPN)(degraded).filter(degraded), clean) > compute_psnr(degraded, clean) + 4


@given(st.integers(1, 400), st.integers(1, 400))
def test_patches_are_fixed_size_contiguous_crops(height, width):
    image = torch.arange(height * width).view(1, 1, height, width)
    samples = extract_patches(image, 48)
    assert samples.shape[2:] == (1, 48, 48)
    assert samples.shape[1] <= 16
    assert samples.diff(dim=-1).abs().max() <= 1


def test_catalog_index_round_trips_to_its_kernel():
    angle, length, fade = make_parameter(math.pi * 4 / 3), make_parameter(6 * 1.25**6), make_parameter(2)
    cases = [
        (
            make_disk_kernel(make_parameter(7.25)),
            make_catalog_kernels(find_disk_index(make_parameter(7.25)).flatten(1)),
        ),
        (
            make_streak_kernel(angle, length, fade),
            make_catalog_kernels(find_streak_index(angle, length, fade).flatten(1), angle),
        ),
    ]
    for kernel, catalog_kernel in cases:
        torch.testing.assert_close(catalog_kernel, kernel / kernel.sum(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "kernel",
    [
        make_disk_kernel(make_parameter(6)),
        *(
            make_streak_kernel(make_parameter(angle), make_parameter(24), make_parameter(2))
            for angle in (0.5, 0.5 + math.pi)
        ),
    ],
    ids=["disk", "fading streak", "reversed fading streak"],
)
def test_deconvolution_estimates_and_inverts_a_blur(clean_image, kernel):
    clean = stack_images(clean_image)
    blurred = (255 * convolve_image(clean, kernel, reflect=True)).round() / 255
    sharpened = load_weights(FastNetwork).experts["blur"].deconvolution(blurred)
    assert compute_psnr(sharpened.clamp(0, 1), clean) > compute_psnr(blurred, clean) + 2


@pytest.mark.parametrize("channel_count", [1, 3])
def test_apply_kernels_passes_gradcheck(channel_count):
    image, kernels = (
        torch.rand(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((1, 3, 3, 4), (1, channel_count, 9, 3, 4))
    )
    assert torch.autograd.gradcheck(apply_kernels, (image, kernels))


@given(st.integers(1, 7), st.integers(1, 7))
def test_exportable_fourier_transform_matches_torch_fft(rows, columns):
    values = torch.rand(2, 16 * rows, 16 * columns)
    with mock.patch("torch.compiler.is_exporting", return_value=True):
        spectrum = compute_rfft2(values)
        torch.testing.assert_close(compute_irfft2(spectrum), values, atol=1e-5, rtol=0)
    torch.testing.assert_close(spectrum, torch.fft.rfft2(values), atol=2e-3, rtol=1e-5)
