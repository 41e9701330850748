"""Answers that a run has before their round is planned: a retired round's, and follow-ups."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from prefixflow.pipeline.records import Entry, Origin, Planned
from prefixflow.pipeline.worker_stats import Effort
from prefixflow.pipeline.store.answer_files import in_input_order, read_efforts


class Salvage:
    """Under one fingerprint, a request for the same part of the same row is the same request."""

    def __init__(self, files: Sequence[Path], *, with_errors: bool) -> None:
        """Without its errors, a round that is planned again runs only its failed or lost requests."""
        self._files, self._with_errors = files, with_errors
        self._entries = in_input_order(files) if files else iter(())
        self._read: dict[tuple[object, ...], deque[Entry]] = {}
        self._last_row = -1
        self._unused_tokens = 0

    def __call__(self, requests: list[Planned], _: object) -> list[Entry]:
        if not (self._files and requests):
            return []
        self._read_past(requests[-1].row)
        found = []
        for request in requests:
            entry = entries.popleft() if (entries := self._read.get(_identity(request))) else None
            if entry and (self._with_errors or not entry.error_code):
                self._unused_tokens -= entry.computed_tokens + entry.decode_tokens
                found.append(replace(entry, order=request.order))
        self._read = {key: entries for key, entries in self._read.items() if entries and entries[0].row >= request.row}
        return found

    def efforts(self) -> Iterator[Effort]:
        """Once the round is planned: the old efforts, with the tokens of the entries not kept as discarded."""
        self._unused_tokens += sum(entry.computed_tokens + entry.decode_tokens for entry in self._entries)
        if efforts := read_efforts(self._files):
            efforts[0].discarded_tokens += self._unused_tokens
        yield from efforts

    def _read_past(self, row: int) -> None:
        while self._last_row <= row and (entry := next(self._entries, None)):
            self._read.setdefault(_identity(entry), deque()).append(entry)
            self._last_row = entry.row
            self._unused_tokens += entry.computed_tokens + entry.decode_tokens


def _identity(request: Origin) -> tuple[object, ...]:
    return (
        request.row,
        request.task,
        request.item,
        request.choice,
        request.stage,
        request.chunk_start,
        request.chunk_end,
    )
