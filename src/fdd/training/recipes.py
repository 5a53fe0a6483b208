"""Building and training an objective from the options of `fdd train`.

Checkpoints store a recipe's fields by name, and compare them on resumption.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from fdd.diffusion.small import SmallPrior, SmallPriorConfig
from fdd.diffusion.yfpn import PRESETS, YFPN
from fdd.errors import SettingError
from fdd.fast.network import FastConfig, FastNetwork
from fdd.runtime.weights import PRETRAINED_DIRECTORY, NetworkT, load_weights
from fdd.training.checkpoints import load_initial_network
from fdd.training.degradations.chains import DegradationSampler
from fdd.training.fast_objective import FastObjective
from fdd.training.feature_loss import FeatureLoss
from fdd.training.frequencymix import apply_frequency_mix, apply_pasta
from fdd.training.loop import TrainingProgress, TrainingRun, train_network
from fdd.training.losses import PaperLoss
from fdd.training.objectives import FilterObjective, Objective, PriorObjective

AUGMENTATIONS = {"frequencymix": apply_frequency_mix, "pasta": apply_pasta}
NOISE_MARGIN = 1.25  # for a prior that is used with guidance; see docs/method.md


@dataclass(frozen=True)
class PriorRecipe:
    """The training options of the small prior. `init` is a weights file to start from, or "shipped"."""

    batch: int = 16
    crop: int = 64
    init: str | None = None
    classes: int = 0

    def build_objective(self, checkpoint: Path) -> Objective:
        """Build the network, resuming the config of `checkpoint` if it exists, and its objective."""
        config = SmallPriorConfig(classes=self.classes, margin=1 if self.classes else NOISE_MARGIN)
        network = _load_network(SmallPrior, config, self.init, checkpoint)
        if network.config.classes != self.classes:
            raise SettingError(f"{self.init} is conditioned on {network.config.classes} classes, not {self.classes}")
        return PriorObjective(network, self.batch, self.crop)


@dataclass(frozen=True)
class FilterRecipe:
    """The training options of a Y-FPN preset or of the default method. An option that is None takes its default."""

    batch: int = 8
    crop: int = 96
    init: str | None = None
    preset: str = "small"
    augmentation: str | None = None
    l1_weight: float | None = None
    ssim_weight: float | None = None
    frequency_weight: float | None = None
    feature_weight: float | None = None
    parts: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()

    def build_objective(self, checkpoint: Path) -> Objective:
        """Build the network, resuming the config of `checkpoint` if it exists, and its objective."""
        weights = {"l1": self.l1_weight, "ssim": self.ssim_weight, "frequency": self.frequency_weight}
        loss_weights = {name: weight for name, weight in weights.items() if weight is not None}
        if self.preset == "fast":
            if loss_weights or self.augmentation:
                raise SettingError("--augmentation and the weights of Eq. 8 are for the presets 'small' and 'paper'")
            feature_loss = FeatureLoss(self.feature_weight) if self.feature_weight else None
            network = _load_network(FastNetwork, FastConfig(), self.init, checkpoint)
            if self.init is None and network.gate.scene is not None:  # pretrained and frozen, even in a new network
                network.gate.scene = load_weights(FastNetwork).gate.scene
            sampler = DegradationSampler(self.left_out)
            return FastObjective(network, self.batch, self.crop, self.parts, feature_loss, sampler)
        if self.parts or self.feature_weight or self.left_out:
            raise SettingError("--part, --leave-out and --feature-weight are for --preset fast")
        if (augment := AUGMENTATIONS.get(self.augmentation or "frequencymix")) is None:
            raise SettingError(f"unknown augmentation '{self.augmentation}'; choose from {', '.join(AUGMENTATIONS)}")
        yfpn = _load_network(YFPN, PRESETS[self.preset], self.init, checkpoint)
        return FilterObjective(yfpn, self.batch, self.crop, augment, PaperLoss(**loss_weights))


def train_recipe(recipe: FilterRecipe | PriorRecipe, run: TrainingRun) -> Iterator[TrainingProgress]:
    """Train with `recipe`. Only the budget may differ between a run and its resumption."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(run.seed)
        objective = recipe.build_objective(run.checkpoint)
    return train_network(objective, run, asdict(recipe))


def _load_network(network_type: type[NetworkT], config: object, init: str | None, checkpoint: Path) -> NetworkT:
    weights = PRETRAINED_DIRECTORY / f"{network_type.kind}.safetensors" if init == "shipped" else init
    return load_initial_network(network_type, config, weights, checkpoint)
