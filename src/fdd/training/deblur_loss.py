"""The loss of the deconvolution's estimator, which predicts the blur kernel and the noise from the spectrum."""

import torch
from torch import Tensor
from torch.nn import functional

from fdd.fast.deblur import Deconvolution
from fdd.ops.bands import extract_fine_band
from fdd.ops.color import compute_luma
from fdd.training.augmentations import jitter_color, jitter_sharpness
from fdd.training.dataset import ImageDataset
from fdd.training.degradations import camera
from fdd.training.degradations.chains import DegradationSampler
from fdd.training.degradations.fields import convolve_image
from fdd.training.degradations.noise import add_camera_noise, add_read_noise
from fdd.training.degradations.optics import apply_blur, sample_disk_blur, sample_halo_blur, sample_streak_blur
from fdd.training.rng import Rng

# Converts a fine-band energy ratio to the Wiener filter's noise-to-signal ratio, for white noise and a 1 / f² scene.
NOISE_TO_SIGNAL = 10
# By degradation type. Each entry gives a batch, and streaks are most of the catalog.
BLUR_SAMPLERS = (
    ("defocus", sample_disk_blur),
    ("misted_lens", sample_halo_blur),
    ("shake", sample_streak_blur),
    ("shake", sample_streak_blur),
)


def compute_deconvolution_loss(
    deconvolution: Deconvolution, sampler: DegradationSampler, dataset: ImageDataset, step: int, batch: int, rng: Rng
) -> Tensor:
    """Return the cross-entropy of the catalog kernel plus the error of the log noise-to-signal ratio.

    The noise is the difference between the input and the clean image convolved with that catalog kernel.
    """
    size = rng.host.choices((32, 64, 112, 144, 176, 208), (1, 1, 3, 5, 3, 2))[0]
    clean = jitter_color(dataset.sample_crops(step, batch, size, rng), rng)
    strength = rng.sample_uniform(0, 1, clean)
    blurs = [sample_blur(strength, rng) for name, sample_blur in BLUR_SAMPLERS if name not in sampler.left_out]
    gray = compute_luma(clean)
    unblurred = jitter_sharpness(gray[:2], rng)
    images = [*(apply_blur(gray, blur, rng) for blur in blurs), unblurred]
    ideal = torch.cat([convolve_image(gray, blur.catalog_kernels) for blur in blurs] + [unblurred])
    identity_indices = torch.zeros(len(unblurred), 1, dtype=torch.long, device=rng.device)
    labels = torch.cat([*(blur.catalog_indices for blur in blurs), identity_indices]).flatten()
    # Each channel is rounded independently, so the luma has less quantization noise than a grayscale file.
    tinted = [image + rng.sample_uniform(-0.01, 0.01, image, channels=3) for image in images]
    captured = torch.cat([_simulate_capture(image, rng) for image in tinted])
    sharp = torch.cat([gray] * len(blurs) + [unblurred])
    noise_energy, signal_energy = (
        extract_fine_band(image)[..., size // 4 : -size // 4, size // 4 : -size // 4].square().mean((1, 2, 3))
        for image in (compute_luma(captured) - ideal, sharp)
    )
    log_noise = (NOISE_TO_SIGNAL * noise_energy / (signal_energy + 1e-6)).clamp(2e-3, 10).log()
    estimate = deconvolution.estimate_blur(captured)
    kernel_loss = functional.cross_entropy(estimate.logits, labels)
    return kernel_loss + functional.smooth_l1_loss(estimate.log_noise, log_noise)


def _simulate_capture(image: Tensor, rng: Rng) -> Tensor:
    if rng.sample_bool(0.2):
        add_noise = rng.host.choice((add_camera_noise, add_read_noise))
        image = add_noise(image, rng.sample_uniform(-0.6, 0.25, image), rng).clamp(0, 1)
    return camera.apply_camera_pipeline(image, rng) if rng.sample_bool(0.35) else camera.simulate_storage(image, rng)
