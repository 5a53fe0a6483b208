"""`fdd corrupt`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fdd.cli import options
from fdd.cli.summary import report_results
from fdd.jobs.file_result import FileStatus


def corrupt(
    input: Annotated[Path, Argument(help="An image, or a directory of images.")],
    output: Annotated[
        Path, Option("--output", "-o", help="The output directory. PNG files are written under NAME/SEVERITY/ in it.")
    ],
    corruption: Annotated[
        list[str] | None,
        Option(
            help="A corruption such as fog; a chain such as fog@2+shot_noise@1, which is written under NAME/0/; or a "
            "set: common (15 corruptions), held-out (4 more), all (19), mixed (10 chains), noise, blur, weather or "
            "digital. Default: common. Repeatable."
        ),
    ] = None,
    severity: options.Severity = None,
    seed: options.Seed = 0,
    workers: Annotated[
        int | None, Option(min=1, help="The number of worker processes. Default: up to one per core, by job size.")
    ] = None,
    overwrite: options.OverwriteFiles = False,
    force: options.Force = False,
    allow_loss: options.AllowLoss = False,
    bit_depth: options.BitDepth = None,
) -> None:
    """Write copies of images with ImageNet-C corruptions, with the same pixels that `fdd evaluate` scores."""
    from fdd.evaluation.corruptions import parse_conditions
    from fdd.jobs.corrupt import build_job_groups, corrupt_files
    from fdd.jobs.manifest import WriteOptions

    groups = build_job_groups(input, output, parse_conditions(corruption or ["common"], severity or [5]))
    write_options = WriteOptions(overwrite=overwrite, force=force, allow_loss=allow_loss, bit_depth=bit_depth)
    results = corrupt_files(groups, output, write_options, seed=seed, worker_count=workers)
    report_results(results, len(groups), [FileStatus.CORRUPTED])
