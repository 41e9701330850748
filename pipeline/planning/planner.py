"""Plans a round: every request of every task in one tree order, with the totals."""

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixflow.engine.step import Indices
from prefixflow.pipeline.planning.branches import TreeTop
from prefixflow.pipeline.planning.drafts import Draft, draft_requests
from prefixflow.pipeline.planning.duplicates import Duplicates
from prefixflow.pipeline.planning.front_coding import with_shared
from prefixflow.pipeline.planning.requests import plan_batches
from prefixflow.pipeline.planning.row_state import Waiting
from prefixflow.pipeline.planning.shards import Ordered
from prefixflow.pipeline.planning.sorter import TreeSorter
from prefixflow.pipeline.planning.traffic import TrafficLog
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.records import TOKEN_BYTES, WAITING, Entry, Planned
from prefixflow.pipeline.planning.failures import Failures
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.task import Ask
from prefixflow.pipeline.run.checked_job import Workload

Settle = Callable[[list[Entry]], None]
Source = Callable[[list[Planned], Mapping[int, Draft]], list[Entry]]
"""Answers those of a batch of requests that it can without the model. Batches come in input order; drafts by order."""


class Planner:
    """Call `collect`, then run `ordered` to its end. The totals are then complete."""

    def __init__(self, workload: Workload, scratch: Path) -> None:
        self._workload = workload
        self._sorter = TreeSorter(scratch)
        self.rows = 0
        self.requests: Counter[str] = Counter()
        self.prompt_tokens: Counter[str] = Counter()
        """These two are by task."""
        self._log = TrafficLog()
        self.traffic = self._log.traffic()
        self.tree: list[dict[str, Any]] = []
        self.note_tokens = 0
        """The most that this round's notes can take. If there are any, another round follows."""
        self.waiting: Counter[str] = Counter()
        self.waiting_tokens = 0
        """By task, the requests that wait for other tasks' answers, and about what they compute if all of them run."""
        self.overflows: Counter[tuple[str, str]] = Counter()
        """Rows that do not fit, by task and by what is done about it."""
        self._last_overflow: dict[tuple[str, str], int] = {}
        self._drafts: dict[int, Draft] = {}
        self._is_settled = bytearray()
        self._leaders: Indices = np.empty(0, np.int64)
        """These three are by a request's order."""
        self.unsettled = 0
        self.has_waiting = False
        self.common_tokens = 0
        """What all unsettled requests begin with."""

    def collect(self, history: Sequence[Iterable[Entry]], settle: Settle, sources: Sequence[Source] = ()) -> None:
        """Make the requests. The entries of those that cannot run, or that a source answers, go to `settle`."""
        drafts, duplicates = draft_requests(self._workload, self._count_rows(), history), Duplicates()
        for batch in plan_batches(self._workload, map(self._note, drafts)):
            settled = [record for record in batch if isinstance(record, Entry)]
            for entry in settled:
                if entry.error_code == "too_long":
                    self._count_overflow(entry.task, "error", entry.row)
            runnable = unsettled = [record for record in batch if isinstance(record, Planned)]
            self._is_settled += bytes(len(batch))
            for source in sources:
                for entry in source(unsettled, self._drafts):
                    self._is_settled[entry.order] = True
                    settled.append(entry)
                unsettled = [request for request in unsettled if not self._is_settled[request.order]]
            if waiting := {entry.order for entry in settled if entry.stage == WAITING}:
                runnable, self.has_waiting = [request for request in runnable if request.order not in waiting], True
            settle(settled)
            duplicates.add(unsettled)
            self._drafts.clear()
            self.unsettled += len(unsettled)
            self.requests.update(request.task for request in runnable)
            self.note_tokens += sum(request.max_tokens for request in runnable if request.stage != "answer")
            self._sorter.add(runnable)
        self._leaders = duplicates.leaders(len(self._is_settled))
        self.unsettled -= int((self._leaders != np.arange(len(self._leaders))).sum())

    def ordered(self, follow: Settle) -> Iterator[Ordered]:
        """The requests that are left for the model. Duplicates go to `follow`. The totals cover all requests."""
        requests = counting(self._sorter.sorted(), "Sorting", "requests", self.requests.total())
        log, top = self._log, TreeTop()
        since_last, common, is_first = 0, sys.maxsize, True
        for request, shared in with_shared(requests):
            tokens = len(request.prompt) // TOKEN_BYTES
            log.add(request, shared)
            if not request.choice:
                self.prompt_tokens[request.task] += tokens
                top.add(request, shared)
            since_last = min(since_last, shared)
            if (leader := self._leaders.item(request.order)) != request.order:
                skipped: dict[str, Any] = {"prompt_tokens": tokens, "skipped_tokens": tokens, "matched_row": leader}
                follow([Entry(**request.origin(), **skipped, cache="duplicate")])
            elif not self._is_settled[request.order]:
                yield request, since_last
                common = common if is_first else min(common, since_last)
                since_last, is_first = sys.maxsize, False
        self.common_tokens = common if self.unsettled > 1 else 0
        self.traffic, self.tree = log.traffic(), top.nodes(self._workload.chat.tokenizer.decode)

    @property
    def stored(self) -> int:
        """The requests that a source answered."""
        return self._is_settled.count(True)

    @property
    def is_skipped(self) -> NDArray[np.bool_]:
        """By order, whether a source answered the request or it repeats another."""
        is_duplicate: NDArray[np.bool_] = self._leaders != np.arange(len(self._leaders))
        return is_duplicate | np.array(self._is_settled, np.bool_)

    def _count_rows(self) -> Iterator[Row]:
        for row in counting(self._workload.rows(), "Planning", "rows"):
            self.rows += 1
            yield row

    def _note(self, draft: Draft) -> Draft:
        self._drafts[draft.origin.order] = draft
        if isinstance(draft.ask, Waiting):
            self.waiting[draft.origin.task] += draft.ask.requests
            self.waiting_tokens += draft.ask.tokens
        elif isinstance(ask := draft.ask, Ask):
            if ask.tools or ask.decoding.json_schema or ask.decoding.thinking:
                self._log.mark(draft.origin.order, ask)
            for action in ask.fitted_by:
                self._count_overflow(draft.origin.task, action, draft.origin.row)
        return draft

    def _count_overflow(self, task: str, action: str, row: int) -> None:
        if self._last_overflow.get((task, action)) != row:
            self._last_overflow[task, action] = row
            self.overflows[task, action] += 1


def first_round(workload: Workload, sources: Sequence[Source] = ()) -> tuple[Planner, Failures]:
    """Plan the first round for its totals alone."""
    failures = Failures()
    with TemporaryDirectory(prefix="prefixflow-") as scratch:
        planner = Planner(workload, Path(scratch))
        planner.collect((), failures.add, sources)
        deque(planner.ordered(failures.add), maxlen=0)
    return planner, failures
