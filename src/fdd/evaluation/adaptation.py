"""Test-time adaptation and the PGD attack. Each takes one (1, 3, H, W) image, and leaves the task model unchanged."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from fdd.diffusion.schedule import Level
from fdd.diffusion.small import SmallPrior
from fdd.errors import SettingError
from fdd.evaluation.tasks.segmentation import IGNORED
from fdd.runtime.devices import enable_mixed_precision
from fdd.task_models.model import TaskModel
from fdd.training.rng import Rng

TENT_STEPS = 10
TENT_LEARNING_RATE = 1e-4
TTA_UPDATES = 5
TTA_PAIRS = 180  # of noise and timestep, per update
TTA_LEARNING_RATE = 8e-5
TTA_CROP_SIZE = 64
TTA_BATCH_SIZE = 30
PGD_STEPS = 10
PGD_EPSILONS = {1: 1, 2: 2, 3: 4, 4: 6, 5: 8}  # the L-infinity bound by severity, in 8-bit levels
NORMALIZATION_LAYERS = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)


def ensemble_logits(first: Tensor, second: Tensor) -> Tensor:
    """Return logits for the sum of two predictions' probabilities (DDA's self-ensembling). Classes are on axis 1."""
    return torch.logaddexp(first.log_softmax(1), second.log_softmax(1))


def run_tent(model: TaskModel, image: Tensor) -> Tensor:
    """Run TENT (Wang et al. 2021) on one image: minimize entropy over the normalization layers' scale and shift.

    For segmentation, batch normalization uses the image's statistics, as in the paper. A classifier keeps its running
    statistics, because normalizing with those of one image would remove its class information.
    """
    module = require_torch_module(model, "tent")
    norms = [layer for layer in module.modules() if isinstance(layer, NORMALIZATION_LAYERS)]
    parameters = [parameter for layer in norms for parameter in layer.parameters(recurse=False)]
    if not parameters:
        raise SettingError("tent adapts normalization layers, and this model has none")
    with _make_temporarily_trainable(module, parameters) as hooks:
        if model.task == "segmentation":
            hooks += [
                layer.register_forward_pre_hook(_enable_batch_statistics)
                for layer in norms
                if isinstance(layer, nn.BatchNorm2d)
            ]
        optimizer = torch.optim.Adam(parameters, TENT_LEARNING_RATE)
        for _ in range(TENT_STEPS):
            log_probabilities = model(image).log_softmax(1)
            entropy = -(log_probabilities.exp() * log_probabilities).sum(1).mean()
            entropy.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model(image).detach()


def run_diffusion_tta(model: TaskModel, prior: SmallPrior, image: Tensor, seed: int) -> Tensor:
    """Run Diffusion-TTA (Prabhudesai et al. 2023): tune the model on the denoising loss of a conditional `prior`.

    Each pair of noise and timestep is applied to a random crop of the size that the small prior is trained on.
    """
    module = require_torch_module(model, "diffusion-tta")
    rng = Rng(f"diffusion-tta/{seed}", image.device)
    with _make_temporarily_trainable(module, list(module.parameters())):
        optimizer = torch.optim.AdamW(module.parameters(), TTA_LEARNING_RATE)
        for _ in range(TTA_UPDATES):
            condition = prior.embed_labels(model(image).softmax(1), image.shape[-2:])
            leaf = condition.detach().requires_grad_()
            for _ in range(TTA_PAIRS // TTA_BATCH_SIZE):
                _compute_denoising_loss(prior, torch.cat([2 * image - 1, leaf], 1), rng).backward()
            condition.backward(leaf.grad)
            optimizer.step()
            optimizer.zero_grad()
        return model(image).detach()


def run_pgd_attack(model: TaskModel, image: Tensor, label: Tensor, severity: int, seed: int) -> Tensor:
    """Run an L-infinity PGD attack (Madry et al. 2018) on the task model alone, with no restorer in the gradient."""
    require_torch_module(model, "pgd")
    epsilon = PGD_EPSILONS[severity] / 255
    delta = epsilon * (2 * Rng(f"pgd/{seed}", image.device).rand(*image.shape) - 1)
    with torch.enable_grad():
        for _ in range(PGD_STEPS):
            attacked = (image + delta).clamp(0, 1).requires_grad_()
            logits = model(attacked)
            if logits.ndim == 4:
                logits = functional.interpolate(logits, label.shape[-2:], mode="bilinear")
            loss = functional.cross_entropy(logits, label, ignore_index=IGNORED, reduction="sum")
            delta = (delta + epsilon / 4 * torch.autograd.grad(loss, attacked)[0].sign()).clamp(-epsilon, epsilon)
    return (255 * (image + delta).clamp(0, 1)).round() / 255


def require_torch_module(model: TaskModel | None, method_name: str) -> nn.Module:
    """Return the model's `nn.Module`. Raises `SettingError` unless it is a PyTorch segmenter or classifier."""
    if model is None or model.module is None or model.task not in ("segmentation", "classification"):
        raise SettingError(f"{method_name} needs a PyTorch model for segmentation or classification")
    return model.module


def _compute_denoising_loss(prior: SmallPrior, inputs: Tensor, rng: Rng) -> Tensor:
    height, width = (min(TTA_CROP_SIZE, size) for size in inputs.shape[-2:])
    corners = [
        (rng.host.randint(0, inputs.shape[-2] - height), rng.host.randint(0, inputs.shape[-1] - width))
        for _ in range(TTA_BATCH_SIZE)
    ]
    crops = torch.cat([inputs[..., top : top + height, left : left + width] for top, left in corners])
    timestep = (rng.rand(TTA_BATCH_SIZE) * len(prior.alpha_bars)).long()
    noise = rng.randn(TTA_BATCH_SIZE, 3, height, width)
    noisy = Level.from_timesteps(prior.alpha_bars, timestep).add_noise(crops[:, :3], noise)
    with enable_mixed_precision(inputs.device):
        return (prior(noisy, timestep, crops[:, 3:]) - noise).square().mean()


@contextmanager
def _make_temporarily_trainable(
    module: nn.Module, parameters: Sequence[nn.Parameter]
) -> Iterator[list[torch.utils.hooks.RemovableHandle]]:
    """Make only `parameters` trainable. On exit, restore all weights and flags, and remove the yielded list's hooks."""
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    requires_grad_flags = [parameter.requires_grad for parameter in module.parameters()]
    hooks: list[torch.utils.hooks.RemovableHandle] = []
    module.requires_grad_(False)
    try:
        for parameter in parameters:
            parameter.requires_grad_()
        with torch.enable_grad():
            yield hooks
    finally:
        for hook in hooks:
            hook.remove()
        module.eval().load_state_dict(state)
        for parameter, flag in zip(module.parameters(), requires_grad_flags, strict=True):
            parameter.requires_grad_(flag)


def _enable_batch_statistics(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    # A globally pooled branch has one value per channel, and so no statistics.
    layer.training = inputs[0][0, 0].numel() > 1
