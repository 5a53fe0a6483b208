"""Joint histograms of color, tone and edge strength, which are independent of a scene's layout."""

import torch
from torch import Tensor

BIN_COUNT = 12  # along each axis
HISTOGRAM_FEATURE_COUNT = 5 * BIN_COUNT**2


def extract_histograms(images: Tensor) -> Tensor:
    """Return the (B, HISTOGRAM_FEATURE_COUNT) square roots of five 2D histograms of (B, 3, H, W), of even H and W.

    The chroma of bright pixels and of edges shows the illuminant's color. The chroma of flat regions shows an opaque
    layer. The maximum channel, against the minimum channel and against the edge strength, shows clipping.
    """
    pixels, below, right = (images[..., top::2, left::2].flatten(2) for top, left in ((0, 0), (1, 0), (0, 1)))
    edges = (pixels - below).abs() + (pixels - right).abs()
    maximum, minimum, edge_strength = pixels.amax(1), pixels.amin(1), edges.mean(1)
    chroma, uniform = _bin_chroma(pixels), torch.ones_like(maximum)
    axes_and_weights = (
        (*chroma, maximum.square() * (1.02 - maximum).clamp(0.02, 0.1)),  # a clipped pixel's chroma is unreliable
        (*_bin_chroma(edges), edge_strength),
        (*chroma, (-150 * edge_strength).exp()),
        (_bin_values(1 - (1 - maximum).clamp(min=0).sqrt()), _bin_values(minimum), uniform),
        (_bin_values(maximum.clamp(min=0).sqrt()), _bin_values((edge_strength + 0.002).log() / 5 + 1.25), uniform),
    )
    histograms = [
        (rows * (weights / (weights.sum(1, keepdim=True) + 0.01))[:, None]) @ columns.transpose(1, 2)
        for rows, columns, weights in axes_and_weights
    ]
    return (torch.cat(histograms, 1).flatten(1) + 1e-4).sqrt()


def _bin_chroma(colors: Tensor) -> tuple[Tensor, Tensor]:
    """Bin (B, 3, N) along the red-blue and the green-magenta axis of log chroma, most finely near gray."""
    red, green, blue = (colors.clamp(min=0) + 0.01).log().unbind(1)
    return _bin_values((2.3 * (red - blue)).sigmoid()), _bin_values((3 * (2 * green - red - blue)).sigmoid())


def _bin_values(values: Tensor) -> Tensor:
    """Return the (B, BIN_COUNT, N) linear interpolation weights of (B, N) `values`, which are clipped to [0, 1]."""
    centers = torch.arange(BIN_COUNT, dtype=values.dtype, device=values.device)[:, None]
    return (1 - ((BIN_COUNT - 1) * values.clamp(0, 1)[:, None] - centers).abs()).clamp(min=0)
