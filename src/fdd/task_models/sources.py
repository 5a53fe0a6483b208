"""Loading a `TaskModel` from a file, a hub name or a Python callable."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fdd.errors import ModelError, SettingError
from fdd.runtime.digests import compute_content_digest
from fdd.task_models.fingerprint import compute_module_digest
from fdd.task_models.geometry import stretch_images
from fdd.task_models.hub import load_hub_model
from fdd.task_models.model import TaskModel, list_class_names
from fdd.task_models.onnx import load_onnx_model
from fdd.task_models.preprocessing import Preprocessing, parse_size

ModelSource = str | Path | Callable[[Tensor], Any]


def load_model(source: ModelSource, task: str | None, device: torch.device, preprocessing: Preprocessing) -> TaskModel:
    """Load `source`: an ONNX file, `file.py:function`, a transformers or timm name or directory, or a callable.

    With `task=None`, only the raw output, from `run`, is available.
    """
    if callable(source) or ".py:" in str(source):
        function = source if callable(source) else call_factory(str(source))
        return _wrap_python_model(function, task, device, preprocessing)
    if Path(source).suffix in (".py", ".pt", ".pth", ".safetensors"):
        raise ModelError(
            f"{source}: pass a PyTorch model as file.py:function, where the function returns it, or export it to ONNX"
        )
    if Path(source).suffix.lower() == ".onnx":
        return load_onnx_model(Path(source), task, device, preprocessing)
    if preprocessing != Preprocessing():
        raise SettingError(f"{source} has its own preprocessing; omit --size and --normalise")
    return load_hub_model(str(source), task, device)


def _wrap_python_model(
    function: Callable[[Tensor], Any], task: str | None, device: torch.device, preprocessing: Preprocessing
) -> TaskModel:
    module = function.eval().to(device) if isinstance(function, nn.Module) else None
    names = getattr(function, "class_names", ())
    # A detector's boxes are in pixels of the resized image, so they are normalized while that size is known.
    model = TaskModel(task, function) if task == "detection" else function

    def run(images: Tensor) -> Any:
        return model(preprocessing(images.clone()))  # a model may normalize in place

    resize = partial(stretch_images, size=parse_size(preprocessing.size) if preprocessing.size else None)
    return TaskModel(task, run, module, list_class_names(names), class_count=len(names) or None, resize=resize)


def call_factory(spec: str) -> Any:
    """Execute the file of `spec`, a "file.py:function", and return the function's result.

    The file's directory is on `sys.path` meanwhile, so it can import its sibling modules.
    """
    file, _, name = spec.rpartition(":")
    if not Path(file).is_file():
        raise ModelError(f"{file}: no such file")
    directory = str(Path(file).resolve().parent)
    sys.path.insert(0, directory)
    try:
        module_spec = importlib.util.spec_from_file_location(f"fdd_user_{Path(file).stem}", file)
        assert module_spec is not None
        module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
        # Bypass the bytecode cache, which misses an edit of the same length within the same second.
        exec(compile(Path(file).read_bytes(), file, "exec"), vars(module))
        if not callable(factory := getattr(module, name, None)):
            raise ModelError(f"{file} has no function named '{name}'")
        if not callable(model := factory()):
            raise ModelError(f"{spec} returned a {type(model).__name__}, not a model")
        return model
    finally:
        sys.path.remove(directory)


def get_model_path(source: object) -> str | None:
    """Return the path or hub name in a `ModelSource`, or None for a callable."""
    if not isinstance(source, str | Path):
        return None
    return str(source).rpartition(":")[0] if ".py:" in str(source) else str(source)


def compute_model_fingerprint(source: object, module: object) -> str:
    """Hash the model's file and weights. Other files and globals that a Python model uses are not covered."""
    path = get_model_path(source)
    description = compute_content_digest(path) if path else ""
    if isinstance(source, str):
        description += source.partition(".py:")[2]  # the factory function's name
    if isinstance(module, nn.Module):
        return compute_module_digest(description + repr(module), module)
    return compute_module_digest(description, None)
