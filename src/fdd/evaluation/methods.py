"""The methods that `fdd evaluate` compares, and the parsing of their names."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from fdd.diffusion.presets import METHODS, PRESETS
from fdd.errors import SettingError
from fdd.evaluation.adabn import require_batch_norm_module
from fdd.evaluation.adaptation import require_torch_module
from fdd.evaluation.clahe import Clahe
from fdd.fast.network import FastNetwork
from fdd.restorer import Settings, validate_options
from fdd.runtime.weights import load_weights
from fdd.task_models.model import TaskModel

ADAPTATIONS = ("adabn", "tent", "diffusion-tta")
ENSEMBLE = "+ensemble"
EACH_FAMILY = "fast:each"

RestorerSource = Settings | str | Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Method:
    """A method to score: a `restorer`, optionally self-ensembled, or an `adaptation` of the task model.

    `restorer` is the `Settings` of a built-in restorer, a function from images to images, or a "file.py:function"
    that returns such a function.
    """

    name: str
    restorer: RestorerSource | None = None
    ensembled: bool = False
    adaptation: str | None = None

    def __post_init__(self) -> None:
        # A name that starts like a formula would be evaluated when results.csv is opened in a spreadsheet.
        if not re.fullmatch(r"\w[^\r\n]*", self.name):
            raise SettingError(f"a method's name must start with a letter or a digit, got '{self.name}'")


BASELINE = Method("none")


def resolve_methods(methods: Sequence[str | Method], options: Settings) -> list[Method]:
    """Return the baseline and then `methods`. A method given by name gets the `options` that apply to it."""
    expanded = [member for method in methods for member in _expand_families(method, options)]
    resolved = [BASELINE]
    resolved += [method if isinstance(method, Method) else _parse_method(method, options) for method in expanded]
    by_name = {method.name: method for method in resolved}
    if duplicates := [method.name for method in resolved if by_name[method.name] != method]:
        raise SettingError(f"two different methods have the name '{duplicates[0]}'")
    _validate_options_used(options, [method.restorer for method in resolved if isinstance(method.restorer, Settings)])
    return list(by_name.values())


def _validate_options_used(options: Settings, method_settings: Sequence[Settings]) -> None:
    """Raise `SettingError` if one of `options` is set, and none of `method_settings` has received it."""
    if method_settings and all(settings.method == "fast" for settings in method_settings):
        # Like `Restorer`, accept zero steps for the method 'fast'.
        validate_options("fast", steps=options.steps, seed=options.seed)
        options = replace(options, steps=None)
    for name in ("steps", "stride", "threshold", "weights", "prior", "filters", "guidance"):
        if getattr(options, name) is not None and all(getattr(settings, name) is None for settings in method_settings):
            raise SettingError(f"none of the methods takes --{name}")
    if options.families and all(settings.families != tuple(options.families) for settings in method_settings):
        raise SettingError("--family requires --method fast")


def validate_method(method: Method, model: TaskModel | None) -> None:
    """Raise `SettingError` unless `method` supports `model`."""
    if method.ensembled and (model is None or model.task not in ("segmentation", "classification")):
        raise SettingError(f"{method.name} sums probabilities, so it needs a segmentation or classification model")
    if method.adaptation == "adabn":
        require_batch_norm_module(model)
    elif method.adaptation is not None:
        require_torch_module(model, method.adaptation)


def _expand_families(method: str | Method, options: Settings) -> list[str | Method]:
    if isinstance(method, Method) or method.removesuffix(ENSEMBLE) != EACH_FAMILY:
        return [method]
    return [method.replace("each", family) for family in load_weights(FastNetwork, options.weights).families]


def _parse_method(name: str, options: Settings) -> Method:
    method = name.removesuffix(ENSEMBLE)
    ensembled = name.endswith(ENSEMBLE)
    if ".py:" in method:
        return Method(name.rpartition(":")[2], method, ensembled)
    if method in ADAPTATIONS:
        return Method(name, ensembled=ensembled, adaptation=method)
    if method == "none":
        return Method(name, ensembled=ensembled)
    if method == "clahe":
        return Method(name, Clahe(), ensembled)
    fast = replace(options, method="fast", steps=None, stride=None, prior=None, filters=None, guidance=None)
    if method == "fast":
        return Method(name, replace(fast, families=tuple(options.families)), ensembled)
    if method.startswith("fast:"):
        families = tuple(method.removeprefix("fast:").split("+"))
        return Method(name, replace(fast, families=families, threshold=None), ensembled)
    if method not in METHODS:
        choices = ", ".join((*METHODS, "clahe", *ADAPTATIONS, "fast:FAMILY", EACH_FAMILY))
        raise SettingError(f"unknown method '{name}'; choose from {choices}, NAME{ENSEMBLE} or file.py:function")
    filters = options.filters if PRESETS[method].is_learned else None
    guidance = options.guidance if PRESETS[method].bands else None
    guided = replace(options, method=method, threshold=None, weights=None, families=())
    return Method(name, replace(guided, filters=filters, guidance=guidance), ensembled)
