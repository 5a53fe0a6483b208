"""`fdd export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fdd.cli import options
from fdd.errors import import_optional
from fdd.runtime.progress import make_progress_bar, make_tracker


def export(
    output: Annotated[Path, Option("--output", "-o", help="The ONNX file to write.")],
    size: Annotated[
        str | None,
        Option(
            metavar="WIDTHxHEIGHT",
            help="Fix the input to one image of this size, for runtimes that require static shapes.",
        ),
    ] = None,
    family: options.Family = None,
    model: Annotated[
        Path | None, Option(help="An ONNX task model to append to the restorer, so that the two form one graph.")
    ] = None,
    normalise: options.Normalization = None,
    output_damage: Annotated[
        bool,
        Option(
            "--output-damage",
            help="With --model: add the degradation score as the output `damage`, after the model's outputs.",
        ),
    ] = False,
    int8: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", help="Quantize the experts to int8, calibrating on the images in this directory."),
    ] = None,
    weights: options.Weights = None,
    threshold: options.Threshold = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output file if it exists.")] = False,
) -> None:
    """Write the default method as one ONNX graph that takes float RGB in [0, 1], and verify it against PyTorch."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_optional(module, "export")
    from fdd.jobs.export import ExportOptions, export_graph
    from fdd.task_models.preprocessing import Preprocessing

    export_options = ExportOptions(
        weights=weights,
        threshold=threshold,
        families=tuple(family or ()),
        preprocessing=Preprocessing(size, normalise),
        model_path=model,
        calibration_directory=int8,
        output_damage=output_damage,
        overwrite=overwrite,
    )
    with make_progress_bar() as bar:
        messages = list(export_graph(export_options, output, make_tracker(bar)))
    print(*messages, f"Wrote {output}", sep="\n")
