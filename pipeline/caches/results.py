"""Answers by their request's key."""

import logging
import sqlite3
import time
import zlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from prefixflow.pipeline.answers.decoding import load_decoding
from prefixflow.pipeline.caches.database import CacheSettings, Database
from prefixflow.pipeline.records import TOKEN_BYTES, Entry, Planned

logger = logging.getLogger(__name__)

_ROW_BYTES = 200
"""About what a result takes beside its texts."""
_KEYS_A_QUERY = 900


class StoredAnswer(NamedTuple):
    id: int
    key: bytes
    text: str | None
    finish_reason: str | None
    probability: float | None
    scores: str | None
    completion_tokens: int
    run_id: str
    row: int
    checksum: int
    reasoning: str | None
    reasoning_tokens: int

    def fits(self, request: Planned) -> bool:
        """Whether the request would get the same answer under its own limit, in which a thought has no part."""
        limit = request.max_tokens - load_decoding(request.decoding).thought_tokens
        length = self.completion_tokens - self.reasoning_tokens
        return length == limit and not request.must_end if self.finish_reason == "length" else length <= limit

    def entry_for(self, request: Planned, cache: str, similarity: float | None = None) -> Entry:
        tokens = len(request.prompt) // TOKEN_BYTES
        return Entry(
            **request.origin(),
            text=self.text,
            finish_reason=self.finish_reason,
            probability=self.probability,
            scores=self.scores,
            reasoning=self.reasoning,
            reasoning_tokens=self.reasoning_tokens,
            prompt_tokens=tokens,
            skipped_tokens=tokens,
            completion_tokens=self.completion_tokens,
            cache=cache,
            matched_run_id=self.run_id,
            matched_row=self.row,
            similarity=similarity,
        )


class ResultStore:
    def __init__(self, database: Database, settings: CacheSettings, model: str) -> None:
        self._database, self._settings, self._model = database, settings, model
        self._used = array("q")
        self._has_warned = False

    def find(self, keys: Sequence[bytes]) -> dict[bytes, list[StoredAnswer]]:
        """A key has several answers if they were cut off at different lengths."""

        def query(connection: sqlite3.Connection) -> dict[bytes, list[StoredAnswer]]:
            found: dict[bytes, list[StoredAnswer]] = {}
            ordered = sorted(set(keys))
            for start in range(0, len(ordered), _KEYS_A_QUERY):
                some = ordered[start : start + _KEYS_A_QUERY]
                for values in connection.execute(
                    f"SELECT {', '.join(StoredAnswer._fields)} FROM results WHERE key IN ({', '.join('?' * len(some))})"
                    " AND created >= ? AND (expires IS NULL OR expires > ?)",
                    [*some, self._settings.oldest, time.time()],
                ):
                    if (answer := StoredAnswer(*values)).checksum == _checksum(answer):
                        found.setdefault(answer.key, []).append(answer)
                    elif not self._has_warned:
                        self._has_warned = True
                        logger.warning("Damaged answers in the cache in %s are computed again.", self._settings.folder)
            return found

        return self._database.read(query) or {}

    def use(self, answer: StoredAnswer) -> None:
        """It counts as recently used from the next `flush`."""
        self._used.append(answer.id)

    def flush(self) -> None:
        """In the order of the file, so that each page is written once."""
        if used := sorted(set(self._used)):
            now, self._used = time.time(), array("q")
            statement = "UPDATE results SET used = ? WHERE id = ?"
            self._database.write(lambda connection: connection.executemany(statement, ((now, id) for id in used)))

    def add(self, entries: Sequence[Entry], run_id: str) -> None:
        """Each has a key and no error."""
        now, expiry = time.time(), self._settings.expiry
        rows = [
            (
                *(e.key, e.completion_tokens if e.finish_reason == "length" else 0),
                *(self._model, e.tenant, _size(e), now, now, expiry),
                *(e.text, e.finish_reason, e.probability, e.scores, e.completion_tokens, run_id, e.row, _checksum(e)),
                *(e.reasoning, e.reasoning_tokens),
            )
            for e in entries
        ]
        if rows:
            statement = f"INSERT OR REPLACE INTO results VALUES (NULL{', ?' * len(rows[0])})"
            self._database.write(lambda connection: connection.executemany(statement, rows))


def _size(entry: Entry) -> int:
    return _ROW_BYTES + sum(len(text or "") for text in (entry.text, entry.scores, entry.reasoning))


def _checksum(answer: StoredAnswer | Entry) -> int:
    """SQLite notices damage to its own structure, but not to a value."""
    ending = f"{answer.finish_reason} {answer.probability} {answer.scores} {answer.completion_tokens}"
    if answer.reasoning is not None or answer.reasoning_tokens:
        ending += f" {answer.reasoning} {answer.reasoning_tokens}"
    return zlib.crc32(f"{answer.key!r} {answer.text} {ending}".encode())
