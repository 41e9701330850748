"""Answers that a run has before their round is planned: a retired round's, and follow-ups."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from prefixflow.pipeline.records import Answer, Request, WorkerStats
from prefixflow.pipeline.store.answer_files import in_input_order, read_stats

_identity = attrgetter("row", "task", "item", "choice", "stage", "chunk_start", "chunk_end")


class EarlierAnswers:
    """Under one fingerprint, a request for the same part of the same row is the same request."""

    def __init__(self, files: Sequence[Path], *, with_errors: bool) -> None:
        """Without its errors, a round that is planned again runs only its failed or lost requests.

        A first try that broke its schema is kept, since its retry quotes it and decides whether the row fails.
        """
        self._files, self._with_errors = files, with_errors
        self._answers = in_input_order(files) if files else iter(())
        self._read: dict[tuple[object, ...], deque[Answer]] = {}
        self._last_row = -1
        self._unused_tokens = 0

    def __call__(self, requests: list[Request], _: object) -> list[Answer]:
        if not (self._files and requests):
            return []
        self._read_past(requests[-1].row)
        found = []
        for request in requests:
            answer = answers.popleft() if (answers := self._read.get(_identity(request))) else None
            if answer and not answer.is_waiting and (self._with_errors or answer.is_retried or not answer.error_code):
                self._unused_tokens -= answer.computed_tokens + answer.decode_tokens
                found.append(replace(answer, order=request.order, is_follow_up=False))
        self._read = {key: answers for key, answers in self._read.items() if answers and answers[0].row >= request.row}
        return found

    def stats(self) -> Iterator[WorkerStats]:
        """Once the round is planned: the old stats, with the tokens of the answers not kept as discarded."""
        self._unused_tokens += sum(answer.computed_tokens + answer.decode_tokens for answer in self._answers)
        if stats := read_stats(self._files):
            stats[0].discarded_tokens += self._unused_tokens
        yield from stats

    def _read_past(self, row: int) -> None:
        while self._last_row <= row and (answer := next(self._answers, None)):
            self._read.setdefault(_identity(answer), deque()).append(answer)
            self._last_row = answer.row
            self._unused_tokens += answer.computed_tokens + answer.decode_tokens
