"""Makes a dependent task's requests as soon as its answers arrive, while their worker still holds the document's KV.

They are the very requests that a later round will plan, which then finds them answered. So any of them may be passed
over here, as they are if the run stops between an answer and its follow-ups.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

import pyarrow as pa

from prefixflow.pipeline.planning.drafts import Draft, drafts_of
from prefixflow.pipeline.planning.planner import Source
from prefixflow.pipeline.planning.requests import plan_batches
from prefixflow.pipeline.planning.row_state import RowState
from prefixflow.pipeline.records import Entry, Planned
from prefixflow.pipeline.tables.rows import Row, read_rows
from prefixflow.pipeline.tasks.task import Ask, RowTask
from prefixflow.pipeline.run.checked_job import Workload


@dataclass
class _Progress:
    """Of one row, as far as one shard shows it."""

    entries: list[Entry] = field(default_factory=list)
    asked: set[RowTask] = field(default_factory=set)

    def is_under_way(self, task: RowTask) -> bool:
        return task in self.asked or not task.references


class FollowUps:
    def __init__(self, workload: Workload, table: pa.Table, sources: Sequence[Source]) -> None:
        """`table` is the input. What one of the `sources` can answer is left to the later round."""
        self._workload, self._table, self._sources = workload, table, sources
        self._shards: defaultdict[int, defaultdict[int, _Progress]] = defaultdict(lambda: defaultdict(_Progress))
        self._orders = count(-1, -1)
        """Below zero, so that they meet none of the round's own."""

    def after(self, shard: int, answered: Sequence[tuple[Planned, Entry]]) -> list[Planned]:
        """The requests that these answers have made possible."""
        rows = self._shards[shard]
        for _, entry in answered:
            rows[entry.row].entries.append(entry)
        holds = {request.row: request.hold for request, _ in answered}
        drafts = {d.origin.order: d for row, hold in holds.items() for d in self._drafts(row, rows[row], hold)}
        batches = plan_batches(self._workload, drafts.values())
        requests = [record for batch in batches for record in batch if isinstance(record, Planned)]
        for source in self._sources:
            known = {entry.order for entry in source(requests, drafts)}
            requests = [request for request in requests if request.order not in known]
        return requests

    def forget(self, shard: int) -> None:
        self._shards.pop(shard, None)

    def _drafts(self, index: int, progress: _Progress, hold: int) -> list[Draft]:
        drafts: list[Draft] = []
        for move in RowState(self._workload, self._row(index), [progress.entries]).moves(progress.is_under_way):
            if move.asks and isinstance(ask := move.asks[0], Ask):
                progress.asked.add(move.task)
                drafts += drafts_of(self._workload, move, self._orders, hold) if ask.stage == "answer" else ()
        return drafts

    def _row(self, index: int) -> Row:
        return next(read_rows(self._table.slice(index, 1).to_batches(), self._workload.prompt_columns, index))
