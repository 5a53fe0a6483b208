"""The loss of the radial deconvolution's estimator, which predicts the filter that restores a frame best."""

import torch
from torch import Tensor
from torch.nn import functional

from fdd.fast.radial_deblur import RADIUS_COUNT, WORKING_SIZE, RadialDeconvolution, get_corrections
from fdd.ops.color import compute_luma
from fdd.ops.rays import sample_rays
from fdd.ops.resizing import resize_antialiased
from fdd.training.dataset import ImageDataset
from fdd.training.degradations.catalog import ZOOM_BLUR_TYPE
from fdd.training.degradations.chains import DegradationSampler
from fdd.training.degradations.optics import add_zoom_blur
from fdd.training.rng import Rng
from fdd.training.scenes import sample_scenes

RAY_COUNT = 48
TEMPERATURE = 0.03  # of the targets' softmax over log errors
MIN_GAIN = 0.1  # a filter that lowers the log error by less than this is not preferred to the identity


def compute_radial_deconvolution_loss(
    deconvolution: RadialDeconvolution,
    sampler: DegradationSampler,
    dataset: ImageDataset,
    step: int,
    batch: int,
    rng: Rng,
) -> Tensor:
    """Return the cross-entropy against the filters with the lowest error, on frames with and without zoom blur."""
    squares, targets = sample_radial_examples(sampler, dataset, step, batch, rng)
    return functional.cross_entropy(deconvolution.estimate_blur(squares), targets)


def sample_radial_examples(
    sampler: DegradationSampler, dataset: ImageDataset, step: int, batch: int, rng: Rng
) -> tuple[Tensor, Tensor]:
    """Return (2 * batch, 3, WORKING_SIZE, WORKING_SIZE) frames, and their (2 * batch, filters) target probabilities."""
    size = rng.host.choices((64, 112, 160, 224, 320, 448), (0.5, 1, 2, 4, 2, 2))[0]
    clean = sample_scenes(dataset, ("distortion",), step, batch, size, rng)
    strength = rng.sample_uniform(0, 1, clean)
    zoomed = clean if ZOOM_BLUR_TYPE in sampler.left_out else add_zoom_blur(clean, strength, rng)
    variants = [zoomed, sampler.apply_family(clean, "distortion", strength, rng)]
    degraded = torch.cat([sampler.apply_chain(variant, {}, rng, pipeline_probability=0.2) for variant in variants])
    squares, sharp = (resize_antialiased(frames, WORKING_SIZE) for frames in (degraded, clean))
    rays, sharp_rays = (compute_luma(sample_rays(frames, RAY_COUNT, RADIUS_COUNT)) for frames in (squares, sharp))
    residuals = rays @ get_corrections(rng.device) + (rays - sharp_rays.repeat(2, 1, 1, 1))
    log_errors = (residuals.square().mean((2, 3)) + 1e-5).log()
    log_errors[:, 0] -= MIN_GAIN
    return squares, (-log_errors / TEMPERATURE).softmax(1)
