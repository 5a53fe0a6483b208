"""The record of an output directory's files, which lets a repeated command skip outputs and protect other files."""

import os
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from shutil import copyfile

from fdd.jobs.manifest import FileJob
from fdd.runtime.atomic import replace_atomically
from fdd.runtime.digests import compute_content_digest, compute_digest
from fdd.runtime.overwrite import validate_output

VERSION = "2"
JOURNAL_DIRECTORY = ".fdd-journals"
VERSION_1_FILE = ".fdd-journal"


class Journal:
    """Hidden files with one line per output: digests of its name and content, input content, input path and settings.

    A line is appended before its output is renamed to the final path, and is valid only while the output has that
    content. So neither a crash nor a concurrent process can make the journal inconsistent. Each host has its own file,
    because appends from several hosts overwrite each other on NFS.

    A version 1 line has one digest for the input content and the settings together. `version_1_settings` maps each
    settings digest that such a line may contain to whether its outputs are up to date.
    """

    def __init__(
        self,
        output_directory: Path,
        settings_digest: str,
        overwrite: bool = False,
        version_1_settings: Mapping[str, bool] | None = None,
    ) -> None:
        self._output_directory = output_directory
        self._resolved_directory = output_directory.resolve()
        self._settings_digest = settings_digest
        self._overwrite = overwrite
        self._version_1_settings = version_1_settings or {}
        self._path = output_directory / JOURNAL_DIRECTORY / f".{compute_digest(socket.gethostname())}"
        self._records_by_output: dict[str, set[tuple[str, ...]]] = defaultdict(set)
        self._read_offsets: dict[Path, int] = defaultdict(int)
        self._lock = threading.Lock()

    def is_up_to_date(self, job: FileJob, input_digest: str) -> bool:
        """Return whether the output was generated with the current settings from content with `input_digest`.

        Raises `MediaError` if the output path has another file that must not be overwritten.
        """
        if not os.path.lexists(job.output_path) or (self._overwrite and not job.output_exists_in_inputs):
            validate_output(job.output_path, self._overwrite)
            return False
        output_digest = compute_content_digest(job.output_path)
        records = self._find_records(self._compute_output_key(job.output_path, output_digest))
        version_2_records = [record for record in records if len(record) == 3]
        # One entry for each record of this input's content: whether its settings are the current ones.
        matches = [
            settings_digest == self._settings_digest
            for recorded_input_digest, _, settings_digest in version_2_records
            if recorded_input_digest == input_digest
        ]
        matches += [
            is_current
            for settings_digest, is_current in self._version_1_settings.items()
            if (compute_digest(input_digest, settings_digest),) in records
        ]

        def find_conflict() -> str | None:
            if not records:
                return "exists and was not written by fdd"
            if matches or (not version_2_records and output_digest == input_digest):
                return None
            if any(path_digest == self._compute_input_path_digest(job) for _, path_digest, _ in version_2_records):
                return f"was made by fdd from an earlier {job.input_path}, whose content was different"
            if version_2_records:
                return "was made by fdd from another input"
            return "was made by fdd from another input, or with other options"

        protected_paths = [job.output_path] if job.output_exists_in_inputs and not records else []
        validate_output(job.output_path, self._overwrite, protected_paths, find_conflict)
        return not self._overwrite and any(matches)

    @contextmanager
    def write_output(self, job: FileJob, input_digest: str) -> Iterator[Path]:
        """Yield a temporary path to write to. If the block succeeds, record the file and rename it to the output."""
        with replace_atomically(job.output_path) as temporary_path:
            yield temporary_path
            self.is_up_to_date(job, input_digest)  # raises if another process has written a conflicting file meanwhile
            output_key = self._compute_output_key(job.output_path, compute_content_digest(temporary_path))
            fields = VERSION, output_key, input_digest, self._compute_input_path_digest(job), self._settings_digest
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                # The leading newline separates this line from one that a full disk truncated.
                file.write(f"\n{' '.join(fields)}".encode())

    def copy_input(self, job: FileJob, input_digest: str) -> None:
        """Write the output as an exact copy of the input."""
        with self.write_output(job, input_digest) as temporary_path:
            copyfile(job.input_path, temporary_path)

    def _compute_output_key(self, output_path: Path, output_digest: str) -> str:
        return compute_digest(output_path.relative_to(self._output_directory).as_posix(), output_digest)

    def _compute_input_path_digest(self, job: FileJob) -> str:
        """Hash the input path relative to the output directory, so that the two can be moved together."""
        path = job.input_path.resolve()
        if path.drive == self._resolved_directory.drive:
            path = Path(os.path.relpath(path, self._resolved_directory))
        return compute_digest(path.as_posix())

    def _find_records(self, output_key: str) -> set[tuple[str, ...]]:
        directory = self._output_directory
        with self._lock:
            for path in (directory / VERSION_1_FILE, *(directory / JOURNAL_DIRECTORY).glob(".*")):
                if path.is_file():
                    self._read_new_records(path)
            return set(self._records_by_output.get(output_key, ()))

    def _read_new_records(self, path: Path) -> None:
        with path.open("rb") as file:
            file.seek(self._read_offsets[path])
            appended = file.read()
        for fields in map(str.split, appended.decode("latin-1").splitlines()):
            if path.name == VERSION_1_FILE and len(fields) == 2:
                self._records_by_output[fields[0]].add((fields[1],))
            elif len(fields) == 5 and fields[0] == VERSION:
                self._records_by_output[fields[1]].add(tuple(fields[2:]))
        self._read_offsets[path] += max(appended.rfind(b"\n"), 0)  # the last line may be incomplete
