"""Atomic file writes: an output is either complete or absent, whenever the process is killed."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".fdd-partial"


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path in the directory of `path`, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial_path
        partial_path.replace(path)
    except OSError as error:
        # Report `path`: a full-disk error has no filename, and the temporary name means nothing to the user.
        if error.errno and (error.filename is None or str(partial_path) in map(str, (error.filename, error.filename2))):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`."""
    with replace_atomically(path) as partial_path:
        partial_path.write_bytes(content)


def remove_partial_files(directory: Path, before: float) -> None:
    """Delete the partial files that killed processes left in `directory`, if last modified `before` that timestamp."""
    for partial_path in directory.glob(f".*{PARTIAL_SUFFIX}"):
        try:
            if partial_path.stat().st_mtime < before:
                partial_path.unlink()
        except FileNotFoundError:
            continue
