"""Plans a round: every request of every task in one tree order, with the totals."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from prefixflow.pipeline.planning.branches import TreeTop
from prefixflow.pipeline.planning.front_coding import with_shared
from prefixflow.pipeline.planning.requests import Draft, draft_requests, plan_batches
from prefixflow.pipeline.planning.sorter import TreeSorter
from prefixflow.pipeline.planning.traffic import TrafficLog
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.records import TOKEN_BYTES, Entry, Planned
from prefixflow.pipeline.results.failures import Failures
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.task import Ask
from prefixflow.pipeline.workload import Workload


class Planner:
    """The totals are complete once `plan` has been run to its end."""

    def __init__(self, workload: Workload, scratch: Path) -> None:
        self._workload = workload
        self._sorter = TreeSorter(scratch)
        self.rows = 0
        self.requests: Counter[str] = Counter()
        self.prompt_tokens: Counter[str] = Counter()
        """These two are by task."""
        self.traffic = TrafficLog().traffic()
        self.tree: list[dict[str, Any]] = []
        self.note_tokens = 0
        """The most that this round's notes can take. If there are any, another round follows."""
        self.overflows: Counter[tuple[str, str]] = Counter()
        """Rows that do not fit, by task and by what is done about it."""
        self._last_overflow: dict[tuple[str, str], int] = {}

    def plan(
        self, history: Sequence[Iterable[Entry]], refuse: Callable[[list[Entry]], None]
    ) -> Iterator[tuple[Planned, int]]:
        """Each request, and how many tokens it shares with the one before. Those that cannot run go to `refuse`."""
        drafts = draft_requests(self._workload, self._count_rows(), history)
        for batch in plan_batches(self._workload, map(self._count_fitted, drafts)):
            refused = [record for record in batch if isinstance(record, Entry)]
            for entry in refused:
                if entry.error_code == "too_long":
                    self._count_overflow(entry.task, "error", entry.row)
            refuse(refused)
            runnable = [record for record in batch if isinstance(record, Planned)]
            self.requests.update(request.task for request in runnable)
            self.note_tokens += sum(request.max_tokens for request in runnable if request.stage != "answer")
            self._sorter.add(runnable)
        ordered = counting(self._sorter.sorted(), "Sorting", "requests", self.requests.total())
        log, top = TrafficLog(), TreeTop()
        for request, shared in with_shared(ordered):
            self.prompt_tokens[request.task] += len(request.prompt) // TOKEN_BYTES
            log.add(request, shared)
            top.add(request, shared)
            yield request, shared
        self.traffic, self.tree = log.traffic(), top.nodes(self._workload.chat.tokenizer.decode)

    def _count_rows(self) -> Iterator[Row]:
        for row in counting(self._workload.rows(), "Planning", "rows"):
            self.rows += 1
            yield row

    def _count_fitted(self, draft: Draft) -> Draft:
        for action in draft.ask.fitted_by if isinstance(draft.ask, Ask) else ():
            self._count_overflow(draft.origin.task, action, draft.origin.row)
        return draft

    def _count_overflow(self, task: str, action: str, row: int) -> None:
        if self._last_overflow.get((task, action)) != row:
            self._last_overflow[task, action] = row
            self.overflows[task, action] += 1


def first_round(workload: Workload) -> tuple[Planner, Failures]:
    """Plan the first round for its totals alone."""
    failures = Failures()
    with TemporaryDirectory(prefix="prefixflow-") as scratch:
        planner = Planner(workload, Path(scratch))
        deque(planner.plan((), failures.add), maxlen=0)
    return planner, failures
