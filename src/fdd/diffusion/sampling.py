"""The guided sampling loop (Eq. 1-4). Methods differ only in the prior, the guide and the levels that they pass."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fdd.diffusion.schedule import Level

NoisePredictor = Callable[[Tensor, Tensor], Tensor]
"""Maps (B, 3, H, W) and (B,) timesteps to the predicted noise, optionally followed by ADM's three variance channels."""


@dataclass(frozen=True)
class Step:
    """One reverse diffusion step, as passed to a `Guide`. Images are (B, 3, H, W), on the scale of [-1, 1].

    Attributes:
        noisy: the current sample, x_t.
        clean: the clean estimate of Eq. 2, clipped to [-1, 1].
        proposal: the unguided sample of x_{t-1}, from Eq. 1.
        clean_share: the (B, 1, 1, 1) coefficient of `clean` in `proposal`. It is 1 on the last step.
        next_level: the noise level of x_{t-1}, with `timestep`, `alpha_bar` and `add_noise(clean, noise)`. None on the
            last step.
        noise: the seeded iterator of (1, 3, H, W) Gaussian noise, for a guide that needs random numbers.
        span: the number of steps of the full schedule that this one replaces, which exceeds 1 only with a `stride`.
            A guide should apply that many steps' correction.
    """

    noisy: Tensor
    clean: Tensor
    proposal: Tensor
    clean_share: Tensor
    next_level: Level | None
    noise: Iterator[Tensor]
    span: int = 1


class Guide(Protocol):
    """The protocol of a guide: a callable that corrects each unguided `Step`, and has `needs_gradient`.

    `Restorer(guide=...)` takes a function, or a class, that builds one from each input batch in [-1, 1].
    """

    @property
    def needs_gradient(self) -> bool:
        """Whether `Step.clean` must be differentiable with respect to `Step.noisy`."""

    def __call__(self, step: Step, /) -> Tensor:
        """Return x_{t-1}, shaped like `step.proposal`. Returning `step.proposal` applies no guidance."""


def run_reverse_step(
    predict: NoisePredictor,
    guide: Guide,
    noisy: Tensor,
    level: Level,
    next_level: Level | None,
    noise: Iterator[Tensor],
) -> Tensor:
    """Take one ancestral step from `level` to `next_level`, then apply the guide's correction."""
    with torch.set_grad_enabled(guide.needs_gradient or torch.is_grad_enabled()):
        if guide.needs_gradient:
            noisy = noisy.detach().requires_grad_()
        prediction = predict(noisy, level.timestep)
        clean = level.remove_noise(noisy, prediction[:, :3]).clamp(-1, 1)
        if next_level is None:
            proposal, clean_coefficient = clean, torch.ones_like(level.alpha_bar)
        else:
            alpha_bar, next_alpha_bar = level.alpha_bar, next_level.alpha_bar
            beta = 1 - alpha_bar / next_alpha_bar
            clean_coefficient = beta * next_alpha_bar.sqrt() / (1 - alpha_bar)
            noisy_coefficient = (1 - next_alpha_bar) * (1 - beta).sqrt() / (1 - alpha_bar)
            mean = clean_coefficient * clean + noisy_coefficient * noisy
            variance = beta * (1 - next_alpha_bar) / (1 - alpha_bar)
            if prediction.shape[1] == 6:
                variance = torch.lerp(variance.log(), beta.log(), (prediction[:, 3:].detach() + 1) / 2).exp()
            proposal = torch.addcmul(mean, variance.sqrt(), next(noise))
        step = Step(
            noisy=noisy,
            clean=clean,
            proposal=proposal,
            clean_share=clean_coefficient,
            next_level=next_level,
            noise=noise,
            span=level.span,
        )
        result = guide(step)
    return result.detach() if guide.needs_gradient else result


def generate_trajectory(
    predict: NoisePredictor, guide: Guide, image: Tensor, levels: Sequence[Level], noise: Iterator[Tensor]
) -> Iterator[Tensor]:
    """Add noise to `image`, (B, 3, H, W) in [-1, 1], up to `levels[0]`, and yield it after each reverse step."""
    noisy = levels[0].add_noise(image, next(noise))
    for level, next_level in zip(levels, [*levels[1:], None], strict=True):
        noisy = run_reverse_step(predict, guide, noisy, level, next_level, noise)
        yield noisy


def sample_images(
    predict: NoisePredictor, guide: Guide, image: Tensor, levels: Sequence[Level], noise: Iterator[Tensor]
) -> Tensor:
    """Return the last sample of `generate_trajectory`. Both `image` and the result are in [0, 1]."""
    (last,) = deque(generate_trajectory(predict, guide, 2 * image - 1, levels, noise), maxlen=1)
    return (last + 1) / 2
