"""The declarations of the commands and their options."""

import pytest
from typer.main import get_command

from fdd.cli.main import app


def walk_commands(command, name="fdd"):
    yield pytest.param(command, id=name)
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        yield from walk_commands(subcommand, f"{name} {subcommand_name}")


@pytest.mark.parametrize("command", list(walk_commands(get_command(app))))
def test_command_and_parameters_have_visible_help(command):
    assert command.help
    assert [parameter.name for parameter in command.params if parameter.hidden or not parameter.help] == []


@pytest.mark.parametrize("option", ["--steps", "--seed"])
def test_export_has_no_diffusion_options(run_fdd, tmp_path, option):
    status, output = run_fdd("export", "-o", tmp_path / "out.onnx", option, 0)
    assert status == 2
    assert "No such option" in output
