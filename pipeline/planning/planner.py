"""Plans a round: every request of every task in one tree order, with the totals."""

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from more_itertools import consume
from numpy.typing import NDArray

from prefixflow.engine.step import Indices
from prefixflow.pipeline.planning.branches import TreeTop
from prefixflow.pipeline.planning.builder import RequestBuilder
from prefixflow.pipeline.planning.columns import RequestColumns
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.planning.duplicates import Duplicates
from prefixflow.pipeline.planning.failures import Failures
from prefixflow.pipeline.planning.front_coding import shared_lengths
from prefixflow.pipeline.planning.row_state import Waiting
from prefixflow.pipeline.planning.schema_notes import SchemaNotes
from prefixflow.pipeline.planning.shards import Ordered
from prefixflow.pipeline.planning.sorter import Sorter
from prefixflow.pipeline.planning.traffic import Traffic, TrafficLog
from prefixflow.pipeline.progress import counting, counting_parts
from prefixflow.pipeline.records import Answer, Request
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.prompt import Prompt

Source = Callable[[list[Request], Mapping[int, Draft]], list[Answer]]
"""Answers those of a batch of requests that it can without the model. Batches come in input order; drafts by order."""


class Sinks(NamedTuple):
    """Each request ends in one of these."""

    settled: Callable[[list[Answer]], None]
    """Those that cannot run, that wait, or that a source has answered."""
    duplicates: Callable[[list[Answer]], None]
    left: Callable[[Iterator[Ordered], int], None] = lambda *_: None
    """Those for the model, in tree order, and their number. It takes all of them, or none."""
    drafts: Callable[[Sequence[Draft]], None] = lambda _: None
    """It sees each batch, beside those."""


@dataclass
class Counts:
    rows: int = 0
    requests: Counter[str] = field(default_factory=Counter)
    prompt_tokens: Counter[str] = field(default_factory=Counter)
    waiting: Counter[str] = field(default_factory=Counter)
    """These three are by task. The last has the requests that wait for other tasks' answers."""
    waiting_tokens: int = 0
    """About what those compute if all of them run."""
    note_tokens: int = 0
    """The most that this round's notes can take."""
    stored: Counter[str] = field(default_factory=Counter)
    """By task, the requests that a source answered."""
    overflows: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Rows that do not fit, by task and by what is done about it."""
    common_tokens: int = 0
    """What all requests for the model begin with."""
    is_last: bool = True
    """Unless an answer must be tried again."""
    schemas: SchemaNotes = field(default_factory=SchemaNotes)


@dataclass(frozen=True)
class RoundPlan:
    counts: Counts
    traffic: Traffic
    tree: list[dict[str, Any]]
    is_skipped: NDArray[np.bool_]
    """By order, whether a source answered the request or it repeats another."""

    @property
    def left(self) -> Traffic:
        """The requests for the model."""
        return self.traffic.only(~self.is_skipped[self.traffic.order])


def plan_round(
    builder: RequestBuilder,
    scratch: Path,
    sinks: Sinks,
    sources: Sequence[Source] = (),
    history: Sequence[Iterable[Answer]] = (),
) -> RoundPlan:
    planner = _Planner(Sorter(scratch), sinks, sources)
    drafts = builder.drafter.drafts(planner.counted(builder.input.with_known()), history)
    for batch in builder.encoder.batches(map(planner.note, drafts)):
        planner.add(batch)
    is_settled = np.array(planner.is_settled, np.bool_)
    leaders = planner.duplicates.leaders(len(is_settled))
    is_skipped = is_settled | (leaders != np.arange(len(leaders)))
    left = planner.unsettled - int(is_skipped.sum()) + planner.counts.stored.total()
    parts = planner.in_tree_order(leaders, is_skipped)
    sinks.left(chain.from_iterable(zip(part.requests(), shared, strict=True) for part, shared in parts), left)
    consume(parts)
    tree = planner.top.nodes(builder.model.chat.tokenizer.decode)
    return RoundPlan(planner.counts, planner.log.traffic(), tree, is_skipped)


def first_round(builder: RequestBuilder, sources: Sequence[Source] = ()) -> tuple[RoundPlan, Failures]:
    """Plan the first round for its totals alone."""
    failures = Failures()
    with TemporaryDirectory(prefix="prefixflow-") as scratch:
        return plan_round(builder, Path(scratch), Sinks(failures.add, failures.add), sources), failures


class _Planner:
    def __init__(self, sorter: Sorter, sinks: Sinks, sources: Sequence[Source]) -> None:
        self._sorter, self._sinks, self._sources = sorter, sinks, sources
        self.counts, self.log, self.top, self.duplicates = Counts(), TrafficLog(), TreeTop(), Duplicates()
        self.unsettled = 0
        self.is_settled = bytearray()
        """By a request's order."""
        self._drafts: deque[Draft] = deque()
        self._last_overflow: dict[tuple[str, str], int] = {}

    def counted(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in counting(rows, "Planning", "rows"):
            self.counts.rows += not row.calibrates
            yield row

    def note(self, draft: Draft) -> Draft:
        self._drafts.append(draft)
        if not isinstance(prompt := draft.prompt, Prompt) or prompt.decoding.json_schema or prompt.stage != "answer":
            self.counts.schemas.add(draft)
        if isinstance(prompt, Waiting):
            self.counts.waiting[draft.origin.task] += prompt.requests
            self.counts.waiting_tokens += prompt.tokens
        elif isinstance(prompt, Prompt):
            if prompt.tools or prompt.decoding.json_schema or prompt.decoding.thinking:
                self.log.mark(draft.origin.order, prompt)
            for action in prompt.fitted_by:
                self._count_overflow(draft.origin.task, action, draft.origin.row)
        return draft

    def add(self, batch: list[Request | Answer]) -> None:
        counts, settled = self.counts, [record for record in batch if isinstance(record, Answer)]
        for answer in settled:
            if answer.error_code == "too_long":
                self._count_overflow(answer.task, "error", answer.row)
        runnable = unsettled = [record for record in batch if isinstance(record, Request)]
        self.is_settled += bytes(len(batch))
        drafts = {record.order: self._drafts.popleft() for record in batch}
        for source in self._sources:
            for answer in source(unsettled, drafts):
                self.is_settled[answer.order] = True
                settled.append(answer)
                counts.stored[answer.task] += 1
            unsettled = [request for request in unsettled if not self.is_settled[request.order]]
        if waiting := {answer.order for answer in settled if answer.is_waiting}:
            runnable = [request for request in runnable if request.order not in waiting]
        counts.waiting_tokens += _inherited_tokens(runnable, unsettled, drafts.values()) if waiting else 0
        self._sinks.settled(settled)
        self.duplicates.add(unsettled)
        self._sinks.drafts(list(drafts.values()))
        self.unsettled += len(unsettled)
        if runnable:
            self._sorter.add(columns := RequestColumns.of(runnable))
            self._count(columns, runnable)
        counts.is_last &= not (waiting or counts.note_tokens)

    def in_tree_order(
        self, leaders: Indices, is_skipped: NDArray[np.bool_]
    ) -> Iterator[tuple[RequestColumns, list[int]]]:
        """The requests for the model, and what each shares with the one of them before it."""
        since_last, common, is_first = sys.maxsize, sys.maxsize, True
        for part, shared in _with_shared(self._sorter.sorted(), self.counts.requests.total()):
            self.log.add(part, shared)
            if len(own := np.flatnonzero(~part.forks)):
                self.top.add(part if len(own) == len(part) else part.take(own.tolist()), shared[own])
            orders = part.numbers("order")
            if repeats := np.flatnonzero(leaders[orders] != orders).tolist():
                self._sinks.duplicates([_duplicate(each, leaders) for each in part.take(repeats).requests()])
            left = np.flatnonzero(~is_skipped[orders])
            # Two requests share the least that any neighbors between them do.
            between = np.concatenate([[since_last], shared, [sys.maxsize]])
            *least, since_last = np.minimum.reduceat(between, np.append(0, left + 2)).tolist()
            if least:
                common, is_first = min([common, *least[is_first:]]), False
                yield part if len(left) == len(part) else part.take(left.tolist()), least
        self.counts.common_tokens = 0 if common == sys.maxsize else common

    def _count(self, columns: RequestColumns, requests: list[Request]) -> None:
        counts, tasks, tokens = self.counts, columns["task"], columns.prompt_tokens * ~columns.forks
        counts.requests.update(tasks)
        for task, length in zip(tasks, tokens.tolist(), strict=True):
            counts.prompt_tokens[task] += length
        if columns.same.get("stage") != "answer":
            counts.note_tokens += sum(request.max_tokens for request in requests if not request.is_final)

    def _count_overflow(self, task: str, action: str, row: int) -> None:
        if self._last_overflow.get((task, action)) != row:
            self._last_overflow[task, action] = row
            self.counts.overflows[task, action] += 1


def _with_shared(parts: Iterable[RequestColumns], total: int) -> Iterator[tuple[RequestColumns, Indices]]:
    last: list[Request] = []
    for part in counting_parts(parts, "Sorting", "requests", total):
        shared, pair = part.shared(), [*last, part.request(0)]
        shared[0] = shared_lengths([each.prompt for each in pair], [each.fence for each in pair])[-1]
        last = [part.request(-1)]
        yield part, shared


def _duplicate(request: Request, leaders: Indices) -> Answer:
    tokens, leader = request.length, leaders.item(request.order)
    return Answer(*request.origin(), cache="duplicate", repeats=leader, prompt_tokens=tokens, skipped_tokens=tokens)


def _inherited_tokens(runnable: list[Request], unsettled: list[Request], drafts: Iterable[Draft]) -> int:
    """What waiting tasks would have found in the KV of requests that are stored, and so never run."""
    running = {request.row for request in unsettled}
    lengths = {request.row: request.length for request in reversed(runnable) if request.row not in running}
    waiting = ((draft.origin.row, draft.prompt) for draft in drafts if isinstance(draft.prompt, Waiting))
    return round(sum(each.inherits * lengths.get(row, 0) for row, each in waiting))
