"""`fdd demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fdd.cli import options
from fdd.cli.restore import restore


def run_demo(
    output: Annotated[Path, Option("--output", "-o", help="The output directory.")] = Path("demo"),
    model: options.Model = None,
    task: Annotated[
        str,
        Option(
            help="The task of --model, whose predictions are drawn on the images: segmentation, depth, classification "
            "or detection."
        ),
    ] = "classification",
    device: options.Device = "auto",
    overwrite: options.OverwriteReports = False,
) -> None:
    """Degrade five sample images, restore them, and write a before-and-after comparison grid."""
    from fdd.evaluation.outputs import OutputDirectory
    from fdd.jobs import demo
    from fdd.runtime.devices import select_device
    from fdd.task_models.sources import get_model_path

    render_prediction = demo.make_prediction_renderer(model, task, select_device(device)) if model else None
    samples = demo.generate_degraded_samples()
    outputs = OutputDirectory(output, [*samples, demo.GRID_FILE_NAME], overwrite)
    outputs.validate_inputs([get_model_path(model)])
    for name, content in samples.items():
        outputs.write(name, content)
    inputs = [output / demo.DEGRADED_DIRECTORY]
    restore(inputs, output / demo.RESTORED_DIRECTORY, device=device, overwrite=overwrite, verbose=True)
    outputs.write(demo.GRID_FILE_NAME, demo.render_demo_grid(output, render_prediction))
    print(f"Wrote {output / demo.GRID_FILE_NAME}")
