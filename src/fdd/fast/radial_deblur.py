"""Blind deconvolution of zoom blur about the image center.

Zoom blur has another kernel at every pixel, but is the same linear operator on every ray from the center. So one matrix
product inverts it.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fdd.ops.constants import cache_tensor
from fdd.ops.rays import count_ray_features, extract_ray_spectra, render_rays, sample_rays
from fdd.ops.resizing import resize_antialiased

# The blur grows with the frame, so a correction at a fixed resolution is sufficient.
WORKING_SIZE = 384
RAY_COUNT, RADIUS_COUNT = 640, 176
ZOOM_FACTORS = tuple(1.04 + 0.02 * index for index in range(19))
SHARP_FRACTIONS = (0.02, 0.12)  # of the exposure, before the zoom starts
SHARP_FRACTION_STD = 0.08
NOISE_TO_SIGNAL = 0.003  # at the edge, relative to the variance of the scene's differences between adjacent radii
MEAN_VARIANCE = 1e5  # of a ray's mean, in the same unit: so large that the filters preserve brightness
HIDDEN_WIDTH = 192


class RadialDeconvolution(nn.Module):
    """Estimates the zoom blur of (B, 3, H, W), and applies the Wiener filters weighted by their probabilities."""

    def __init__(self) -> None:
        super().__init__()
        self.estimator = nn.Sequential(
            nn.Linear(count_ray_features(WORKING_SIZE), HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(HIDDEN_WIDTH, 1 + len(ZOOM_FACTORS) * len(SHARP_FRACTIONS)),
        )

    def estimate_blur(self, square: Tensor) -> Tensor:
        """Return the (B, filters) logits over `get_corrections` for frames that are resized to `WORKING_SIZE`."""
        return self.estimator(extract_ray_spectra(square))

    def forward(self, image: Tensor) -> Tensor:
        with torch.autocast(image.device.type, enabled=False):
            square = resize_antialiased(image, WORKING_SIZE)
            with torch.no_grad():  # the estimator has its own loss
                matrices = self.estimate_blur(square).softmax(1) @ get_corrections(image.device).flatten(1)
            matrices = matrices.unflatten(1, (1, RADIUS_COUNT, RADIUS_COUNT))
            rays = sample_rays(square, RAY_COUNT, RADIUS_COUNT) @ matrices
            return image + functional.interpolate(render_rays(rays, WORKING_SIZE), image.shape[-2:], mode="bilinear")


@cache_tensor
def get_corrections(device: torch.device) -> Tensor:
    """Return the (filters, RADIUS_COUNT, RADIUS_COUNT) matrices that map a ray to its correction. The first is zero."""
    identity = np.eye(RADIUS_COUNT)
    filters = [_make_wiener_filter(zoom, fraction) for zoom in ZOOM_FACTORS for fraction in SHARP_FRACTIONS]
    return torch.from_numpy((np.stack([identity, *filters]) - identity).astype(np.float32)).to(device)


def _make_wiener_filter(zoom_factor: float, sharp_fraction: float) -> np.ndarray:
    """Return the matrix that minimizes the expected error of a row vector, if the scene is a random walk along it."""
    radii = np.arange(RADIUS_COUNT)
    # The fraction of the exposure in which the pixel at each row's radius shows a point up to each column's radius.
    cumulative = np.clip((zoom_factor - radii[:, None] / (radii + 0.5)) / (zoom_factor - 1), 0, 1)
    zoom = np.diff(cumulative, axis=1, prepend=0)
    detail = np.eye(RADIUS_COUNT) - zoom
    blur = zoom + sharp_fraction * detail
    scene = MEAN_VARIANCE - np.abs(radii[:, None] - radii) / 2
    noise = SHARP_FRACTION_STD**2 * detail @ scene @ detail.T + np.diag(NOISE_TO_SIGNAL * (0.05 + radii / RADIUS_COUNT))
    return np.linalg.solve(blur @ scene @ blur.T + noise, blur @ scene)
