"""Saving, loading and migrating the checkpoint of an unfinished training run."""

import io
import pickle
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.optim import Optimizer

from fdd.diffusion.small import SmallPriorConfig
from fdd.errors import TrainingError, WeightsError
from fdd.fast.expert import Expert
from fdd.fast.network import FastNetwork
from fdd.runtime.atomic import write_atomically
from fdd.runtime.weights import Network, NetworkT, load_weights
from fdd.training.muon import make_optimizers

VERSION = 5
VERSION_1_PRIOR_WIDTHS = (32, 64, 96, 96)


def load_initial_network(
    network_type: type[NetworkT], config: object, weights: str | Path | None, checkpoint: Path
) -> NetworkT:
    """Build the network of `checkpoint` if it exists, else load `weights` if given, else build one from `config`."""
    if checkpoint.exists():
        saved = _read_checkpoint(checkpoint)
        # Version 1 stored no config: the default method had only one, and a Y-FPN's follows from the options.
        if saved.get("kind") == network_type.kind or (saved["version"] == 1 and network_type is FastNetwork):
            return network_type(network_type.read_config(saved.get("config", {}), saved["version"]))
        if saved["version"] == 1 and isinstance(config, SmallPriorConfig):
            return network_type(replace(config, widths=VERSION_1_PRIOR_WIDTHS, margin=1.0))
    return network_type(config) if weights is None else load_weights(network_type, weights)


def save_checkpoint(
    path: Path,
    network: Network,
    optimizers: Sequence[Optimizer],
    settings: Mapping[str, Any],
    step: int,
    seconds: float,
) -> None:
    """Write the state that `load_checkpoint` restores."""
    header = {"version": VERSION, "kind": network.kind, "config": asdict(network.config), "settings": settings}
    states = [network.state_dict(), *(optimizer.state_dict() for optimizer in optimizers)]
    file = io.BytesIO()
    torch.save(header | {"step": step, "seconds": seconds, "states": states}, file)
    write_atomically(path, file.getvalue())


def load_checkpoint(
    path: Path, network: Network, optimizers: Sequence[Optimizer], settings: Mapping[str, Any]
) -> tuple[int, float]:
    """Load the network and optimizer states, and return the step count and the elapsed seconds.

    Raise `TrainingError` if `settings` differ from the stored ones.
    """
    saved = _read_checkpoint(path)
    if saved["version"] < 3:  # its model fingerprint hashed bytecode, and cannot be recomputed
        saved["settings"].pop("model", None)
    if "parts" in saved["settings"]:
        saved["settings"]["parts"] = tuple(part for part in saved["settings"]["parts"] if part != "refiner")
    if changed := [name for name, value in saved["settings"].items() if settings.get(name) != value]:
        raise TrainingError(
            f"{path} is from a run with other settings ({', '.join(changed)}); "
            "repeat that run's command, choose another output, or delete the checkpoint"
        )
    tensors, *states = saved["states"]
    network.load_state_dict(network.read_tensors(tensors, saved["version"]))
    for optimizer, state in zip(optimizers, states, strict=True):
        # The parameters that `read_tensors` drops come last.
        (group,) = state["param_groups"]
        parameter_count = len(optimizer.param_groups[0]["params"])
        retained_state = {index: value for index, value in state["state"].items() if index < parameter_count}
        retained_group = group | {"params": group["params"][:parameter_count]}
        optimizer.load_state_dict({"state": retained_state, "param_groups": [retained_group]})
    return saved["step"], saved["seconds"]


def migrate_camera_checkpoint(path: Path, network: FastNetwork, expert_names: Iterable[str]) -> None:
    """Rewrite a camera checkpoint of an older version to match `network`, which may have newer pretrained weights.

    The stored experts' weights go to the copies in `expert_names`. Before version 3, the experts were fitted in place.
    The optimizer moments, which span only a few steps, are reset.
    """
    if not path.exists() or (saved := _read_checkpoint(path))["version"] == VERSION:
        return
    stored = load_initial_network(FastNetwork, None, None, path)
    has_copies = saved["version"] >= 3
    if has_copies and (stored.config == network.config or stored.config.copies != network.config.copies):
        return  # `load_checkpoint` resumes it, or reports the changed plans
    migrated = deepcopy(network)
    stored.load_state_dict(stored.read_tensors(saved["states"][0], saved["version"]))
    for name in expert_names:
        expert = migrated.get_expert(name)
        _load_older_expert(expert, stored.get_expert(name if has_copies else expert.family.name))
    outdated_settings = () if has_copies else ("model", "plans")
    settings = {name: value for name, value in saved["settings"].items() if name not in outdated_settings}
    optimizers = make_optimizers(migrated, settings["learning_rate"])
    save_checkpoint(path, migrated, optimizers, settings, saved["step"], saved["seconds"])


def _load_older_expert(expert: Expert, stored: Expert) -> None:
    """Load `stored` into `expert`, if they differ at most by a radial deconvolution. Its inputs get zero weights."""
    if expert.family not in (stored.family, replace(stored.family, radial=True)):
        return
    added_channel_count = expert.trunk.stem.in_channels - stored.trunk.stem.in_channels
    stem_weight = functional.pad(stored.trunk.stem.weight, (0, 0, 0, 0, 0, added_channel_count))
    expert.load_state_dict(expert.state_dict() | stored.state_dict() | {"trunk.stem.weight": stem_weight})


def _read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        saved: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
        version = saved["version"]
    except (OSError, RuntimeError, EOFError, KeyError, TypeError, pickle.UnpicklingError) as error:
        raise WeightsError(f"{path} is not a readable checkpoint; delete it to restart training") from error
    if version > VERSION:
        raise WeightsError(f"{path} has format {version}, from a newer fdd; upgrade fdd to resume it")
    return saved
