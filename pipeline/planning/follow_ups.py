"""Makes a dependent task's requests as soon as its answers arrive, while their worker still holds the document's KV.

They are the very requests that a later round will plan, which then finds them answered. So any of them may be passed
over here, as they are if the run stops between an answer and its follow-ups.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import pyarrow as pa

from prefixflow.pipeline.planning.builder import RequestBuilder
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.planning.planner import Source
from prefixflow.pipeline.records import Answer, Request
from prefixflow.pipeline.tables.rows import Row, read_rows
from prefixflow.pipeline.tasks.prompt import Prompt
from prefixflow.pipeline.tasks.task import RowTask


@dataclass
class _Progress:
    """Of one row, as far as one shard shows it."""

    answers: list[Answer] = field(default_factory=list)
    asked: set[RowTask] = field(default_factory=set)

    def is_under_way(self, task: RowTask) -> bool:
        return task in self.asked or not task.references


class FollowUps:
    def __init__(self, builder: RequestBuilder, table: pa.Table, sources: Sequence[Source]) -> None:
        """`table` is the input. What one of the `sources` can answer is left to the later round."""
        self._builder, self._table, self._sources = builder, table, sources
        self._shards: defaultdict[int, defaultdict[int, _Progress]] = defaultdict(lambda: defaultdict(_Progress))
        self._orders = count(1 << 62)
        """Far beyond the round's own."""

    def after(self, shard: int, answered: Sequence[tuple[Request, Answer]]) -> list[Request]:
        """The requests that these answers have made possible."""
        rows = self._shards[shard]
        for _, answer in answered:
            rows[answer.row].answers.append(answer)
        holds = {request.row: request.hold for request, _ in answered}
        drafts = {d.origin.order: d for row, hold in holds.items() for d in self._drafts(row, rows[row], hold)}
        requests = [replace(request, is_follow_up=True) for request in self._builder.encoder.requests(drafts.values())]
        for source in self._sources:
            known = {answer.order for answer in source(requests, drafts)}
            requests = [request for request in requests if request.order not in known]
        return requests

    def forget(self, shard: int) -> None:
        self._shards.pop(shard, None)

    def _drafts(self, index: int, progress: _Progress, hold: int) -> list[Draft]:
        drafter, drafts = self._builder.drafter, list[Draft]()
        for move in drafter.state(self._row(index), [progress.answers]).moves(progress.is_under_way):
            if move.prompts and isinstance(prompt := move.prompts[0], Prompt):
                progress.asked.add(move.task)
                drafts += drafter.drafts_of(move, self._orders, hold) if prompt.stage == "answer" else ()
        return drafts

    def _row(self, index: int) -> Row:
        return next(read_rows(self._table.slice(index, 1).to_batches(), self._builder.input.prompt_columns, index))


def with_their_dependents(requests: list[Request], drafts: Mapping[int, Draft]) -> list[Answer]:
    """A source that puts off a row's requests if what its waiting tasks need is already known.

    No follow-up is made from a stored answer, so those tasks would compute the row's document again in the next round.
    Notes are never put off: all of one task's must be in one round.
    """
    held = {request.row for request in requests if request.hold}
    running = {request.order for request in requests}
    rows = {draft.origin.row for order, draft in drafts.items() if draft.hold and order not in running} - held
    return [Answer(*each.origin(), is_waiting=True) for each in requests if each.row in rows and each.stage == "answer"]
