import pytest
import torch
from conftest import save_image, stack_images

from fdd.fast.gate import GateOutput
from fdd.fast.network import FastConfig, FastNetwork
from fdd.fast.pipeline import run_experts, select_plan
from fdd.fast.planner import get_candidates
from fdd.runtime.weights import load_weights, save_weights
from fdd.training.degradations.chains import DegradationSampler
from fdd.training.examples import Examples
from fdd.training.feature_loss import MOBILENET
from fdd.training.planner_loss import PlannerLoss
from fdd.training.rng import Rng

CANDIDATES = get_candidates(7)


@pytest.fixture(scope="module")
def network():
    """The pretrained experts, with an untrained gate and planner."""
    network = FastNetwork(FastConfig())
    network.set_planning(True)
    network.experts.update(load_weights(FastNetwork).experts)
    return network


def test_candidates_list_each_plan_of_up_to_three_steps_once():
    assert len(CANDIDATES.unique(dim=0)) == len(CANDIDATES) == 1 + 2 * (7 + 21 + 35)
    assert (CANDIDATES > 0).sum(1).bincount().tolist() == [1, 14, 42, 70]


@pytest.mark.parametrize(
    ("degradation_score", "best_index", "threshold", "expected_index"),
    [(0.9, 40, 0.45, 40), (0.4, 40, 0.45, 0), (0.9, 0, 0.45, 0), (0.1, 0, 0, 3)],
)
def test_select_plan_applies_the_threshold_and_is_never_empty_at_zero(
    network, degradation_score, best_index, threshold, expected_index
):
    scores = torch.zeros(1, len(CANDIDATES))
    scores[0, best_index], scores[0, 3] = 2, 1
    gate_output = GateOutput(torch.tensor([degradation_score]), torch.arange(7.0)[None], scores, torch.zeros(1, 0))
    plan = select_plan(network.gate, gate_output, threshold)
    assert torch.equal(plan.strengths[0].ceil(), CANDIDATES[expected_index].ceil())
    assert not expected_index or plan.family_indices == CANDIDATES[expected_index].nonzero().max()


@pytest.mark.slow
def test_recorded_plan_gain_matches_the_measured_error_decrease(network, hub, clean_image, noisy_image):
    hub(f"timm/{MOBILENET}")
    clean, degraded = stack_images(clean_image, noisy_image).split(1)
    loss = PlannerLoss(DegradationSampler())
    outcomes = loss.evaluate_plans(network, Examples(clean, degraded, {"noise": None, "light": None}, {}, {}), Rng("0"))
    gains = dict(
        zip(map(tuple, CANDIDATES[outcomes.plan_indices[0]].tolist()), outcomes.gains[0].tolist(), strict=True)
    )
    input_error, restored_error = loss.error(torch.stack([degraded, run_experts(network, degraded, ["noise"])]), clean)
    assert gains[1, 0, 0, 0, 0, 0, 0] == pytest.approx((input_error - restored_error).item(), abs=0.02)
    assert gains[1, 0, 0, 0, 0, 0, 0] > gains[0.5, 0, 0, 0, 0, 0, 0] > gains[0, 0, 0, 0, 0, 0, 0] == 0
    assert gains[1, 0, 0, 0, 0, 0, 0] > gains[0, 0, 0, 0, 0, 0, 1]
    assert (1, 0, 0, 0, 0, 0, 0.5) in gains


@pytest.mark.slow
def test_training_the_planner_part_adds_a_planner(run_fdd, hub, tmp_path, clean_image):
    hub(f"timm/{MOBILENET}")
    for index in range(2):
        save_image(tmp_path / f"images/{index}.png", clean_image)
    initial_network = load_weights(FastNetwork)
    initial_network.set_planning(False)
    save_weights(initial_network, tmp_path / "start")
    options = ("--preset", "fast", "--part", "planner", "--init", tmp_path / "start", "--steps", 2, "--batch", 1)
    assert run_fdd("train", "filters", tmp_path / "images", "-o", tmp_path / "out", *options)[0] == 0
    gate = load_weights(FastNetwork, tmp_path / "out").gate
    assert gate.planner is not None
    assert torch.equal(gate.patch.stem.weight, initial_network.gate.patch.stem.weight)
