"""The planner's loss: the measured gain of each plan on an image, without labels or a task model."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fdd.errors import import_optional
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import prepare_gate_inputs, run_experts
from fdd.fast.planner import get_candidates
from fdd.runtime.devices import enable_mixed_precision
from fdd.training.dataset import ImageDataset
from fdd.training.degradations.chains import DegradationSampler
from fdd.training.examples import Examples, sample_examples
from fdd.training.feature_loss import MOBILENET
from fdd.training.rng import Rng

FEATURE_FLOOR, PIXEL_FLOOR = 0.01, 1e-4  # smaller errors have little effect
MAX_PLAN_COUNT = 24  # evaluated per image
SELECTION_WEIGHT = 0.1
MIN_GAIN = -3.0  # differences between plans that are this harmful do not affect the selection
# The measured gain favors conservative plans more than task models do: a blend of two estimates lowers the error
# without restoring anything, and slightly misplaced sharp detail raises it.
BLEND_PENALTY = 0.2
DETAIL_BONUS = 0.15
# Real lighting varies more than the synthetic data's, and a wrong tone does the most harm. So `light` is penalized
# until the gate's score is confident.
UNCERTAINTY_PENALTY = 1.5
UNCERTAIN_SCORE, CONFIDENT_SCORE = 0.42, 0.5
REPLAY_SIZE = 2**16
REPLAY_BATCH_SIZE = 256


class Outcomes(NamedTuple):
    """The gate's logits for a batch, the indices of the candidates evaluated on each image, and their gains."""

    logits: Tensor  # (B, 1 + families)
    plan_indices: Tensor  # (B, MAX_PLAN_COUNT), padded with 0, the index of the empty plan
    gains: Tensor  # (B, MAX_PLAN_COUNT)


class PerceptualError(nn.Module):
    """The mean log error in the pixels and in MobileNetV3's first four feature maps."""

    def __init__(self) -> None:
        super().__init__()
        create_model = import_optional("timm", "models").create_model
        self.network = create_model(MOBILENET, pretrained=True, features_only=True, out_indices=(0, 1, 2, 3))
        self.network.blocks = self.network.blocks[:5]
        self.network.eval().requires_grad_(False)

    def forward(self, results: Tensor, clean: Tensor) -> Tensor:
        """Return the (plans, B) errors of the (plans, B, 3, H, W) `results`."""
        images = torch.cat([clean[None], results])
        normalized = ((images.flatten(0, 1) - 0.45) / 0.225).contiguous(memory_format=torch.channels_last)
        with enable_mixed_precision(clean.device):
            feature_maps = [maps.unflatten(0, images.shape[:2]) for maps in self.network(normalized)]
        errors = [
            _compute_energy(maps[1:] - maps[:1]) / _compute_energy(maps[:1]) + FEATURE_FLOOR for maps in feature_maps
        ]
        return torch.stack([*errors, _compute_energy(results - clean) + PIXEL_FLOOR]).log().mean(0)


class PlannerLoss(nn.Module):
    """Evaluates plans on a few new images per step. That is slow, so the loss is computed on a replay buffer."""

    def __init__(self, sampler: DegradationSampler) -> None:
        super().__init__()
        self.sampler = sampler
        self.error = PerceptualError()
        self.replay: list[Outcomes] = []

    def forward(self, network: FastNetwork, dataset: ImageDataset, step: int, batch: int, rng: Rng) -> Tensor:
        size = rng.host.choices((32, 64, 128, 192), (0.5, 0.5, 5, 4))[0]
        examples = sample_examples(dataset, self.sampler, step, batch, size, clean_fraction=0.12, rng=rng)
        outcomes = self.evaluate_plans(network, examples, rng)
        if torch.is_grad_enabled():  # validation does not use the replay buffer
            self.replay += [Outcomes(*row) for row in zip(*(field.split(1) for field in outcomes), strict=True)]
            del self.replay[:-REPLAY_SIZE]
            rows = rng.host.choices(self.replay, k=REPLAY_BATCH_SIZE)
            outcomes = Outcomes(*map(torch.cat, zip(*rows, strict=True)))
        return compute_outcome_loss(network, outcomes)

    @torch.no_grad()
    def evaluate_plans(self, network: FastNetwork, examples: Examples, rng: Rng) -> Outcomes:
        """Evaluate the planner's top plans, every plan made of the families that are present, and a random one."""
        gate = network.gate
        assert gate.planner is not None
        candidates = get_candidates(len(network.families))
        logits, _ = gate.classify(gate.extract_features(*prepare_gate_inputs(gate, examples.degraded)))
        is_absent = torch.tensor([name not in examples.levels for name in network.families])
        utilities = gate.planner(logits) - gate.planner.compute_costs(logits.device)
        top_indices = utilities[:, 1:].argmax(1).cpu() + 1
        random_index = rng.host.randint(1, 2 * len(is_absent))
        rows = [*candidates[top_indices], *candidates[~candidates[:, is_absent].any(1)], candidates[random_index]]
        results = _run_plans(network, examples.degraded, (tuple(row.nonzero()[:, 0].tolist()) for row in rows))
        plans = [(steps, 1.0) for steps in results] + [(steps, 0.5) for steps in results if steps]
        plans = plans[:MAX_PLAN_COUNT]
        images = [torch.lerp(results[steps[:-1]], results[steps], strength) for steps, strength in plans]
        errors = self.error(torch.stack(images), examples.clean).T
        indices = torch.tensor([_find_candidate_index(candidates, *plan) for plan in plans], device=logits.device)
        padding = (0, MAX_PLAN_COUNT - len(plans))
        tried = functional.pad(indices, padding).expand(len(logits), -1)
        return Outcomes(logits, tried, functional.pad(errors[:, :1] - errors, padding))


def compute_outcome_loss(network: FastNetwork, outcomes: Outcomes) -> Tensor:
    """Return the regression error of each plan's gain, plus a selection loss.

    The differences between one image's plans determine the selection, so their error has the larger weight. The highest
    of 127 estimates is too often that of a plan that was not evaluated, so the selection has its own cross-entropy
    against the best evaluated plans.
    """
    assert network.gate.planner is not None
    mask = (outcomes.plan_indices > 0).float()
    gains = outcomes.gains + _compute_gain_corrections(network, outcomes)
    predicted = network.gate.planner(outcomes.logits)
    costs = network.gate.planner.compute_costs(mask.device)
    error = predicted.gather(1, outcomes.plan_indices) - gains.clamp(min=MIN_GAIN)
    weights = mask * (0.2 + (2 * (gains - gains.amax(1, keepdim=True))).exp())
    mean_error = (error * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    absolute, relative = (
        functional.smooth_l1_loss(residual, 0 * residual, reduction="none", beta=0.3)
        for residual in (error, error - mean_error)
    )
    is_padding = functional.pad(outcomes.plan_indices[:, 1:] == 0, (1, 0))
    targets = ((gains - costs[outcomes.plan_indices]) / 0.08).masked_fill(is_padding, -torch.inf).softmax(1)
    log_probabilities = ((predicted - costs) / 0.15).log_softmax(1).gather(1, outcomes.plan_indices)
    selection_loss = -(targets * log_probabilities).sum(1).mean()
    regression_loss = ((mask * absolute).sum() + 3 * (weights * relative).sum()) / mask.sum()
    return regression_loss + SELECTION_WEIGHT * selection_loss


def _compute_gain_corrections(network: FastNetwork, outcomes: Outcomes) -> Tensor:
    """Return (B, MAX_PLAN_COUNT) corrections from each plan's measured gain to its value for a task model."""
    families = network.config.families
    strengths = get_candidates(len(families)).to(outcomes.plan_indices.device)[outcomes.plan_indices]
    detail_steps = strengths[..., [not (family.tone or family.amplify) for family in families]].ceil().sum(2)
    light_steps = strengths[..., [family.name == "light" for family in families]].ceil().sum(2)
    scores = outcomes.logits[:, :1].sigmoid()
    uncertainty = ((CONFIDENT_SCORE - scores) / (CONFIDENT_SCORE - UNCERTAIN_SCORE)).clamp(0, 1)
    is_blended = (strengths == 0.5).any(2)
    return DETAIL_BONUS * detail_steps - BLEND_PENALTY * is_blended - UNCERTAINTY_PENALTY * uncertainty * light_steps


def _run_plans(network: FastNetwork, images: Tensor, plans: Iterable[tuple[int, ...]]) -> dict[tuple[int, ...], Tensor]:
    """Return the result of each plan and of each of its prefixes. A shared prefix runs once."""
    results: dict[tuple[int, ...], Tensor] = {(): images}
    for steps in (plan[:length] for plan in plans for length in range(1, len(plan) + 1)):
        if steps not in results:
            results[steps] = run_experts(network, results[steps[:-1]], [network.families[steps[-1]]])
    return results


def _find_candidate_index(candidates: Tensor, steps: tuple[int, ...], strength: float) -> int:
    row = torch.zeros(candidates.shape[1])
    row[list(steps)] = 1
    row[list(steps[-1:])] = strength
    return int((candidates == row).all(1).nonzero())


def _compute_energy(maps: Tensor) -> Tensor:
    return (maps * maps).sum((2, 3, 4)).float() / maps.shape[2:].numel()
