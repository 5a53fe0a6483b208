"""Finding the image files in a directory tree."""

import os
from collections.abc import Iterator
from pathlib import Path

from fdd.errors import MediaError
from fdd.runtime.identity import FileIdentity, get_file_identity

IMAGE_SUFFIXES = frozenset(
    {
        ".avif",
        ".bmp",
        ".gif",
        ".jfif",
        ".jp2",
        ".jpe",
        ".jpeg",
        ".jpg",
        ".pgm",
        ".png",
        ".pnm",
        ".ppm",
        ".tif",
        ".tiff",
        ".webp",
    }
)


def is_image(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported image format."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield each non-hidden file under `directory`, in sorted order. Symlinks are followed, except in cycles."""
    if not directory.is_dir():
        raise MediaError(f"{directory}: no such directory")
    return _walk_directory(directory, frozenset())


def find_images(directory: Path) -> list[Path]:
    """Return the image files under `directory`."""
    return [path for path in walk_files(directory) if is_image(path)]


def _walk_directory(directory: Path, ancestors: frozenset[FileIdentity | None]) -> Iterator[Path]:
    ancestors |= {get_file_identity(directory)}
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        path = Path(entry.path)
        if entry.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif get_file_identity(path) not in ancestors:
            yield from _walk_directory(path, ancestors)
