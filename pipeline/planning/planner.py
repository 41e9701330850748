"""Plans a round: every request of every task in one tree order, with the totals."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from prefixflow.pipeline.planning.front_coding import with_shared
from prefixflow.pipeline.planning.requests import draft_requests, plan_batches
from prefixflow.pipeline.planning.sorter import TreeSorter
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.records import TOKEN_BYTES, Entry, Planned
from prefixflow.pipeline.tables.rows import Row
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
        self.tree_tokens = 0

    def plan(self, rows: Iterable[Row], refuse: Callable[[list[Entry]], None]) -> Iterator[tuple[Planned, int]]:
        """Each request, and how many tokens it shares with the one before. Those that cannot run go to `refuse`."""
        for batch in plan_batches(self._workload, draft_requests(self._workload, counting(rows, "Planning", "rows"))):
            self.rows = batch[-1].row + 1
            refuse([record for record in batch if isinstance(record, Entry)])
            runnable = [record for record in batch if isinstance(record, Planned)]
            self.requests.update(request.task for request in runnable)
            self._sorter.add(runnable)
        ordered = counting(self._sorter.sorted(), "Sorting", "requests", self.requests.total())
        for request, shared in with_shared(ordered):
            self.prompt_tokens[request.task] += len(request.prompt) // TOKEN_BYTES
            self.tree_tokens += len(request.prompt) // TOKEN_BYTES - shared
            yield request, shared
