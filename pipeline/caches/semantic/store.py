"""Rows' values and vectors in the cache's database. A row counts only while `results` has an answer under its key."""

import json
import sqlite3
import time
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from more_itertools import chunked

from prefixflow.pipeline.caches.database import CacheSettings, Database
from prefixflow.pipeline.caches.semantic.embedder import Cells, Vectors
from prefixflow.pipeline.caches.semantic.index import GRAPH_FORMAT, VectorIndex
from prefixflow.pipeline.caches.semantic.subjects import Subject

_VECTOR = np.dtype("<f2")
_ROW_BYTES = 200
_ROWS_A_QUERY = 10_000
_GRAPH_PART_BYTES = 64 << 20
_CHANGES_TO_SAVE = 1000
"""Fewer rows than this are put into a graph in about the time that saving it would take."""
_AMONG = "id IN (SELECT value FROM json_each(?))"

Embedded = tuple[Subject, Vectors]


class StoredRow(NamedTuple):
    key: bytes
    cells: Cells


class NeighborStore:
    def __init__(self, database: Database, settings: CacheSettings, model: str) -> None:
        self._database, self._settings, self._model = database, settings, model
        self._added: list[tuple[bytes | None, str]] = []

    def add(self, embedded: Sequence[Embedded]) -> None:
        now, rows = time.time(), []
        for (request, scope, cells, _), vector in embedded:
            text, data = json.dumps(cells), vector.astype(_VECTOR).tobytes()
            owner = (self._model, request.tenant, _ROW_BYTES + len(text) + len(data), now, now)
            rows.append((request.key, scope, *owner, self._settings.expiry, text, data))
            self._added.append((request.key, scope))
        self._database.write_each(f"INSERT OR REPLACE INTO neighbors VALUES (NULL{', ?' * 10})", rows)

    def missing(self, subjects: Sequence[Subject]) -> list[Subject]:
        statement = "SELECT 1 FROM neighbors WHERE key = ? AND scope = ?"
        return [each for each in subjects if not self._database.select(statement, each.request.key, each.scope)]

    def rows(self, numbers: Iterable[int]) -> dict[int, StoredRow]:
        statement = f"SELECT id, key, cells FROM neighbors WHERE {_AMONG} AND json_valid(cells)"
        found = self._database.select(statement, json.dumps(list(numbers)))
        return {number: StoredRow(key, tuple(json.loads(cells))) for number, key, cells in found}

    def use(self, numbers: Sequence[int]) -> None:
        self._database.write_each("UPDATE neighbors SET used = ? WHERE id = ?", [(time.time(), id) for id in numbers])

    def drop_unanswered(self) -> None:
        """Of the rows added here, those whose request failed or whose answer may not be stored."""
        unanswered = "key = ?1 AND scope = ?2 AND NOT EXISTS (SELECT 1 FROM results WHERE key = ?1)"
        self._database.write_each(f"DELETE FROM neighbors WHERE {unanswered}", self._added)
        self._added = []

    def index(self, scope: str, shape: Sequence[int]) -> VectorIndex:
        """The scope's answered rows: its saved graph, brought up to date. The rows are the truth, not the graph."""
        statement = (
            "SELECT id FROM neighbors WHERE scope = ? AND EXISTS (SELECT 1 FROM results WHERE key = neighbors.key"
            " AND created >= ? AND (expires IS NULL OR expires > ?))"
        )
        wanted = {id for (id,) in self._database.select(statement, scope, self._settings.oldest, time.time())}
        if not wanted:
            return VectorIndex(shape)
        index = VectorIndex(shape, self._saved_graph(scope, shape))
        held, size = index.numbers(), int(np.prod(shape)) * _VECTOR.itemsize
        gone, new = sorted(held - wanted), sorted(wanted - held)
        index.remove(gone)
        for some in chunked(new, _ROWS_A_QUERY):
            statement = f"SELECT id, vector FROM neighbors WHERE {_AMONG} AND length(vector) = {size}"
            if rows := self._database.select(statement, json.dumps(some)):
                vectors = np.frombuffer(b"".join(vector for _, vector in rows), _VECTOR).astype(np.float32)
                index.add([number for number, _ in rows], vectors.reshape(-1, *shape))
        if len(gone) + len(new) >= _CHANGES_TO_SAVE:
            self._save_graph(scope, shape, index.to_bytes(), witness=max(wanted))
        return index

    def _saved_graph(self, scope: str, shape: Sequence[int]) -> bytes | None:
        statement = "SELECT checksum, CAST(data AS BLOB) FROM graphs WHERE scope = ? ORDER BY part"
        parts = self._database.select(statement, scope)
        graph = b"".join(data for _, data in parts)
        return graph if parts and parts[0][0] == _checksum(graph, shape) else None

    def _save_graph(self, scope: str, shape: Sequence[int], graph: bytes, witness: int) -> None:
        """Unless the row `witness` is gone: the scope may have been cleared since its rows were read."""
        checksum, view = _checksum(graph, shape), memoryview(graph)

        def change(connection: sqlite3.Connection) -> None:
            if connection.execute("SELECT 1 FROM neighbors WHERE id = ?", [witness]).fetchall():
                connection.execute("DELETE FROM graphs WHERE scope = ?", [scope])
                for start in range(0, len(graph), _GRAPH_PART_BYTES):
                    part = view[start : start + _GRAPH_PART_BYTES]
                    connection.execute("INSERT INTO graphs VALUES (?, ?, ?, ?)", (scope, start, checksum, part))

        self._database.write(change)


def _checksum(graph: bytes, shape: Sequence[int]) -> int:
    return zlib.crc32(graph, zlib.crc32(json.dumps([GRAPH_FORMAT, *shape]).encode()))
