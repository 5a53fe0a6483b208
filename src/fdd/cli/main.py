"""The `fdd` command."""

import sys

import typer

from fdd.cli import adapt, corrupt, demo, evaluate, experiments, export, inspect, monitor, restore, train, tune
from fdd.errors import FddError
from fdd.jobs.file_result import format_error

app = typer.Typer(
    help="Restore noisy, blurred, foggy or dark images, so that a frozen vision model works on them again.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("restore")(restore.restore)
app.command("inspect")(inspect.inspect)
app.command("monitor")(monitor.monitor)
app.command("corrupt")(corrupt.corrupt)
app.command("evaluate")(evaluate.evaluate)
app.command("adapt")(adapt.adapt)
app.command("tune")(tune.tune)
app.command("experiments")(experiments.run_experiments)
app.command("export")(export.export)
app.command("demo")(demo.run_demo)
app.add_typer(train.app, name="train")


def main() -> None:
    """Run the command line. An `FddError` or `OSError` is printed as one line, without a traceback."""
    try:
        app(prog_name="fdd")
    except (FddError, OSError) as error:
        sys.exit(f"error: {format_error(error)}")
