"""The cache's SQLite file. Any fault in it is one warning, after which the run does without."""

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock
from more_itertools import peekable
from platformdirs import user_cache_path

from prefixflow.engine.tree import Tokens
from prefixflow.pipeline.errors import RunError
from prefixflow.pipeline.validation import user_path

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

FILE_NAME = "cache.sqlite"
_BUSY_SECONDS = 60
_DAMAGED_TABLES = "the definitions of its tables are damaged"
_OWNER = (
    "model TEXT NOT NULL, tenant TEXT, size INTEGER NOT NULL, created REAL NOT NULL, used REAL NOT NULL, expires REAL"
)
_MIGRATIONS = {
    2: f"""
    CREATE TABLE results (
        id INTEGER PRIMARY KEY, key BLOB NOT NULL, cut_at INTEGER NOT NULL, {_OWNER},
        text TEXT, finish_reason TEXT, probability REAL, scores TEXT, completion_tokens INTEGER NOT NULL,
        run_id TEXT NOT NULL, row INTEGER NOT NULL, checksum INTEGER NOT NULL,
        reasoning TEXT, reasoning_tokens INTEGER NOT NULL DEFAULT 0, UNIQUE (key, cut_at)
    );
    CREATE TABLE prefixes (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, scope TEXT NOT NULL, {_OWNER},
        tokens BLOB NOT NULL, fence INTEGER NOT NULL, checksum INTEGER NOT NULL, token_seconds REAL NOT NULL
    );
    CREATE TABLE neighbors (
        id INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB NOT NULL, scope TEXT NOT NULL, {_OWNER},
        cells TEXT NOT NULL, vector BLOB NOT NULL, UNIQUE (key, scope)
    );
    CREATE TRIGGER forget_neighbors AFTER DELETE ON results BEGIN DELETE FROM neighbors WHERE key = old.key; END;
    CREATE INDEX neighbors_by_scope ON neighbors (scope, key);
    CREATE TABLE graphs (
        scope TEXT NOT NULL, part INTEGER NOT NULL, checksum INTEGER NOT NULL, data BLOB NOT NULL, UNIQUE (scope, part)
    );
    CREATE TRIGGER forget_graphs AFTER DELETE ON neighbors
        WHEN NOT EXISTS (SELECT 1 FROM neighbors WHERE scope = old.scope)
        BEGIN DELETE FROM graphs WHERE scope = old.scope; END;
    """,
    # The blank alias marks a cache that has entries from before: see aliases.py.
    3: f"""
    CREATE TABLE documents (
        id INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, {_OWNER}, checksum INTEGER NOT NULL, document BLOB NOT NULL
    );
    CREATE TABLE aliases (version TEXT NOT NULL UNIQUE, former TEXT NOT NULL UNIQUE);
    INSERT INTO aliases SELECT '', '' WHERE EXISTS (SELECT 1 FROM results) OR EXISTS (SELECT 1 FROM prefixes);
    """,
}
"""By the `user_version` that each leads to."""


@dataclass(frozen=True)
class CacheSettings:
    folder: Path
    size: int
    ttl: float | None = None

    @property
    def oldest(self) -> float:
        """The time before which a stored thing is too old for this job."""
        return time.time() - self.ttl if self.ttl else 0

    @property
    def expiry(self) -> float | None:
        return time.time() + self.ttl if self.ttl else None


class PrefixSettings(NamedTuple):
    cache: CacheSettings
    model: str
    scope: str
    openings: Sequence[Tokens]
    """The job's own text with which its prompts begin. Nothing beyond it is stored."""


def cache_folder(given: str | Path | None) -> Path:
    return user_path(given).absolute() if given else user_cache_path("prefixflow")


class Database:
    def __init__(self, folder: Path, strict: bool = False, create: bool = True) -> None:
        """With `strict`, a fault is a `RunError`."""
        self.folder, self._strict, self._create = folder, strict, create
        self._connection: sqlite3.Connection | None = None
        self._reads = self._writes = True

    def read(self, query: Callable[[sqlite3.Connection], Result]) -> Result | None:
        try:
            can_read = self._reads and (self._create or (self.folder / FILE_NAME).exists())
            return query(self._connected()) if can_read else None
        except (sqlite3.Error, OSError) as error:
            self._reads = self._writes = False
            self._report("cannot be read", error, "Going on without it")
            return None

    def write(self, change: Callable[[sqlite3.Connection], Result]) -> Result | None:
        """`change` runs in one transaction, and may write files."""
        if not self._writes or (connection := self.read(lambda connection: connection)) is None:
            return None
        try:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                return change(connection)
        except (sqlite3.Error, OSError) as error:
            self._writes = False
            self._report("cannot be written", error, "This run stores nothing more in it")
            return None

    def select(self, statement: str, *values: object) -> list[Any]:
        return self.read(lambda connection: connection.execute(statement, values).fetchall()) or []

    def write_each(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        if rows := peekable(rows):
            self.write(lambda connection: connection.executemany(statement, rows))

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _connected(self) -> sqlite3.Connection:
        if self._connection is None:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            path = self.folder / FILE_NAME
            # Two runs must not both migrate the file.
            with FileLock(self.folder / ".lock", timeout=_BUSY_SECONDS, mode=0o600):
                if not path.exists():
                    os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
                self._connection = sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
                # A damaged text must reach its checksum, or else it would fail every query that meets it.
                self._connection.text_factory = lambda data: data.decode(errors="replace")
                try:
                    _prepare(self._connection)
                except UnicodeDecodeError:  # SQLite's own message quotes the damaged bytes.
                    raise sqlite3.DatabaseError(_DAMAGED_TABLES) from None
        return self._connection

    def _report(self, failure: str, error: Exception, instead: str) -> None:
        message = f"The cache in {self.folder} {failure}: {getattr(error, 'strerror', None) or error}"
        if type(error) is sqlite3.DatabaseError:
            message += " (`prefixflow cache clear` starts a new one)"
        if self._strict:
            raise RunError(message) from error
        logger.warning("%s. %s.", message, instead)


def _prepare(connection: sqlite3.Connection) -> None:
    [(version,)] = connection.execute("PRAGMA user_version")
    if version > max(_MIGRATIONS):
        raise sqlite3.NotSupportedError(f"it has format version {version}, which needs a newer prefixflow")
    if version == 0:
        connection.executescript("PRAGMA auto_vacuum = INCREMENTAL")
    # Not WAL, whose index is in shared memory: on a cluster the home folder, and so this file, is on many hosts.
    connection.executescript("PRAGMA journal_mode = DELETE")
    connection.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON; PRAGMA cache_size = -65536")
    for number, script in _MIGRATIONS.items():
        if number > version:
            connection.executescript(f"BEGIN IMMEDIATE; {script} PRAGMA user_version = {number}; COMMIT")
    with closing(sqlite3.connect(":memory:")) as sound:
        sound.executescript("".join(_MIGRATIONS.values()))
        if _definitions(sound) - _definitions(connection):
            raise sqlite3.DatabaseError(_DAMAGED_TABLES)


def _definitions(connection: sqlite3.Connection) -> set[str]:
    return {"".join(str(sql).split()) for (sql,) in connection.execute("SELECT sql FROM sqlite_master")}
