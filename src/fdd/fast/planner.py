"""The candidate plans that the gate selects from, and the network that predicts the gain of each."""

from functools import cache
from itertools import combinations

import numpy as np
import torch
from torch import Tensor, nn

from fdd.runtime.devices import to_device

MAX_STEPS = 3
STEP_COST = 0.06  # the minimum gain that justifies one more expert's run time
HIDDEN_WIDTH = 128


@cache
def make_candidate_table(family_count: int) -> np.ndarray:
    """Return the (candidates, family_count) strengths of every plan.

    The first is empty. The others have one to three experts in order, the last at full or half strength.

    >>> make_candidate_table(2).tolist()
    [[0.0, 0.0], [1.0, 0.0], [0.5, 0.0], [0.0, 1.0], [0.0, 0.5], [1.0, 1.0], [1.0, 0.5]]
    """
    rows = [[0.0] * family_count]
    for step_count in range(1, MAX_STEPS + 1):
        for *earlier, last in combinations(range(family_count), step_count):
            for strength in (1, 0.5):
                row = [1.0 if index in earlier else 0.0 for index in range(family_count)]
                row[last] = strength
                rows.append(row)
    return np.array(rows, np.float32)


def get_candidates(family_count: int) -> Tensor:
    """Return the cached `make_candidate_table` as a tensor on the host."""
    return torch.from_numpy(make_candidate_table(family_count))


class Planner(nn.Module):
    """Maps the gate's (B, 1 + families) logits to the (B, candidates) decrease in log error under each plan.

    One network scores every plan from its strengths, so it generalizes between similar plans. Training outcomes are
    expensive, and with more inputs than these it overfits the few thousand that there are.
    """

    def __init__(self, family_count: int) -> None:
        super().__init__()
        self.family_count = family_count
        self.image = nn.Sequential(
            nn.Linear(2 + 2 * family_count, HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH)
        )
        self.plan = nn.Linear(2 * family_count, HIDDEN_WIDTH, bias=False)
        self.gain = nn.Sequential(
            nn.ReLU(), nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH // 2), nn.ReLU(), nn.Linear(HIDDEN_WIDTH // 2, 1)
        )

    def forward(self, logits: Tensor) -> Tensor:
        strengths = to_device(get_candidates(self.family_count), logits.device)
        plans = self.plan(2 * torch.cat([strengths, strengths.ceil()], 1))
        image = self.image(torch.cat([4 * logits.sigmoid() - 1, logits.clamp(min=-7) / 3], 1))[:, None]
        return (self.gain(image + plans) - self.gain(image))[..., 0]

    def compute_costs(self, device: torch.device) -> Tensor:
        """Return the (candidates,) penalty for each plan's step count."""
        return STEP_COST * to_device(get_candidates(self.family_count), device).ceil().sum(1)
