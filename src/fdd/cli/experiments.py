"""`fdd experiments`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fdd.cli import options
from fdd.runtime.progress import make_progress_bar, make_tracker


def run_experiments(
    config: Annotated[Path, Argument(help="A TOML file that lists the data sets and models.")],
    output: Annotated[
        Path, Option("--output", "-o", help="The output directory, for tables.md and one report per table.")
    ],
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.OverwriteReports = False,
) -> None:
    """Rerun the experiments of the paper's Tables 1-8 and Figure 3.

    Repeat the command to resume an interrupted run.
    """
    from fdd.evaluation.experiments.config import read_experiment_config
    from fdd.evaluation.experiments.tables import Experiments
    from fdd.evaluation.outputs import OutputDirectory
    from fdd.restorer import Settings

    outputs = OutputDirectory(output, ["tables.md"], overwrite)
    outputs.validate_inputs([config])
    settings = Settings(seed=seed, device=device)
    tables = []
    with make_progress_bar() as bar:
        for table in Experiments(read_experiment_config(config), output, settings, make_tracker(bar), overwrite):
            tables.append(table)
            print(table, flush=True)
    outputs.write("tables.md", "\n".join(tables).encode(errors="replace"))
    print(f"Wrote {output / 'tables.md'}")
