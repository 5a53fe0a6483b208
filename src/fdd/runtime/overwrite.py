"""The overwrite policy of every command."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from fdd.errors import MediaError
from fdd.runtime.identity import validate_outputs_are_not_inputs


def validate_output(
    path: Path,
    overwrite: bool,
    inputs: Iterable[str | Path | None] = (),
    find_conflict: Callable[[], str | None] = lambda: "exists",
) -> None:
    """Raise `MediaError` unless a file may be written at `path`.

    A directory or one of the `inputs` is never replaced. Any other existing file is replaced if `overwrite` is set,
    or if `find_conflict` returns None. Otherwise it returns the cause, which follows `path` in the message.
    """
    validate_outputs_are_not_inputs([path], inputs)
    if path.is_dir():
        raise MediaError(f"{path} exists and is a directory; pass the path of an output file")
    if os.path.lexists(path) and not overwrite and (conflict := find_conflict()):
        raise MediaError(f"{path} {conflict}; pass --overwrite to replace it, or choose another output")
