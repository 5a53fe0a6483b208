"""Recursive, motion-compensated averaging of a stream's input frames and of their restorations.

Images are (1, 3, H, W) in [0, 1]. Noise levels are measured on the frames, so no constant depends on the network.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fdd.fast.flow import estimate_flow, warp_image
from fdd.ops.bands import extract_fine_band
from fdd.ops.pyramid import (
    blur_image,
    build_gaussian_pyramid,
    build_laplacian_pyramid,
    collapse_pyramid,
    compute_local_mean,
    downsample,
    resize_like,
)

MAX_FRAME_COUNT = 32
EPSILON = 1e-10
QUANTILE_SAMPLE_COUNT = 2048
# The ratios of the error without flow to the error with it, between which the flow goes from unused to fully used.
FLOW_ERROR_RATIOS = 1.05, 1.15
MIN_FLOW_ERROR = (0.5 / 255) ** 2
# At 1/2, 1/4 and 1/8 of the frame size: the ratio of local error to noise above which a pixel has changed.
CHANGE_THRESHOLDS = 2.5, 2.2, 2.7
LUMINANCE_WEIGHT = 0.6  # in that ratio; color has the rest
PEAK_THRESHOLD = 10.0  # the same ratio for one luminance sample, which finds objects smaller than the local window
PEAK_WEIGHT = 20.0
RESTORED_CHANGE_THRESHOLD = 8.0  # higher, because a network's errors are much larger at edges than elsewhere
MIN_NOISE_VARIANCE = (1.5 / 255) ** 2  # a codec repeats most blocks exactly, and updates others by about this much
# The limit on the noise estimate stays between these multiples of the band energy in a frame's flattest quarter.
NOISE_LIMIT_RATIOS = 2.0, 30.0
MAX_NOISE_GROWTH = 1.5  # per frame, above the lower of those limits
DETAIL_DEPTH = 4
DETAIL_THRESHOLD = 1.2  # the ratio of local energy to noise above which a band holds detail
# The ratios of the median to the mean of the squared noise, between which it goes from sparse to dense.
SPARSITY_RATIOS = 0.03, 0.12  # Gaussian noise has 0.45
# Orthonormal rows: luminance and two color differences.
OPPONENT_BASIS = functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))


class History(NamedTuple):
    """The running means, aligned with the latest frame."""

    input_mean: Tensor
    restored_mean: Tensor
    frame_count: Tensor  # (1, 1, H, W): the effective number of frames in each pixel's means
    noise_variances: tuple[Tensor, ...]  # (1, 3, 1, 1) in opponent colors, at each scale of `CHANGE_THRESHOLDS`


def start_history(frame: Tensor, restored: Tensor) -> History:
    """Return the history of one frame. It copies both images, since a caller may reuse their memory."""
    noise_variances = (frame.new_zeros(1, 3, 1, 1),) * len(CHANGE_THRESHOLDS)
    return History(frame.clone(), restored.clone(), torch.ones_like(frame[:, :1]), noise_variances)


def fuse_frame(history: History, frame: Tensor, restored: Tensor) -> tuple[Tensor, History]:
    """Return the fused image and the next history, from an input `frame` and its single-frame restoration."""
    input_mean, restored_mean, frame_count, noise_variances = _align_history(history, frame, restored)
    # The difference between a frame and a mean of N frames has 1 + 1 / N times the frame's noise variance.
    noise = _convert_to_opponent(frame - input_mean) * (1 + 1 / frame_count.clamp(min=1)).rsqrt()
    change, noise_variances = _measure_change(noise, frame, noise_variances)
    # Impulse noise hides misalignment in the input, and an input mean removes it worse than the network does.
    sparsity = _measure_sparsity(frame - restored)
    change = change + sparsity * _measure_restored_change(restored - restored_mean)
    # A Kalman update, in units of one frame's noise variance: change adds to the variance of the mean.
    variance = 1 / frame_count.clamp(min=EPSILON) + resize_like(change, frame)
    frame_count = (1 + 1 / variance).clamp(max=MAX_FRAME_COUNT)
    history = History(
        input_mean=torch.lerp(_match_illumination(input_mean, frame), frame, 1 / frame_count),
        restored_mean=torch.lerp(_match_illumination(restored_mean, restored), restored, 1 / frame_count),
        frame_count=frame_count,
        noise_variances=noise_variances,
    )
    detail = (1 - sparsity) * _recover_detail(history, noise)
    return (history.restored_mean + detail).clamp(0, 1), history


def _align_history(history: History, frame: Tensor, restored: Tensor) -> History:
    """Warp `history` only where that fits `frame` better: in a static area, flow follows the noise and blurs."""
    flow = estimate_flow(restored, history.restored_mean)
    input_mean, restored_mean = warp_image(torch.cat([history.input_mean, history.restored_mean], 1), flow).chunk(2, 1)
    static_error, warped_error = (
        compute_local_mean(blur_image(downsample(frame - candidate)).square().mean(1, keepdim=True), 2)
        for candidate in (history.input_mean, input_mean)
    )
    weight = resize_like(_normalize_range(static_error / (warped_error + MIN_FLOW_ERROR), *FLOW_ERROR_RATIOS), frame)
    return history._replace(
        input_mean=torch.lerp(history.input_mean, input_mean, weight),
        restored_mean=torch.lerp(history.restored_mean, restored_mean, weight),
        frame_count=torch.lerp(history.frame_count, warp_image(history.frame_count, flow, "bilinear", "zeros"), weight),
    )


def _measure_change(
    difference: Tensor, frame: Tensor, previous_variances: tuple[Tensor, ...]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return the half-size excess of `difference` over noise, 0 in static areas, and each scale's noise variance."""
    excesses, variances = [], []
    frame = _convert_to_opponent(frame)
    for index, (threshold, previous_variance) in enumerate(zip(CHANGE_THRESHOLDS, previous_variances, strict=True)):
        difference, frame = downsample(difference), downsample(frame)
        energy = blur_image(blur_image(difference.square()))
        variances.append(_estimate_noise_variance(energy, frame, previous_variance))
        variance = variances[-1].clamp(min=MIN_NOISE_VARIANCE)
        peak = (difference[:, :1].square() / (PEAK_THRESHOLD * variance[:, :1]) - 1).clamp(min=0)
        ratio = energy / variance
        ratio = torch.lerp(ratio[:, 1:].mean(1, keepdim=True), ratio[:, :1], LUMINANCE_WEIGHT)
        excesses.append(((ratio / threshold - 1).clamp(min=0) + PEAK_WEIGHT * peak) / 2**index)
    return blur_image(collapse_pyramid(excesses)), tuple(variances)


def _measure_restored_change(difference: Tensor) -> Tensor:
    """Return the half-size excess of `difference`, between restorations, over its median energy."""
    energy = blur_image(downsample(difference.square().mean(1, keepdim=True)))
    variance = _estimate_quantile(energy, 0.5).clamp(min=MIN_NOISE_VARIANCE)
    return (energy / (RESTORED_CHANGE_THRESHOLD * variance) - 1).clamp(min=0)


def _estimate_noise_variance(energy: Tensor, frame: Tensor, previous_variance: Tensor) -> Tensor:
    """Return the median of `energy`, limited so that a missed cut or a failed alignment is not taken for noise."""
    flat_energy = _estimate_quantile(blur_image(blur_image((frame - blur_image(blur_image(frame))).square())), 0.25)
    min_limit, max_limit = (ratio * flat_energy for ratio in NOISE_LIMIT_RATIOS)
    limit = (MAX_NOISE_GROWTH * previous_variance).clamp(min_limit, max_limit)
    return torch.minimum(_estimate_quantile(energy, 0.5), limit)


def _match_illumination(mean: Tensor, image: Tensor) -> Tensor:
    """Add to `mean` the smooth part of its difference from `image` that exceeds noise, such as an exposure change."""
    difference = build_gaussian_pyramid(image - mean, 3)[-1]
    noise = _estimate_quantile(extract_fine_band(difference).square().mean(1, keepdim=True), 0.5)
    offset = blur_image(blur_image(difference))
    energy = blur_image(offset.square().mean(1, keepdim=True)) + EPSILON
    gain = (1 - noise.clamp(min=MIN_NOISE_VARIANCE) / energy).clamp(min=0)
    return mean + resize_like(gain * offset, mean)


def _recover_detail(history: History, noise: Tensor) -> Tensor:
    """Return the texture that restoring removed from each frame with its `noise`, by a Wiener filter in each band."""
    contrast_gain = _estimate_contrast_gain(history)
    residual = _convert_to_opponent(contrast_gain * history.input_mean - history.restored_mean)
    details = []
    for band, noise_band, frame_count in zip(
        build_laplacian_pyramid(residual, DETAIL_DEPTH),
        build_laplacian_pyramid(contrast_gain * noise, DETAIL_DEPTH),
        build_gaussian_pyramid(history.frame_count, DETAIL_DEPTH - 1),
        strict=True,
    ):
        energy = compute_local_mean(band.square(), 1) + EPSILON
        frame_noise = compute_local_mean(noise_band.square(), 2)
        # Noise that a codec repeats across frames is missing from `frame_noise`, but raises `energy` everywhere.
        mean_noise = torch.maximum(frame_noise, _estimate_quantile(energy * frame_count, 0.25)) / frame_count
        gain = (1 - DETAIL_THRESHOLD * mean_noise / energy).clamp(min=0) * (frame_count - 1).clamp(0, 1)
        # A residual stronger than the noise is a static degradation, such as blur, that was removed on purpose.
        details.append(band * gain * (frame_noise / energy).clamp(max=1).square())
    return _mix_channels(collapse_pyramid(details), OPPONENT_BASIS.T)


def _measure_sparsity(residual: Tensor) -> Tensor:
    """Return a scalar in [0, 1]: 1 if the `residual` that restoring removed is impulse noise, and 0 if it is dense."""
    energy = residual.square()
    return 1 - _normalize_range(_estimate_quantile(energy, 0.5).mean() / (energy.mean() + EPSILON), *SPARSITY_RATIOS)


def _normalize_range(values: Tensor, low: float, high: float) -> Tensor:
    return ((values - low) / (high - low)).clamp(0, 1)


def _estimate_contrast_gain(history: History) -> Tensor:
    """Return the scalar by which restoring multiplies contrast, by least squares on a band too coarse for noise."""
    input_band, restored_band = (
        blur_image(extract_fine_band(functional.avg_pool2d(mean, 8, ceil_mode=True)))
        for mean in (history.input_mean, history.restored_mean)
    )
    return (input_band * restored_band).sum() / (input_band.square().sum() + EPSILON)


def _estimate_quantile(maps: Tensor, quantile: float) -> Tensor:
    """Return each channel's (1, C, 1, 1) `quantile`, from a regular grid of its pixels."""
    stride = max(1, int((maps.shape[-2] * maps.shape[-1] / QUANTILE_SAMPLE_COUNT) ** 0.5))
    return maps[..., ::stride, ::stride].flatten(2).quantile(quantile, 2)[..., None, None]


def _convert_to_opponent(image: Tensor) -> Tensor:
    return _mix_channels(image, OPPONENT_BASIS)


def _mix_channels(image: Tensor, matrix: Tensor) -> Tensor:
    return (matrix.to(image) @ image.flatten(2)).view(image.shape)
