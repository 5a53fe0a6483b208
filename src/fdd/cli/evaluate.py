"""`fdd evaluate`."""

from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from fdd.cli import options
from fdd.runtime.progress import make_progress_bar, make_tracker

TABLE_WIDTH = 1000  # prevents wrapping within cells, which would make a wide table unreadable


def evaluate(
    data: Annotated[
        Path,
        Argument(
            help="The data set: a directory with images/ and labels/, a directory with one subdirectory per class, a "
            "YOLO data.yaml, the root of a supported public data set, or a video."
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The output directory, for results.csv and report.html.")],
    task: Annotated[
        str | None,
        Option(
            help="The task of --model: segmentation, depth, classification or detection. Without a task and a model, "
            "only PSNR and SSIM are measured."
        ),
    ] = None,
    model: options.Model = None,
    method: Annotated[
        list[str] | None,
        Option(
            help="A method to evaluate: any method of `fdd restore`, fast:FAMILY+FAMILY, fast:each (every family "
            "separately), clahe, adabn, tent, diffusion-tta, NAME+ensemble, or file.py:function that returns a "
            "restorer. Default: fast. Repeatable."
        ),
    ] = None,
    family: options.Family = None,
    corruption: Annotated[
        list[str] | None,
        Option(
            help="A corruption, chain or set, as for `fdd corrupt`; pgd (an adversarial attack); or none, for data "
            "that is already degraded. Default: common (15 corruptions). Repeatable."
        ),
    ] = None,
    severity: options.Severity = None,
    limit: Annotated[
        int | None,
        Option(help="Score this many images, evenly spaced over the data set. Default: all, or 100 for a video."),
    ] = None,
    crop: Annotated[
        str | None, Option(metavar="WIDTHxHEIGHT", help="Score only a center crop of this size of each image.")
    ] = None,
    split: Annotated[
        Path | None, Option(help="A text file that lists the KITTI frames to score, such as the Eigen split.")
    ] = None,
    orientation: Annotated[
        str | None,
        Option(help="Whether the labels match the images after EXIF orientation (upright) or before it (stored)."),
    ] = None,
    ignore_label: options.IgnoreLabel = None,
    classes: Annotated[
        str | None,
        Option(help="The number of classes in the data, or a text file with the model's class names, one per line."),
    ] = None,
    class_order: Annotated[
        str | None,
        Option(help="The order of the model's outputs if the class directories are named by numbers: numeric or text."),
    ] = None,
    scored_classes: Annotated[
        list[str] | None,
        Option(
            "--class",
            metavar="NAME",
            help="Score only this class, by name or index, in detection or segmentation. Repeatable.",
        ),
    ] = None,
    confidence: Annotated[
        float | None, Option(help="The minimum confidence of a detection for precision and recall. Default: 0.5.")
    ] = None,
    order: Annotated[
        str,
        Option(
            help="restore-first restores each image at its own size. resize-first restores it after resizing to the "
            "model's input size, as a graph from `fdd export --model` does."
        ),
    ] = "restore-first",
    cache_key: Annotated[
        str | None, Option(help="Reuse the scores of Python models and restorers that were stored under this key.")
    ] = None,
    size: options.Size = None,
    normalise: options.Normalization = None,
    depth_output: Annotated[
        str | None,
        Option(
            help="What a depth model outputs: depth (up to a scale), metric (in meters), disparity (up to a scale), "
            "relative (disparity up to a scale and a shift) or monodepth2 (its sigmoid output)."
        ),
    ] = None,
    steps: options.DiffusionSteps = None,
    stride: options.Stride = None,
    threshold: options.Threshold = None,
    weights: options.Weights = None,
    prior: options.Prior = None,
    filters: options.Filters = None,
    guidance: options.Guidance = None,
    label_prior: Annotated[
        str | None,
        Option(metavar="FILE", help="The label-conditioned prior of diffusion-tta, from `fdd train prior --task`."),
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    ray: options.Ray = None,
    overwrite: options.OverwriteReports = False,
) -> None:
    """Measure how restoration changes your model's scores on your data, both clean and corrupted."""
    from fdd.evaluation import run
    from fdd.evaluation.benchmark import Benchmark
    from fdd.evaluation.report.summary import describe_dominant_class, format_summary
    from fdd.evaluation.report.terminal import make_results_table
    from fdd.restorer import Settings

    benchmark = Benchmark(
        data,
        task,
        model,
        size=size,
        normalise=normalise,
        depth_output=depth_output,
        classes=classes,
        ignore_label=ignore_label,
        limit=limit,
        crop=crop,
        split=split,
        orientation=orientation,
        class_order=class_order,
        confidence=confidence,
        order=order,
        cache_key=cache_key,
        scored_classes=scored_classes or (),
    )
    settings = Settings(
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
    )
    with make_progress_bar() as bar:
        results = run.evaluate(
            benchmark,
            output=output,
            methods=method or ["fast"],
            corruptions=corruption or ["common"],
            severities=severity or [5],
            options=settings,
            label_prior=label_prior,
            ray=ray,
            track=make_tracker(bar),
            overwrite=overwrite,
        )
    Console(width=TABLE_WIDTH).print(make_results_table(results))
    print(*(f"{name}: {value}" for name, value in results.metadata.items()), "", format_summary(results), sep="\n")
    for sentence in filter(None, (describe_dominant_class(results, name) for name in results.ranking[1:])):
        print(sentence)
    csv_paths = f"{output / 'results.csv'}, {output / 'classes.csv'}" if results.classes else output / "results.csv"
    print(f"Wrote {csv_paths} and {output / 'report.html'}")
