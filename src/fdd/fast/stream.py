"""The default method for consecutive frames, with the plan and the tone smoothed over time."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from fdd.backend import StreamStep
from fdd.fast.gate import GateOutput
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import apply_plan, make_analysis, prepare_gate_inputs, run_gate, select_plan
from fdd.fast.smoothing import FADE_FRAMES, THRESHOLD_HYSTERESIS, CutDetector, MovingAverage
from fdd.fast.tone import make_thumbnail


class FastStream:
    """Called with each (1, 3, H, W) frame in turn. Each expert fades in and out, and a cut resets all state.

    Given `expert_names`, it runs those on every frame, with no gate.
    """

    def __init__(self, network: FastNetwork, threshold: float, expert_names: Sequence[str] = ()) -> None:
        self.network, self.threshold, self.expert_names = network, threshold, expert_names
        self.cut_detector = CutDetector()
        self.thumbnail_averages: dict[str, MovingAverage] = {}
        self._reset()

    def __call__(self, frame: Tensor) -> StreamStep:
        gate = self.network.gate
        analysis = None
        filled, thumbnail = prepare_gate_inputs(gate, frame)
        if self.cut_detector.is_cut(thumbnail):
            self._reset()
        if self.expert_names:
            strengths = torch.ones(1, len(self.expert_names), dtype=torch.float32)
        else:
            latest = zip(self.averages, run_gate(gate, filled, thumbnail), strict=True)
            gate_output = GateOutput(*(average(value) for average, value in latest))
            strengths = self._update_strengths(gate_output)
            analysis = make_analysis(gate_output) if gate.config.conditions else None
        names = self.expert_names or self.network.expert_names
        active_names = [name for name, strength in zip(names, strengths[0].tolist(), strict=True) if strength]
        # An expert that is named twice has a different input in each pass, so the passes cannot share an average.
        self.thumbnail_averages = {
            name: self.thumbnail_averages.get(name, MovingAverage())
            for name in active_names
            if active_names.count(name) == 1
        }
        thumbnails = {name: partial(_smooth_thumbnail, average) for name, average in self.thumbnail_averages.items()}
        restored = apply_plan(self.network, frame, strengths, expert_names=names, thumbnails=thumbnails)
        return StreamStep(restored, bool(active_names), analysis)

    def _reset(self) -> None:
        self.averages = [MovingAverage() for _ in GateOutput._fields]
        self.thumbnail_averages = {}
        self.strengths: Tensor | None = None
        self.candidate_index: Tensor | None = None  # the current plan; None while no expert is selected

    def _update_strengths(self, gate_output: GateOutput) -> Tensor:
        gate = self.network.gate
        threshold = self.threshold
        scores = gate_output.candidate_scores
        if self.candidate_index is not None:
            threshold -= THRESHOLD_HYSTERESIS
            scores = scores + gate.hysteresis * functional.one_hot(self.candidate_index, scores.shape[1])
        strengths = select_plan(gate, gate_output._replace(candidate_scores=scores), threshold).strengths
        self.candidate_index = scores.argmax(1) if strengths.any() else None
        if self.strengths is not None:
            strengths = strengths.clamp(self.strengths - 1 / FADE_FRAMES, self.strengths + 1 / FADE_FRAMES)
        self.strengths = strengths
        return strengths


def _smooth_thumbnail(average: MovingAverage, image: Tensor) -> Tensor:
    return average(make_thumbnail(image))
