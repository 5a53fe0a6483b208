"""Persistent per-image scores, written as they are computed, so that an interrupted run resumes."""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from fdd.errors import MediaError

FORMAT_VERSION = 1
FILE_NAME = "scores.sqlite"
COMMIT_INTERVAL_SECONDS = 1.0  # a commit waits for the disk, which takes longer than scoring a small image
# Field names of the stored records.
STATISTICS_FIELD = "tally"
PREVIEWS_FIELD = "pictures"


class Score(NamedTuple):
    """`key` is a hash of all inputs of the score, so scores from different settings are never mixed.

    `record` has the task's statistics, the restored image's "psnr" and "ssim", the "seconds" of processing, and, for
    the report's examples, their previews.
    """

    key: str
    record: dict[str, Any]


class Store:
    """One SQLite table from keys to JSON. Use it through `open_store`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        self.last_commit_time = time.monotonic()
        self.pending: dict[str, str] = {}

    def __contains__(self, key: str) -> bool:
        return key in self.pending or bool(
            self.database.execute("SELECT 1 FROM scores WHERE key = ?", (key,)).fetchone()
        )

    def __getitem__(self, key: str) -> dict[str, Any]:
        self.commit()
        return json.loads(self.database.execute("SELECT record FROM scores WHERE key = ?", (key,)).fetchone()[0])

    def add(self, scores: Iterable[Score]) -> None:
        """Buffer `scores` for the next commit. No database lock is held until then."""
        self.pending |= {score.key: json.dumps(score.record) for score in scores}
        if time.monotonic() - self.last_commit_time >= COMMIT_INTERVAL_SECONDS:
            self.commit()

    def commit(self) -> None:
        """Write the buffered scores."""
        if self.pending:
            rows, self.pending = self.pending, {}
            with self.database:
                self.database.executemany("INSERT OR REPLACE INTO scores VALUES (?, ?)", rows.items())
            self.last_commit_time = time.monotonic()


@contextmanager
def open_store(directory: Path) -> Iterator[Store]:
    """Open the store in `directory`, and commit on exit, also after an exception. Raises `MediaError`."""
    path = directory / FILE_NAME
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=60)) as database:
            _initialize_schema(database, path)
            store = Store(database)
            try:
                yield store
            finally:
                store.commit()
    except sqlite3.OperationalError as error:
        raise MediaError(f"{path} cannot be written ({error}); is the disk full, or read-only?") from error
    except sqlite3.Error as error:
        raise MediaError(f"{path} cannot be read as scores ({error}); move it, or choose another output") from error


def _initialize_schema(database: sqlite3.Connection, path: Path) -> None:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
    columns = [column[1] for column in database.execute("PRAGMA table_info(scores)")]
    if version > FORMAT_VERSION:
        raise MediaError(f"{path} has format {version}, from a newer fdd; upgrade fdd to read it")
    if tables and (tables, columns) != (["scores"], ["key", "record"]):
        raise MediaError(f"{path} is a database that fdd did not write; move it, or choose another output")
    if not tables:
        database.execute("CREATE TABLE IF NOT EXISTS scores (key TEXT PRIMARY KEY, record TEXT)")
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
