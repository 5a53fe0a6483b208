"""Weights files: safetensors whose header has the config that rebuilds the network."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from fdd.errors import WeightsError
from fdd.runtime.atomic import write_atomically

FORMAT_VERSION = 5
PRETRAINED_DIRECTORY = Path(__file__).parent.with_name("shipped")


class Network(nn.Module):
    """A module built from one frozen dataclass, so that its config and tensors are sufficient to save and load it."""

    kind: ClassVar[str]
    config_type: ClassVar[type]
    config: Any

    @classmethod
    def read_config(cls, fields: Mapping[str, Any], version: int) -> Any:
        """Return the config that a file of format `version` stores as `fields`."""
        return parse_config(cls.config_type, fields)

    @classmethod
    def read_tensors(cls, tensors: Mapping[str, Tensor], version: int) -> Mapping[str, Tensor]:
        """Return the state dict that a file of format `version` stores as `tensors`."""
        return tensors


NetworkT = TypeVar("NetworkT", bound=Network)
ConfigT = TypeVar("ConfigT")


def parse_config(config_type: type[ConfigT], fields: Mapping[str, Any]) -> ConfigT:
    """Build a frozen dataclass from its JSON `fields`, converting lists to tuples."""
    return config_type(**{key: _convert_lists_to_tuples(value) for key, value in fields.items()})


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


def save_weights(network: Network, path: Path) -> None:
    """Write `network` in half precision, with its kind, config and the format version in the header."""
    header = {"version": FORMAT_VERSION, "kind": network.kind, "config": dataclasses.asdict(network.config)}
    tensors = {name: value.to("cpu", torch.float16).contiguous() for name, value in network.state_dict().items()}
    write_atomically(path, safetensors.torch.save(tensors, {"fdd": json.dumps(header)}))


def load_weights(network_type: type[NetworkT], path: str | Path | None = None) -> NetworkT:
    """Rebuild the network that `save_weights` wrote, in float32 on the CPU. With no `path`, load the pretrained one."""
    path = PRETRAINED_DIRECTORY / f"{network_type.kind}.safetensors" if path is None else path
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = _read_header(file.metadata() or {}, network_type.kind, path)
            tensors = {name: file.get_tensor(name).float() for name in file.keys()}  # noqa: SIM118
        with torch.device("meta"):
            network = network_type(network_type.read_config(header["config"], header["version"]))
        network.load_state_dict(network.read_tensors(tensors, header["version"]), assign=True)
    except FileNotFoundError as error:
        raise WeightsError(f"{path}: no such weights file") from error
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise WeightsError(f"{path} is corrupt or is not a weights file ({cause}); copy or train it again") from error
    if not all(tensor.sum().isfinite() for tensor in tensors.values()):
        raise WeightsError(f"{path} contains NaN or infinite weights; copy or train it again")
    return network.eval()


def _read_header(metadata: dict[str, str], expected_kind: str, path: str | Path) -> dict[str, Any]:
    if "fdd" not in metadata:
        raise WeightsError(f"{path} was not written by fdd; pass a weights file from `fdd train`")
    header: dict[str, Any] = json.loads(metadata["fdd"])
    if header["version"] > FORMAT_VERSION:
        raise WeightsError(f"{path} has format version {header['version']}, from a newer fdd; upgrade fdd to read it")
    if header["kind"] != expected_kind:
        raise WeightsError(f"{path} contains '{header['kind']}' weights, expected '{expected_kind}' weights")
    return header
