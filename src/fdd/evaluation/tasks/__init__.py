"""The prediction format and the metrics of each task."""

from fdd.errors import SettingError
from fdd.evaluation.tasks.classification import Classification
from fdd.evaluation.tasks.depth import Depth
from fdd.evaluation.tasks.detection import DEFAULT_CONFIDENCE, Detection
from fdd.evaluation.tasks.segmentation import Segmentation
from fdd.evaluation.tasks.task import Task


def make_task(name: str, depth_output: str = "depth", confidence: float | None = None) -> Task:
    """Return the task called `name`. `confidence` is the minimum score of a detection."""
    detection = Detection(DEFAULT_CONFIDENCE if confidence is None else confidence)
    tasks: list[Task] = [Segmentation(), Depth(depth_output), Classification(), detection]
    for task in tasks:
        if task.name == name:
            return task
    raise SettingError(f"unknown task '{name}'; choose from {', '.join(task.name for task in tasks)}")
