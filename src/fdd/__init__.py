"""Test-time input restoration for frozen vision models."""

from importlib import import_module
from typing import TYPE_CHECKING

from fdd.errors import FddError, ImageError

if TYPE_CHECKING:
    from fdd.backend import Analysis, Restoration, Treatment
    from fdd.diffusion.prior import Prior
    from fdd.diffusion.sampling import Guide, Step
    from fdd.evaluation.benchmark import Benchmark
    from fdd.evaluation.run import evaluate
    from fdd.jobs.adapt import adapt
    from fdd.restorer import FrameResult, FrameStream, Restorer, Settings

__all__ = [
    "Analysis",
    "Benchmark",
    "FddError",
    "FrameResult",
    "FrameStream",
    "Guide",
    "ImageError",
    "Prior",
    "Restoration",
    "Restorer",
    "Settings",
    "Step",
    "Treatment",
    "adapt",
    "evaluate",
]

# Imported on first access: importing PyTorch takes seconds, which would delay `fdd --help`.
_LAZY_MODULES = {
    "Analysis": "backend",
    "Benchmark": "evaluation.benchmark",
    "FrameResult": "restorer",
    "FrameStream": "restorer",
    "Guide": "diffusion.sampling",
    "Prior": "diffusion.prior",
    "Restoration": "backend",
    "Restorer": "restorer",
    "Settings": "restorer",
    "Step": "diffusion.sampling",
    "Treatment": "backend",
    "adapt": "jobs.adapt",
    "evaluate": "evaluation.run",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'fdd' has no attribute '{name}'")
    return getattr(import_module(f"fdd.{_LAZY_MODULES[name]}"), name)
