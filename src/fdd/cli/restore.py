"""`fdd restore`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fdd.cli import options
from fdd.cli.summary import report_results
from fdd.jobs.file_result import FileStatus


def restore(
    inputs: Annotated[list[Path], Argument(help="Images, videos, or directories, which are searched recursively.")],
    output: Annotated[
        Path, Option("--output", "-o", help="The output directory, or the output file for a single input file.")
    ],
    method: Annotated[
        str,
        Option(
            help="The restoration method: fast; a diffusion method (paper, learned-low, fixed-low, fixed-high, "
            "fixed-both, dda, ilvr or diffpure); or none."
        ),
    ] = "fast",
    family: options.Family = None,
    steps: options.DiffusionSteps = None,
    stride: options.Stride = None,
    threshold: options.Threshold = None,
    weights: options.Weights = None,
    prior: options.Prior = None,
    filters: options.Filters = None,
    guidance: options.Guidance = None,
    temporal: Annotated[
        bool, Option("--temporal", help="Fuse noisy, dark or foggy video frames with earlier frames. Requires OpenCV.")
    ] = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    format: Annotated[
        str | None,
        Option(
            help="The format of the output images: png, jpg, webp, tiff, bmp, ppm, gif, avif or jp2. "
            "Default: that of each input."
        ),
    ] = None,
    overwrite: options.OverwriteFiles = False,
    force: options.Force = False,
    allow_loss: options.AllowLoss = False,
    bit_depth: options.BitDepth = None,
    ray: options.Ray = None,
    verbose: Annotated[
        bool,
        Option(
            "--verbose",
            "-v",
            help="Print each file's degradation score (damage), the experts applied, and a video's conditions by time.",
        ),
    ] = False,
) -> None:
    """Restore degraded images and videos.

    The directory structure, file names and formats are preserved, and clean files are copied unchanged.

    A repeated command skips the outputs that are up to date. The exit status is 1 if any file fails.
    """
    from fdd.jobs.manifest import WriteOptions, build_manifest
    from fdd.jobs.restore import restore_files
    from fdd.restorer import Settings

    manifest = build_manifest(inputs, output, format)
    settings = Settings(
        method=method,
        families=tuple(family or ()),
        steps=steps,
        stride=stride,
        threshold=threshold,
        weights=weights,
        prior=prior,
        filters=filters,
        guidance=guidance,
        seed=seed,
        device=device,
        temporal=temporal,
    )
    write_options = WriteOptions(overwrite=overwrite, force=force, allow_loss=allow_loss, bit_depth=bit_depth)
    results = restore_files(manifest, settings, write_options, ray_address=ray, verbose=verbose)
    report_results(results, len(manifest.jobs), [FileStatus.RESTORED, FileStatus.UNCHANGED], verbose=verbose)
