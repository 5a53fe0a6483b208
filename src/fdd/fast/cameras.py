"""The part of an adapted gate that recognizes the degradation of each camera that it was fitted to."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class CameraSignature(NamedTuple):
    """The distribution of one camera's degraded frames in the gate's pooled features.

    The field names are also the buffer names of `CameraClassifier`, so weights files depend on them.
    """

    centre: Tensor  # (features,): their mean
    reach: Tensor  # (features,): the radius of the accepted region, as a root mean square distance from `centre`
    weight: Tensor  # (features,): the direction that separates them from clean frames of the same scenes
    margin: Tensor  # (): the linear classifier's logit at `centre`
    least_damage: Tensor  # (): the logit of the degradation score of the mildest frames


class CameraClassifier(nn.Module):
    """Maps (B, features) and the (B,) degradation logit to (B, cameras) logits of each camera's degradation.

    A frame must pass three tests, since a linear classifier alone is arbitrary far from its training data.
    """

    def __init__(self, feature_count: int, camera_count: int) -> None:
        super().__init__()
        self.centre, self.reach, self.weight = (nn.Buffer(torch.ones(camera_count, feature_count)) for _ in range(3))
        self.margin, self.least_damage = (nn.Buffer(torch.ones(camera_count)) for _ in range(2))

    def forward(self, features: Tensor, degradation_logit: Tensor) -> Tensor:
        offsets = features[:, None] - self.centre
        linear_logits = (offsets * self.weight).sum(2) + self.margin
        proximity_logits = 4 * (1 - (offsets / self.reach).square().mean(2))
        severity_logits = degradation_logit[:, None] - self.least_damage
        return torch.minimum(torch.minimum(linear_logits, proximity_logits), severity_logits)
