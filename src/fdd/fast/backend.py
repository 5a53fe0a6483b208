"""The default method as a backend of `Restorer`."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fdd.backend import Analysis, Backend, Restoration, StreamStep, Treatment
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import apply_plan, make_analysis, make_plan, prepare_gate_inputs, run_gate
from fdd.fast.stream import FastStream
from fdd.runtime.weights import load_weights


class FastBackend(Backend):
    """Runs the experts that the gate plans at `threshold`, or those of `families` in order on every image."""

    def __init__(self, network: FastNetwork, threshold: float, families: Sequence[str] = ()) -> None:
        super().__init__()
        self.network, self.threshold, self.families = network, threshold, tuple(families)
        self.expert_names = network.find_expert_names(families) if families else network.expert_names
        # A gate from format 1 or 2 does not classify conditions, so the pretrained gate does that.
        self.condition_gate = None if network.config.gate.conditions else load_weights(FastNetwork).gate

    def restore(self, images: Tensor) -> Restoration:
        if self.families:
            strengths = torch.ones(len(images), len(self.families), dtype=torch.float32)
            scores, main_families = None, [self.families[0]] * len(images)
        else:
            scores, family_indices, strengths = make_plan(self.network, images, self.threshold)
            main_families = [self.network.families[index] for index in family_indices.tolist()]
        families = [self.network.get_expert(name).family.name for name in self.expert_names]
        plans = [
            tuple(Treatment(family, strength) for family, strength in zip(families, row, strict=True) if strength)
            for row in strengths.tolist()
        ]
        restored = apply_plan(self.network, images, strengths, self.expert_names)
        return Restoration(restored, repaired=strengths.any(1), damage=scores, families=main_families, plans=plans)

    def score_images(self, images: Tensor) -> tuple[Tensor, list[str]]:
        """Return the (B,) degradation scores and each image's main family."""
        scores, family_indices, _ = make_plan(self.network, images, self.threshold)
        return scores, [self.network.families[index] for index in family_indices.tolist()]

    def analyze(self, images: Tensor) -> Analysis:
        gate = self.condition_gate or self.network.gate
        analysis = make_analysis(run_gate(gate, *prepare_gate_inputs(gate, images)))
        if self.condition_gate is None:
            return analysis
        scores, _ = self.score_images(images)
        return analysis._replace(damage=scores)

    def open_stream(self) -> Callable[[Tensor], StreamStep]:
        return FastStream(self.network, self.threshold, self.expert_names if self.families else ())


def load_backend(
    weights: str | Path | None, device: torch.device, threshold: float, families: Sequence[str] = ()
) -> FastBackend:
    """Return the backend for the file `weights`, on `device` and in its fastest precision."""
    with torch.inference_mode(False):
        backend = FastBackend(load_weights(FastNetwork, weights), threshold, families).requires_grad_(False)
        backend.network.lower_precision(device)
        return backend.to(device)
