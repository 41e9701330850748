"""Answers by their request's key."""

import logging
import sqlite3
import time
import zlib
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from more_itertools import chunked

from prefixflow.pipeline.answers.decoding import load_decoding
from prefixflow.pipeline.answers.scores import dump_scores, load_scores
from prefixflow.pipeline.answers.thoughts import DEFAULT_BUDGET
from prefixflow.pipeline.caches.database import CacheSettings, Database
from prefixflow.pipeline.records import Answer, Request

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

    def fits(self, request: Request) -> bool:
        """Whether the request would get the same answer under its own limit, in which a thought has no part."""
        decoding = load_decoding(request.decoding)
        limit = request.max_tokens - decoding.thought_tokens
        if request.conversation and self.reasoning and not self.reasoning_tokens:  # Its server counts both as one.
            limit += DEFAULT_BUDGET if decoding.thinking is True else decoding.thinking
        length = self.completion_tokens - self.reasoning_tokens
        return length == limit and not request.must_end if self.finish_reason == "length" else length <= limit

    def answer_for(self, request: Request, cache: str, similarity: float | None = None) -> Answer:
        return Answer(
            *request.origin(),
            text=self.text,
            finish_reason=self.finish_reason,
            probability=self.probability,
            **load_scores(self.scores),
            reasoning=self.reasoning,
            reasoning_tokens=self.reasoning_tokens,
            prompt_tokens=request.length,
            skipped_tokens=request.length,
            completion_tokens=self.completion_tokens,
            cache=cache,
            matched_run_id=self.run_id,
            matched_row=self.row,
            similarity=similarity,
        )


Stored = dict[bytes | None, list[StoredAnswer]]


class ResultStore:
    def __init__(self, database: Database, settings: CacheSettings, model: str) -> None:
        self._database, self._settings, self._model = database, settings, model
        self._used = array("q")
        self._has_warned = False

    def find(self, keys: Iterable[bytes | None]) -> Stored:
        """A key has several answers if they were cut off at different lengths."""

        def query(connection: sqlite3.Connection) -> Stored:
            found: Stored = {}
            for some in chunked(sorted(set(filter(None, keys))), _KEYS_A_QUERY):
                for values in connection.execute(
                    f"SELECT {', '.join(StoredAnswer._fields)} FROM results WHERE key IN ({', '.join('?' * len(some))})"
                    " AND created >= ? AND (expires IS NULL OR expires > ?)",
                    [*some, self._settings.oldest, time.time()],
                ):
                    if (answer := StoredAnswer(*values)).checksum == _checksum(answer, answer.scores):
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
        used, now, self._used = sorted(set(self._used)), time.time(), array("q")
        self._database.write_each("UPDATE results SET used = ? WHERE id = ?", ((now, id) for id in used))

    def add(self, answers: Sequence[Answer], run_id: str) -> None:
        """Each has a key and no error."""
        owner, times, rows = self._model, (time.time(),) * 2, []
        for a in answers:
            scores, cut_at = dump_scores(a), a.completion_tokens if a.finish_reason == "length" else 0
            size = _ROW_BYTES + sum(len(text or "") for text in (a.text, scores, a.reasoning))
            ending = a.text, a.finish_reason, a.probability, scores, a.completion_tokens
            checks = run_id, a.row, _checksum(a, scores), a.reasoning, a.reasoning_tokens
            rows.append((a.key, cut_at, owner, a.tenant, size, *times, self._settings.expiry, *ending, *checks))
        self._database.write_each(f"INSERT OR REPLACE INTO results VALUES (NULL{', ?' * 18})", rows)


def _checksum(answer: StoredAnswer | Answer, scores: str | None) -> int:
    """SQLite notices damage to its own structure, but not to a value."""
    ending = f"{answer.finish_reason} {answer.probability} {scores} {answer.completion_tokens}"
    if answer.reasoning is not None or answer.reasoning_tokens:
        ending += f" {answer.reasoning} {answer.reasoning_tokens}"
    return zlib.crc32(f"{answer.key!r} {answer.text} {ending}".encode())
