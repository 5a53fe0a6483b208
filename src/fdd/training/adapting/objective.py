"""The training objective of a camera's copies of the experts."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import run_experts
from fdd.training.adapting.criteria import Criterion
from fdd.training.adapting.frames import CROP_PIXELS, WINDOW_PIXELS, CameraFrames
from fdd.training.adapting.search import Steps
from fdd.training.dataset import ImageDataset
from fdd.training.objectives import Objective
from fdd.training.rng import Rng

EMA_DECAY = 0.95  # of a group's mean features
DISTANCE_FLOOR = 0.03  # a distance below this is due to scene content
ANCHOR_WEIGHT, ANCHOR_SCALE = 0.5, 0.05


class CameraObjective(Objective):
    """Minimizes the distance of `criterion`, one frame per step, through the experts that `plans` assigns to it.

    Part of the distance is due to scene content, and minimizing that part would hallucinate other scenes. So each frame
    is anchored to the initial experts' output, and only its group's mean features have to match clean images.
    """

    network: FastNetwork
    validation_steps = 4

    def __init__(
        self, network: FastNetwork, initial_network: FastNetwork, plans: Mapping[Path, Steps], criterion: Criterion
    ) -> None:
        super().__init__(network)
        self.plans, self.criterion = plans, criterion
        self.initial_network = [initial_network]  # in a list, so that it is not registered as a submodule
        self.moving_averages: dict[Steps, tuple[Tensor, int]] = {}

    def forward(self, dataset: ImageDataset, step: int, rng: Rng) -> Tensor:
        assert isinstance(dataset, CameraFrames)
        index = rng.host.randrange(len(dataset.paths))
        steps = self.plans[dataset.paths[index]]
        image, clean = dataset.crop_frame(index, rng, WINDOW_PIXELS if self.criterion.resizes_input else CROP_PIXELS)
        restored = run_experts(self.network, image, steps)
        if clean is not None:
            return self.criterion.compute_distance(self.criterion(restored, clean)).log()
        # Without a random shift, the experts learn checkerboard patterns that exploit the model's strides.
        top, left = (rng.host.randrange(4) for _ in range(2))
        features = self.criterion(functional.pad(restored, (left, -left, top, -top), mode="replicate"), None)
        # Use the group's moving average with this frame's gradient. The frame's own features would pull it toward
        # the reference mean.
        average, count = self.moving_averages.get(steps, (features.detach(), 0))
        distance = self.criterion.compute_distance(average + features - features.detach())
        if torch.is_grad_enabled():  # validation does not update the average
            # Averaging over more than one epoch only adds lag, which makes the experts overshoot.
            decay = min(EMA_DECAY, count / (count + 1), 1 - 1 / len(dataset.paths))
            self.moving_averages[steps] = torch.lerp(features.detach(), average, decay), count + 1
        with torch.no_grad():
            anchor = run_experts(self.initial_network[0], image, steps)
        # The logarithm allows large changes in a few pixels, such as those under dirt, and constrains the rest.
        anchor_loss = ((restored - anchor).abs() / ANCHOR_SCALE).log1p().mean()
        return (distance + DISTANCE_FLOOR).log() + ANCHOR_WEIGHT * anchor_loss
