"""The optimizers. Muon on the hidden weights trains these networks about three times faster than AdamW."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fdd.runtime.devices import get_fastest_dtype

# `_is_hidden_weight` matches these against parameter names. Checkpoints store each optimizer's state by position, so a
# rename that moves a parameter to the other optimizer invalidates them.
MODULATION_SUBSTRING = "modulation"
OUTPUT_WEIGHT_SUFFIX = "head.weight"
MIN_HIDDEN_WIDTH = 16


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with an orthogonalized update (Jordan et al. 2024), scaled to match an Adam update.

    `torch.optim.Muon` accepts only matrices. This class flattens a convolution's weight to one.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, momentum: float = 0.9, decay: float = 0.02) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum, "decay": decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                gradient = weight.grad.flatten(1)
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(gradient)
                velocity = self.state[weight]["velocity"].lerp_(gradient, 1 - group["momentum"])
                update = orthogonalize_matrix(gradient.lerp(velocity, group["momentum"])).reshape(weight.shape)
                weight.mul_(1 - group["lr"] * group["decay"])
                weight.add_(update, alpha=-group["lr"] * 0.2 * max(gradient.shape) ** 0.5)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move every singular value of `matrix` close to one, with five Newton-Schulz iterations."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = ((matrix.T if is_tall else matrix) / (matrix.norm() + 1e-12)).to(get_fastest_dtype(matrix.device))
    for _ in range(5):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return wide.T if is_tall else wide


def make_optimizers(network: nn.Module, lr: float) -> list[torch.optim.Optimizer]:
    """Return Muon for the hidden weights, and Adam for biases, modulations, and input and output layers."""
    hidden: list[Tensor] = []
    remaining: list[Tensor] = []
    for name, parameter in network.named_parameters():
        (hidden if _is_hidden_weight(name, parameter) else remaining).append(parameter)
    return [Muon(hidden, lr), torch.optim.Adam(remaining, lr / 2, betas=(0.9, 0.99), foreach=True)]


def _is_hidden_weight(name: str, parameter: Tensor) -> bool:
    if MODULATION_SUBSTRING in name or name.endswith(OUTPUT_WEIGHT_SUFFIX):
        return False
    return parameter.ndim > 1 and min(parameter.shape[:2]) >= MIN_HIDDEN_WIDTH
