"""Conversion of the default method's weights and checkpoints from format version 1."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

# A version 1 checkpoint does not store its config. This is the only one that any command could train.
DEFAULT_CONFIG: dict[str, Any] = {
    "families": ["noise", "blur", "distortion", "weather", "light", "digital", "grain"],
    "toned": ["weather", "light"],
    "deconvolved": ["blur"],
    "faint": ["grain"],
    "hedged": ["digital"],
    "widths": [32, 64, 96, 128],
    "faint_widths": [32, 48, 64, 64],
}


def upgrade_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a list of families for each component to one record for each family."""
    config = DEFAULT_CONFIG | dict(stored)
    keys_by_field = {"tone": "toned", "deblur": "deconvolved", "amplify": "faint", "blend": "hedged"}
    return {
        "families": [
            {"name": name, "widths": config["faint_widths" if name in config["faint"] else "widths"]}
            | {field: name in config[key] for field, key in keys_by_field.items()}
            for name in config["families"]
        ]
    }


def upgrade_tensors(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the gate's tensors, keeping their order, and drop those of the diffusion stage, which were last."""
    return {
        name.replace("inspector.", "gate.", 1): tensor
        for name, tensor in stored.items()
        if not name.startswith("refiner.")
    }
