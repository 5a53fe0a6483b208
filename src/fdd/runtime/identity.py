"""File identity by device and inode, which detects aliasing by links, bind mounts and case-insensitive file systems."""

from collections.abc import Iterable
from pathlib import Path

from fdd.errors import MediaError

FileIdentity = tuple[int, int]


def get_file_identity(path: Path) -> FileIdentity | None:
    """Return the device and inode of `path`, following links, or None if it does not exist."""
    try:
        # Resolve first: `absent/../input` does not exist now, but is the input once `absent` is created.
        status = (path.resolve() if ".." in path.parts else path).stat()
    except (OSError, RuntimeError):
        return None
    return status.st_dev, status.st_ino


def validate_outputs_are_not_inputs(outputs: Iterable[str | Path], inputs: Iterable[str | Path | None]) -> None:
    """Raise `MediaError` if one of the `outputs` is one of the `inputs`, under any name.

    An input that is not a file, such as None or a hub name, is skipped. `inputs` is iterated only if an output exists.
    """
    existing = {identity: output for output in outputs if (identity := get_file_identity(Path(output)))}
    if not existing:
        return
    for source in filter(None, inputs):
        if (identity := get_file_identity(Path(source))) in existing:
            raise MediaError(
                f"{existing[identity]} is an input, and inputs are never overwritten; choose another output"
            )
