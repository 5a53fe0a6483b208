"""FrequencyMix (Eq. 9-12, Algorithm 1) and its baseline PASTA. All take and return (B, 3, H, W) in [0, 1]."""

import torch
from torch import Tensor

from fdd.training.rng import Rng

ALPHA_RANGE = (3.0, 5.0)
BETA = 0.3
CHAIN_COUNT = 4
# The paper gives no amplitude for its uniform noise. Each chain is mixed with three others, so it must be large.
MAX_NOISE = 1.0


def compute_relative_frequency(image: Tensor) -> Tensor:
    """Return each `fft2` bin's (H, W) frequency relative to the corner's, `2 sqrt((m² + n²) / (H² + W²))`."""
    height, width = image.shape[-2:]
    rows, columns = (torch.fft.fftfreq(size, 1 / size, device=image.device) for size in (height, width))
    return 2 * torch.hypot(rows[:, None], columns) / (height**2 + width**2) ** 0.5


def perturb_amplitude(image: Tensor, std: Tensor, rng: Rng) -> Tensor:
    """Multiply each channel's amplitude spectrum by N(1, std²), keep the phase, and take the real part (Eq. 12)."""
    return torch.fft.ifft2(torch.fft.fft2(image) * (1 + std * rng.randn(*image.shape))).real.clamp(0, 1)


def perturb_high_frequencies(image: Tensor, rng: Rng) -> Tensor:
    """Perturb with a standard deviation that grows with frequency (Eq. 9)."""
    std = rng.sample_uniform(*ALPHA_RANGE, image) * compute_relative_frequency(image) + BETA
    return perturb_amplitude(image, std, rng)


def perturb_low_frequencies(image: Tensor, rng: Rng) -> Tensor:
    """Perturb with a standard deviation that is largest at zero frequency (Eq. 10, read as the reverse of Eq. 9)."""
    std = rng.sample_uniform(*ALPHA_RANGE, image) * (1 - compute_relative_frequency(image)) + BETA
    return perturb_amplitude(image, std, rng)


def perturb_all_frequencies(image: Tensor, rng: Rng) -> Tensor:
    """Perturb with the same standard deviation at every frequency (Eq. 11)."""
    return perturb_amplitude(image, rng.sample_uniform(*ALPHA_RANGE, image) * BETA, rng)


def add_uniform_noise(image: Tensor, rng: Rng) -> Tensor:
    """Add uniform noise. It replaces Gaussian noise, which is a test corruption."""
    return (image + rng.sample_uniform(0, MAX_NOISE, image) * (2 * rng.rand(*image.shape) - 1)).clamp(0, 1)


OPERATIONS = (add_uniform_noise, perturb_low_frequencies, perturb_high_frequencies, perturb_all_frequencies)


def apply_frequency_mix(image: Tensor, rng: Rng) -> Tensor:
    """Mix four chains of one to four operations by Dirichlet(1), and blend with `image` by Beta(1, 1) (Algorithm 1)."""
    weights = -torch.log1p(-rng.sample_uniform(1e-6, 1 - 1e-6, image, CHAIN_COUNT))
    mixed = torch.zeros_like(image)
    for weight in (weights / weights.sum(1, keepdim=True)).split(1, 1):
        chain = image
        for operation in rng.host.choices(OPERATIONS, k=rng.host.randint(1, 4)):
            chain = operation(chain, rng)
        mixed += weight * chain
    return torch.lerp(mixed, image, rng.sample_uniform(0, 1, image)).clamp(0, 1)


def apply_pasta(image: Tensor, rng: Rng) -> Tensor:
    """Apply PASTA (Chattopadhyay et al. 2023), the baseline of Table 8, with its alpha 3, k 2 and beta 0.25."""
    return perturb_amplitude(image, (3 * compute_relative_frequency(image)) ** 2 + 0.25, rng)
