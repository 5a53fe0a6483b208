"""Blind deconvolution: a Wiener filter for the full frame, with a blur kernel estimated from its spectrum.

A blur kernel spans tens of pixels, far more than a 3x3 kernel, and a small network learns to invert it only slowly.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fdd.ops.bands import compute_frequency_radius, extract_fine_band
from fdd.ops.blur_kernels import ANGLE_COUNT, ISOTROPIC_COUNT, KERNEL_RADIUS, STREAKS_PER_ANGLE, make_catalog_kernels
from fdd.ops.color import compute_luma
from fdd.ops.fourier import compute_irfft2, compute_rfft2
from fdd.ops.patches import extract_patches
from fdd.ops.tiling import reflect_pad, round_up, stitch_tiles

PATCH_SIZE = 96
RADIUS_COUNT = PATCH_SIZE // 2 - 1
PADDING = 40
CANDIDATE_COUNT = 8
HIDDEN_WIDTH = 96


class BlurEstimate(NamedTuple):
    """(B, N) logits over the blur catalog, the (B,) log noise-to-signal ratio, and the patches' spectra."""

    logits: Tensor
    log_noise: Tensor
    spectra: Tensor


class Deconvolution(nn.Module):
    """Estimates the blur from the power spectrum of (B, 3, H, W), and applies its Wiener filter.

    The filter minimizes the expected error over the most probable kernels, so it is weaker for an uncertain estimate.
    """

    def __init__(self) -> None:
        super().__init__()
        # Convolving over angles makes the estimate equivariant to rotation.
        self.stem = _AngularConv(2 * RADIUS_COUNT + 1, dilation=1)
        self.blocks = nn.ModuleList(_AngularConv(HIDDEN_WIDTH, dilation) for dilation in (1, 3))
        self.overall = nn.Sequential(
            nn.Linear(2 * HIDDEN_WIDTH, 2 * HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(2 * HIDDEN_WIDTH, HIDDEN_WIDTH),
            nn.ReLU(),
        )
        self.round_head = nn.Linear(HIDDEN_WIDTH, 1 + ISOTROPIC_COUNT)
        self.streak_head = nn.Sequential(
            nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, STREAKS_PER_ANGLE)
        )

    def estimate_blur(self, image: Tensor) -> BlurEstimate:
        """Estimate the blur kernel and the noise level of `image`."""
        window = torch.hann_window(PATCH_SIZE, dtype=image.dtype, device=image.device)
        patches = extract_patches(compute_luma(image), PATCH_SIZE)[:, :, 0]
        spectra = compute_rfft2(extract_fine_band(patches) * (window[:, None] * window))
        half_log_power = (_compute_power(spectra).mean(1) + 1e-5).log()
        log_power = torch.cat([half_log_power, half_log_power[..., 1:-1].flip(1, 2).roll(1, 1)], 2)
        cepstrum = compute_irfft2(torch.complex(half_log_power, torch.zeros_like(half_log_power)))
        mean_log_power = log_power.mean((1, 2), keepdim=True)
        # Evenly spaced zeros in the spectrum make one sharp dip in the cepstrum, at the blur's diameter.
        maps = torch.stack([(log_power - mean_log_power) / 2, torch.asinh(30 * cepstrum)], 1)
        features = self.stem(torch.cat([_resample_polar(maps), (mean_log_power / 3 + 1).expand(-1, 1, ANGLE_COUNT)], 1))
        for block in self.blocks:
            features = features + block(features.relu())
        global_features = self.overall(torch.cat([features.mean(2), features.amax(2)], 1))
        isotropic_outputs = self.round_head(global_features)  # the noise level, then the isotropic kernels' logits
        streak_logits = self.streak_head(features.transpose(1, 2) + global_features[:, None])
        logits = torch.cat([isotropic_outputs[:, 1:], streak_logits.flatten(1) - 4], 1)
        return BlurEstimate(logits, log_noise=isotropic_outputs[:, 0] - 4, spectra=spectra)

    @torch.no_grad()
    def forward(self, image: Tensor) -> Tensor:
        with torch.autocast(image.device.type, enabled=False):
            kernel, regularizer = _compute_expected_blur(self.estimate_blur(image))
            return stitch_tiles(
                lambda rows, columns: _apply_wiener_filter(image[..., rows, columns], kernel, regularizer), image
            )


def _compute_expected_blur(estimate: BlurEstimate) -> tuple[Tensor, Tensor]:
    """Return the mean kernel, and the regularizer at each patch frequency: noise plus the candidates' variance.

    The scene's power is assumed to decrease with the square of the frequency.
    """
    logits, indices = estimate.logits.topk(CANDIDATE_COUNT)
    probabilities = logits.softmax(1)[..., None, None]
    kernels = make_catalog_kernels(indices)
    kernel = (probabilities * kernels).sum(1, keepdim=True)
    frequencies = compute_frequency_radius(PATCH_SIZE, PATCH_SIZE, logits.device)
    noise = estimate.log_noise.exp()[:, None, None, None] * frequencies.square()
    squared_deviations = _compute_power(_compute_response(kernels - kernel, PATCH_SIZE, PATCH_SIZE))
    regularizer = noise + (probabilities * squared_deviations).sum(1, keepdim=True)
    # A fading streak and its reverse have the same power spectrum. Inverting the correct one gives sparser edges.
    response = _compute_response(kernel, PATCH_SIZE, PATCH_SIZE)
    scaled = estimate.spectra / (_compute_power(response) + regularizer)
    forward_norm, reverse_norm = (
        compute_irfft2(scaled * direction).abs().mean((1, 2, 3), keepdim=True) + 1e-9
        for direction in (response.conj(), response)
    )
    forward_probability = torch.sigmoid(300 * (reverse_norm / forward_norm).log())
    regularizer = regularizer + 4 * forward_probability * (1 - forward_probability) * response.imag.square()
    return torch.lerp(kernel.flip(2, 3), kernel, forward_probability), regularizer


def _apply_wiener_filter(image: Tensor, kernel: Tensor, regularizer: Tensor) -> Tensor:
    """Apply the Wiener filter. `image` is reflected and then tapered to its mean, since a hard edge would ring."""
    height, width = image.shape[-2:]
    rows, columns = (round_up(length + 2 * PADDING, 32) for length in (height, width))
    mean = image.mean((2, 3), keepdim=True)
    padded = reflect_pad(image - mean, rows, columns, top=PADDING, left=PADDING)
    padded = padded * (_make_taper(rows, image.device)[:, None] * _make_taper(columns, image.device))
    regularizer = torch.cat([regularizer, regularizer[:, :, :1]], 2)
    spectrum_size = (rows + 1, columns // 2 + 1)
    regularizer = functional.interpolate(regularizer, spectrum_size, mode="bilinear", align_corners=True)[:, :, :-1]
    response = _compute_response(kernel, rows, columns)
    filtered = compute_irfft2(compute_rfft2(padded) * (response.conj() / (_compute_power(response) + regularizer)))
    return filtered[..., PADDING : PADDING + height, PADDING : PADDING + width] + mean


def _compute_response(kernel: Tensor, rows: int, columns: int) -> Tensor:
    padded = functional.pad(kernel, (0, columns - kernel.shape[-1], 0, rows - kernel.shape[-2]))
    return compute_rfft2(padded.roll((-KERNEL_RADIUS, -KERNEL_RADIUS), (2, 3)))


def _compute_power(spectrum: Tensor) -> Tensor:
    return spectrum.real.square() + spectrum.imag.square()


def _make_taper(length: int, device: torch.device) -> Tensor:
    from_edge = torch.arange(length, device=device).float() + 0.5
    return torch.sin(math.pi / 2 * (torch.minimum(from_edge, length - from_edge) / PADDING).clamp(max=1)).square()


def _resample_polar(maps: Tensor) -> Tensor:
    """Resample (B, C, PATCH_SIZE, PATCH_SIZE), with its origin in the corner, to (B, C * radii, angles)."""
    angles = torch.arange(ANGLE_COUNT, device=maps.device).float() * math.pi / ANGLE_COUNT
    radii = torch.arange(1, RADIUS_COUNT + 1, device=maps.device)[:, None, None]
    grid = (2 * radii * torch.stack([angles.cos(), angles.sin()], 1) + 1) / PATCH_SIZE
    centered = torch.fft.fftshift(maps, (2, 3))
    return functional.grid_sample(centered, grid.expand(len(maps), -1, -1, -1), align_corners=False).flatten(1, 2)


class _AngularConv(nn.Conv1d):
    """A convolution with circular padding, implemented by concatenation because OpenVINO does not support it."""

    def __init__(self, input_channels: int, dilation: int) -> None:
        super().__init__(input_channels, HIDDEN_WIDTH, 5, dilation=dilation)

    def forward(self, input: Tensor) -> Tensor:
        padding = 2 * self.dilation[0]
        return super().forward(torch.cat([input[..., -padding:], input, input[..., :padding]], 2))
