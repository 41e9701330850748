"""Looking after a cache: what it holds, and removing what is old, unwanted or too much."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prefixflow.pipeline.caches.database import FILE_NAME, Database

PREFIX_NAME_DIGITS = 32
_LAYERS = {"results": "exact", "prefixes": "prefix", "neighbors": "semantic", "documents": "document"}
"""By their tables."""
_PREFIX_FOLDER = "prefixes"
_LATEST_TIME = 1e10
_SLACK = 0.9
"""Eviction goes down to this share of the limit, so that it is not needed again at once."""


def prefix_path(folder: Path, name: str) -> Path:
    return folder / _PREFIX_FOLDER / f"{name}.safetensors"


def contents(database: Database) -> list[dict[str, Any]]:
    """For each layer, model and tenant: its `entries`, their `bytes`, and when one was `last_used`.

    SQLite notices no damage to a value, so each is forced to its type.
    """
    query = " UNION ALL ".join(
        f"SELECT '{layer}', printf('%s', model), CAST(tenant AS TEXT), count(*), CAST(total(size) AS INTEGER),"
        f" max(CASE WHEN used BETWEEN 0 AND ?1 THEN used ELSE 0 END) FROM {table} GROUP BY model, tenant"
        for table, layer in _LAYERS.items()
    )
    rows = database.select(query, _LATEST_TIME)
    return [dict(zip(("layer", "model", "tenant", "entries", "bytes", "last_used"), row, strict=True)) for row in rows]


def size_of(database: Database) -> int:
    found = database.select(
        "SELECT (page_count - freelist_count) * page_size + (SELECT total(size) FROM prefixes)"
        " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    )
    return int(found[0][0]) if found else 0


def make_room(database: Database, limit: int) -> int:
    """Evict the least recently used until the cache fits. Returns how many entries went."""
    evicted = 0
    while (size := size_of(database)) > limit:
        excess = size - _SLACK * limit
        if not (count := database.write(lambda connection: _evict(connection, database.folder, excess))):  # noqa: B023
            break
        evicted += count
    if evicted:
        _shrink(database)
    return evicted


def drop_expired(database: Database, unused_seconds: float | None = None) -> int:
    now = time.time()
    return remove(database, "expires <= ? OR used < ?", [now, 0 if unused_seconds is None else now - unused_seconds])


def remove(database: Database, condition: str, values: Sequence[object]) -> int:
    """Remove the entries of every layer that meet an SQL condition, and the files that no entry owns."""

    def change(connection: sqlite3.Connection) -> int:
        # A killed run can leave a stray. A prefix's file is written inside its transaction, so none is under way now.
        owned = {prefix_path(database.folder, name) for (name,) in connection.execute("SELECT name FROM prefixes")}
        for path in _prefix_files(database.folder) - owned:
            path.unlink()
        found = {table: connection.execute(f"SELECT id FROM {table} WHERE {condition}", values) for table in _LAYERS}
        return _delete(connection, database.folder, {table: rows.fetchall() for table, rows in found.items()})

    if count := database.write(change) or 0:
        _shrink(database)
    return count


def destroy(folder: Path) -> None:
    """For a cache too damaged to be emptied. Other files in the folder stay."""
    for ending in ("", "-journal", "-wal", "-shm"):
        (folder / f"{FILE_NAME}{ending}").unlink(missing_ok=True)
    for path in _prefix_files(folder):
        path.unlink(missing_ok=True)


def _prefix_files(folder: Path) -> set[Path]:
    """Only names that the cache gives: `--cache-dir` can be a folder whose `prefixes/` has the user's own files."""
    return set((folder / _PREFIX_FOLDER).glob(f"{'[0-9a-f]' * PREFIX_NAME_DIGITS}.safetensors"))


def _evict(connection: sqlite3.Connection, folder: Path, excess: float) -> int:
    # A neighbor goes with its result, and by itself only if it has none.
    rows = connection.execute(
        "SELECT used, 'results', id, size + (SELECT total(size) FROM neighbors WHERE key = results.key) FROM results"
        " UNION ALL SELECT used, 'prefixes', id, size FROM prefixes"
        " UNION ALL SELECT used, 'documents', id, size FROM documents"
        " UNION ALL SELECT used, 'neighbors', id, size FROM neighbors WHERE key NOT IN (SELECT key FROM results)"
        " ORDER BY 1"
    )
    doomed: defaultdict[str, list[tuple[int]]] = defaultdict(list)
    while excess > 0 and (row := rows.fetchone()):
        doomed[row[1]].append((row[2],))
        excess -= row[3] or 0  # A damaged size can be null.
    rows.close()
    return _delete(connection, folder, doomed)


def _delete(connection: sqlite3.Connection, folder: Path, ids: dict[str, list[tuple[int]]]) -> int:
    for id in ids.get("prefixes", ()):
        [(name,)] = connection.execute("SELECT name FROM prefixes WHERE id = ?", id)
        prefix_path(folder, name).unlink(missing_ok=True)
    for table, own in ids.items():
        connection.executemany(f"DELETE FROM {table} WHERE id = ?", own)
    return sum(map(len, ids.values()))


def _shrink(database: Database) -> None:
    database.read(lambda connection: connection.executescript("PRAGMA incremental_vacuum"))
