"""The progress display of a training run."""

from collections.abc import Iterator

from fdd.runtime.progress import make_progress_bar
from fdd.training.loop import TrainingProgress


def show_progress(states: Iterator[TrainingProgress]) -> None:
    """Consume the training loop `states`, showing a progress bar and one line per checkpoint."""
    with make_progress_bar() as bar:
        task = bar.add_task("starting", total=1)
        for state in states:
            bar.update(task, completed=state.fraction, description=f"step {state.step}")
            if state.validation is not None:
                losses = f"loss {state.loss:.4f}, validation {state.validation:.4f}"
                bar.console.print(f"step {state.step}, {state.seconds / 60:.1f} min: {losses}; saved")
