"""Writing into a directory that may contain the user's files under the same names."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from fdd.errors import MediaError
from fdd.runtime.atomic import write_atomically
from fdd.runtime.digests import compute_content_digest
from fdd.runtime.identity import validate_outputs_are_not_inputs
from fdd.runtime.overwrite import validate_output

MANIFEST_NAME = ".fdd-outputs.json"


class OutputDirectory:
    """The output files `names` in `directory`. One is replaced only if it is as fdd wrote it, or with `overwrite`.

    A hidden manifest has the hashes of the written files. The constructor raises `MediaError` on a conflict, so that
    a long run does not fail at its end.
    """

    def __init__(self, directory: Path, names: Iterable[str], overwrite: bool = False) -> None:
        if directory.exists() and not directory.is_dir():
            raise MediaError(f"{directory} is a file; pass a directory as the output")
        self.directory = directory
        self.overwrite = overwrite
        self.paths = [directory / name for name in names]
        for path in self.paths:
            self._validate_overwrite(path)

    def validate_inputs(self, inputs: Iterable[str | Path | None]) -> None:
        """Raise `MediaError` if one of `inputs` is also an output, even with `overwrite`."""
        validate_outputs_are_not_inputs(self.paths, inputs)

    def write(self, name: str, content: bytes) -> None:
        """Replace the file `name`. The manifest first gets the new and the old hash, so a crash leaves it valid."""
        self._validate_overwrite(path := self.directory / name)
        hashes = [hashlib.sha256(content).hexdigest()]
        if path.is_file():
            hashes.append(compute_content_digest(path))
        write_atomically(self.directory / MANIFEST_NAME, json.dumps(self._read_manifest() | {name: hashes}).encode())
        write_atomically(path, content)

    def remove_stale(self, name: str) -> None:
        """Delete the output `name` of an earlier run, if it is as fdd wrote it."""
        if self._matches_manifest(path := self.directory / name):
            path.unlink()

    def _validate_overwrite(self, path: Path) -> None:
        def find_conflict() -> str | None:
            return None if self._matches_manifest(path) else "was not written by fdd, or has been changed since"

        validate_output(path, self.overwrite, find_conflict=find_conflict)

    def _matches_manifest(self, path: Path) -> bool:
        hashes = self._read_manifest().get(path.relative_to(self.directory).as_posix(), [])
        return path.is_file() and compute_content_digest(path) in hashes

    def _read_manifest(self) -> dict[str, list[str]]:
        try:
            return dict(json.loads((self.directory / MANIFEST_NAME).read_bytes()))
        except (FileNotFoundError, TypeError, ValueError):
            return {}
