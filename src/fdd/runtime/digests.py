"""Hashes that determine whether a stored result is up to date."""

import hashlib
import json
from pathlib import Path


def compute_digest(*parts: object) -> str:
    """Return a 32-digit hash of `parts` as JSON. A value that JSON cannot represent is hashed by its `str`."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def compute_content_digest(source: str | Path) -> str:
    """Return a hash of a file's bytes or a directory's files. Any other `source`, such as a hub name, is returned."""
    path = Path(source)
    if path.is_dir():
        return compute_digest([compute_content_digest(file) for file in sorted(path.rglob("*")) if file.is_file()])
    if not path.is_file():
        return str(source)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
