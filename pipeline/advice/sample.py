"""The first requests of a job, on which a fix can be tried."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, AnyStr

from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.planning.builder import RequestBuilder
from prefixflow.pipeline.planning.row_state import Waiting
from prefixflow.pipeline.prompts.encoding import common_beginning, shared_length
from prefixflow.pipeline.prompts.messages import Message
from prefixflow.pipeline.records import TOKEN_BYTES, Packed
from prefixflow.pipeline.tables.rows import HELD_BYTES, Row
from prefixflow.pipeline.tasks.prompt import Prompt

Conversation = Sequence[Message]

_REQUESTS, _CHARACTERS = 2000, 8 << 20
_OPENING = 40
"""The characters by which a value is recognized in a prompt."""
_LEAST_SHARE, _LEAST_TOKENS_A_REQUEST = 0.1, 24
"""A fix is worth a warning if it saves this share of the computed tokens, and this many for each request it helps."""


def tree_size(texts: Sequence[AnyStr]) -> int:
    start = len(common_beginning(texts)) if texts else 0
    rests = sorted(text[start:] for text in texts)
    return start + sum(map(len, rests)) - sum(shared_length(*pair) for pair in pairwise(rests))


@dataclass(frozen=True)
class Finding:
    code: str
    place: str
    cause: str
    fix: str
    wasted_tokens: int | None = None


class Sample:
    def __init__(self, job: Job, builder: RequestBuilder, requests: int | None = None) -> None:
        """So many `requests`, or else as many as are cheap to try fixes on."""
        self.job, self.builder = job, builder
        self.prompts: list[Prompt] = []
        self.origins: list[tuple[str, Row]] = []
        self.rows = size = held = 0
        most, characters = (_REQUESTS, _CHARACTERS) if requests is None else (requests, math.inf)
        for origin, _, row, given, *_ in builder.drafts():
            prompt = given.likely if isinstance(given, Waiting) else given
            if len(self.prompts) == most or size >= characters or row.index >= _REQUESTS:
                break
            if row.index >= self.rows:
                if held >= HELD_BYTES:
                    break
                self.rows, held = row.index + 1, held + row.size
            if isinstance(prompt, Prompt) and len(prompt.text) < _CHARACTERS and not (prompt.is_raw or prompt.choice):
                self.prompts.append(prompt)
                self.origins.append((origin.task, row))
                size += len(prompt.text)
        self.texts = [prompt.text for prompt in self.prompts]

    @cached_property
    def characters(self) -> int:
        return tree_size(self.texts)

    @cached_property
    def tokens(self) -> int:
        return self._tree_tokens(self._encoded)

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self._runnable(self._encoded))) // TOKEN_BYTES

    def column_at(self, members: Sequence[int], turn: int, fork: int) -> str | None:
        """The column that makes these requests differ at character `fork` of a message."""
        rows = [self.origins[index][1] for index in members]
        content, found = self.prompts[members[0]].messages[turn]["content"], {}
        for column in self.places(members[0]):
            value = str(rows[0].cells[column]).strip()
            if value and any(row.cells[column] != rows[0].cells[column] for row in rows):
                found[column] = content.find(value[:_OPENING], max(0, fork - len(value)))
        return min((column for column, at in found.items() if at >= 0), key=found.__getitem__, default=None)

    def places(self, index: int) -> Mapping[str, str]:
        return next(task.places for task in self.builder.drafter.tasks if task.name == self.origins[index][0])

    def with_changes(self, changed: dict[int, Conversation]) -> list[str]:
        """The prompts, with some of their conversations replaced."""
        texts, chat = list(self.texts), self.builder.model.chat
        for index, messages in changed.items():
            if messages != (prompt := self.prompts[index]).messages:
                with suppress(RowError):
                    texts[index] = chat.render(messages, prompt.tools, bool(prompt.decoding.thinking))
        return texts

    def saving(self, texts: Sequence[str], requests: int) -> int:
        """The tokens saved if these were the prompts, or 0 if that is too little for so many `requests`."""
        # Characters are counted first, so that a job with nothing to fix is never tokenized again.
        if texts == self.texts or self.characters - tree_size(texts) < _LEAST_SHARE / 2 * self.characters:
            return 0
        saved = self.tokens - self._tree_tokens(self.builder.encoder.tokens(list(texts)))
        return saved if saved >= max(_LEAST_SHARE * self.tokens, _LEAST_TOKENS_A_REQUEST * max(1, requests - 1)) else 0

    def warning(self, finding: Finding, rows: int) -> dict[str, Any]:
        """`rows` is the size of the whole input."""
        scope = "" if self.rows >= rows else f" in the first {self.rows:,} of {rows:,} rows alone"
        waste = f" That wastes {finding.wasted_tokens:,} tokens{scope}." if finding.wasted_tokens else ""
        return warning(finding, waste) | {"sampled_rows": self.rows}

    @cached_property
    def _encoded(self) -> list[Packed]:
        return self.builder.encoder.tokens(self.texts)

    def _runnable(self, prompts: list[Packed]) -> list[Packed]:
        """Without the requests that are too long as they stand: they never run, so they waste nothing."""
        size = self.builder.drafter.window.size * TOKEN_BYTES
        return [new for old, new in zip(self._encoded, prompts, strict=True) if len(old) < size]

    def _tree_tokens(self, prompts: list[Packed]) -> int:
        return tree_size(self._runnable(prompts)) // TOKEN_BYTES


def warning(finding: Finding, waste: str = "") -> dict[str, Any]:
    message = f"{finding.place}: {finding.cause}{waste} {finding.fix}"
    return {"code": finding.code, "message": message, "place": finding.place, "wasted_tokens": finding.wasted_tokens}
