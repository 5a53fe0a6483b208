"""The module that holds all weights of the default method."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fdd.errors import SettingError
from fdd.fast import version1
from fdd.fast.cameras import CameraSignature
from fdd.fast.expert import Expert
from fdd.fast.families import FAMILIES, Family
from fdd.fast.gate import PATCH_SIZE, Gate, GateConfig
from fdd.runtime.devices import get_fastest_dtype
from fdd.runtime.weights import Network, parse_config

DEFAULT_GATE_CONFIG = GateConfig(
    widths=(32, 48, 96),
    robust=True,
    spacing=PATCH_SIZE,
    conditions=True,
    detectors=True,
    histograms=True,
    scene_bound=True,
    head_widths=(384, 192),
)


@dataclass(frozen=True)
class FastConfig:
    """The families, in the order in which a plan runs their experts, the gate, and experts fitted to a camera."""

    families: tuple[Family, ...] = FAMILIES
    gate: GateConfig = DEFAULT_GATE_CONFIG
    copies: tuple[tuple[str, str], ...] = ()  # the name and the family of each


class FastNetwork(Network):
    """The gate, and an expert for each family. `pipeline` runs them."""

    kind = "fast"
    config_type = FastConfig

    def __init__(self, config: FastConfig) -> None:
        super().__init__()
        self.config = config
        self.families = tuple(family.name for family in config.families)
        self.gate = Gate(config.gate, config.families, dict(config.copies))
        families_by_name = {family.name: family for family in config.families}
        self.experts = nn.ModuleDict(
            {name: Expert(families_by_name[family]) for name, family in self.gate.expert_families.items()}
        )

    @classmethod
    def read_config(cls, fields: Mapping[str, Any], version: int) -> FastConfig:
        fields = version1.upgrade_config(fields) if version == 1 else fields
        families = [parse_config(Family, family_fields) for family_fields in fields["families"]]
        gate = parse_config(GateConfig, fields.get("gate", {}))
        return parse_config(FastConfig, {**fields, "families": families, "gate": gate})

    @classmethod
    def read_tensors(cls, tensors: Mapping[str, Tensor], version: int) -> Mapping[str, Tensor]:
        return version1.upgrade_tensors(tensors) if version == 1 else tensors

    @property
    def expert_names(self) -> tuple[str, ...]:
        """Each family's name, followed by the names of the copies that were fitted to a camera."""
        return tuple(self.gate.expert_families)

    def get_expert(self, name: str) -> Expert:
        """Return the expert of the family `name`, or the copy with that `name`."""
        if name not in self.experts:
            raise SettingError(f"unknown family '{name}'; choose from {', '.join(self.families)}")
        expert = self.experts[name]
        assert isinstance(expert, Expert)
        return expert

    def find_expert_names(self, families: Sequence[str]) -> tuple[str, ...]:
        """Return the experts of the last camera whose plan has exactly `families`, or else the families' experts."""
        for names in reversed(self.config.gate.cameras):
            if [self.get_expert(name).family.name for name in names] == list(families):
                return names
        return tuple(self.get_expert(family).family.name for family in families)

    def copy_expert(self, source: str) -> str:
        """Append a copy of the expert named `source`, and return the copy's name. A plan runs copies in this order."""
        family = self.get_expert(source).family.name
        name = f"{family}-{len(self.config.copies) + 1}"
        self.experts[name] = deepcopy(self.get_expert(source))
        self.config = replace(self.config, copies=(*self.config.copies, (name, family)))
        self._rebuild_gate(self.config.gate, self.gate.state_dict())
        return name

    def set_planning(self, has_planner: bool) -> None:
        """Add an untrained planner to the gate, or remove its planner. Do nothing if `has_planner` already holds."""
        if has_planner != self.config.gate.plans:
            self._rebuild_gate(replace(self.config.gate, plans=has_planner), self.gate.state_dict())

    def add_camera(self, plan: tuple[str, ...], signature: CameraSignature) -> None:
        """Make the gate select `plan` for the frames that match `signature`."""
        state = self.gate.state_dict()
        for field, row in signature._asdict().items():
            name = f"cameras.{field}"
            state[name] = torch.cat([state[name], row[None]]) if name in state else row[None]
        self._rebuild_gate(replace(self.config.gate, cameras=(*self.config.gate.cameras, plan)), state)

    def _rebuild_gate(self, config: GateConfig, state: Mapping[str, Tensor]) -> None:
        self.config = replace(self.config, gate=config)
        self.gate = Gate(config, self.config.families, dict(self.config.copies)).to(self.gate.patch.stem.weight.device)
        self.gate.load_state_dict(state, strict=False)

    def lower_precision(self, device: torch.device) -> None:
        """Cast the experts' U-Nets, which dominate the run time, to the fastest dtype. The rest stays in float32."""
        self.gate.to(memory_format=torch.channels_last)
        for name in self.expert_names:
            self.get_expert(name).trunk.to(get_fastest_dtype(device), memory_format=torch.channels_last)  # type: ignore[call-overload]
