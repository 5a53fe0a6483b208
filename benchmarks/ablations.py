"""Variants of the default method with one part of its planning disabled. Nothing is retrained."""

from collections.abc import Callable, Iterator

from torch import Tensor

from fdd import Restorer
from fdd.evaluation.methods import Method
from fdd.fast.planner import get_candidates

EXCLUDED_GAIN = -100


def make_ablations(weights: str | None) -> Iterator[Method]:
    """Yield one method for each ablation."""
    yield _make_restricted_method("one step at most", weights, lambda plans: (plans > 0).sum(1) > 1)
    yield _make_restricted_method("full strength only", weights, lambda plans: (plans == 0.5).any(1))
    restorer = Restorer(weights=weights, device="cpu")
    restorer.backend.network.set_planning(False)
    yield Method("the most probable family, with no planner", lambda images: restorer(images))


def _make_restricted_method(name: str, weights: str | None, is_excluded: Callable[[Tensor], Tensor]) -> Method:
    """Return a method whose planner never selects the candidate plans for which `is_excluded` is true."""
    restorer = Restorer(weights=weights, device="cpu")
    network = restorer.backend.network
    excluded_mask = is_excluded(get_candidates(len(network.families)))
    network.gate.planner.register_forward_hook(
        lambda _module, _inputs, gains: gains.masked_fill(excluded_mask, EXCLUDED_GAIN)
    )
    return Method(name, lambda images: restorer(images))
