"""The GPU code path. With no GPU, meta tensors replace it: reading one, or mixing it with a CPU tensor, raises."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from conftest import add_noise, compute_psnr, stack_images

from fdd import Restorer
from fdd.diffusion.presets import PRESETS
from fdd.fast.pipeline import apply_plan


@pytest.fixture
def accelerator(device, monkeypatch):
    if device.type == "cuda":
        return device
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    return torch.device("meta")


@contextmanager
def forbid_synchronization(device):
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("method", PRESETS)
def test_sampling_loop_does_not_synchronize_with_the_device(method, accelerator):
    diffusion = Restorer(method, steps=2).to(accelerator).backend.diffusion
    images = torch.rand(2, 3, 50, 70, device=accelerator)
    with forbid_synchronization(accelerator):
        restored = diffusion(images)
    assert (restored.shape, restored.device) == (images.shape, images.device)


def test_apply_plan_does_not_synchronize_with_the_device(accelerator):
    network = Restorer().to(accelerator).backend.network
    images = torch.rand(len(network.experts), 3, 200, 210, device=accelerator)
    with forbid_synchronization(accelerator):
        restored = apply_plan(network, images, torch.eye(len(images)))
    assert (restored.shape, restored.device) == (images.shape, images.device)


def test_bfloat16_agrees_with_float32(clean_image, monkeypatch):
    results = []
    for dtype in (torch.float32, torch.bfloat16):  # emulated where the processor lacks it
        monkeypatch.setattr("fdd.fast.network.get_fastest_dtype", lambda _, dtype=dtype: dtype)
        restorer = Restorer(device="cpu")
        assert restorer.backend.network.get_expert("noise").trunk.stem.weight.dtype == dtype
        results.append([restorer(degraded) for degraded in (add_noise(clean_image), clean_image // 8)])
    for float32_result, bfloat16_result in zip(*results, strict=True):
        assert 45 < compute_psnr(bfloat16_result, float32_result) < 100


def test_result_is_on_the_device_of_its_input(restorer, noisy_image):
    for input_device in {torch.device("cpu"), restorer.device}:
        image = stack_images(noisy_image).to(input_device)
        assert restorer(image).device == restorer.damage(image).device == image.device
