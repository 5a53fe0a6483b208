"""The exceptions that `fdd` raises. Each message names the cause and, where there is one, the remedy."""

import importlib
from types import ModuleType


class FddError(Exception):
    """The base class of all `fdd` exceptions. The command line prints one as a single line, with no traceback."""


class ImageError(FddError, ValueError):
    """An in-memory image is invalid. It is also a `ValueError`.

    The causes are an unsupported type, dtype or shape, NaN or infinite values, floats far outside [0, 1], and an image
    too large for GPU memory.
    """


class MediaError(FddError):
    """A file or directory cannot be read or written."""


class WeightsError(FddError):
    """A weights file or checkpoint is corrupt, was not written by `fdd`, or is from a newer release."""


class PriorError(FddError):
    """A diffusion model cannot be used as a prior."""


class DataError(FddError):
    """A dataset's files are missing, malformed, or incompatible with the model."""


class ModelError(FddError):
    """A task model cannot be loaded, or its output does not match its task."""


class SettingError(FddError, ValueError):
    """An option is unknown, out of range, or incompatible with another."""


class TrainingError(FddError):
    """A training run cannot start or continue."""


class MissingExtraError(FddError, ImportError):
    """A feature requires an optional dependency that is not installed."""


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise `MissingExtraError` with the name of the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{module} is required: install fdd-adapt[{extra}], for example with pip install '.[{extra}]' in a clone"
        ) from error
