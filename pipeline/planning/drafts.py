"""Rows to requests as text."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, groupby
from operator import attrgetter
from typing import NamedTuple

from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.planning.estimates import Outlook
from prefixflow.pipeline.planning.row_state import Move, RowState, Waiting
from prefixflow.pipeline.records import WAITING, Entry, Origin
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.task import Ask, RowTask
from prefixflow.pipeline.run.checked_job import Workload


class Draft(NamedTuple):
    """A request before it is tokenized, or the reason that a row has none."""

    origin: Origin
    task: RowTask
    row: Row
    ask: Ask | RowError | Waiting
    hold: int = 0


def draft_requests(workload: Workload, rows: Iterable[Row], history: Sequence[Iterable[Entry]] = ()) -> Iterator[Draft]:
    """The next round's requests. `history` has each earlier round's entries, in input order."""
    order, outlook = count(), Outlook(workload) if workload.needed and not history else None
    for row, rounds in _with_history(rows, history):
        moves: Iterable[Move] = RowState(workload, row, rounds).moves()
        moves, hold = outlook.of(list(moves)) if outlook else (moves, 0)
        for move in moves:
            yield from drafts_of(workload, move, order, hold)


def drafts_of(workload: Workload, move: Move, order: Iterator[int], hold: int) -> Iterator[Draft]:
    task, row, asks = move
    try:
        tenant = None if isinstance(asks[0], RowError) else workload.privacy.tenant(row)
    except RowError as error:
        tenant, asks = None, [error]
    is_sensitive = workload.privacy.is_sensitive(row)
    for ask in asks:
        origin = Origin(
            order=next(order), row=row.index, task=task.name, item=task.item, tenant=tenant, is_sensitive=is_sensitive
        )
        if isinstance(ask, Ask):
            origin.stage, origin.truncated_tokens = ask.stage, ask.truncated_tokens
            origin.item, origin.choice = task.item if ask.item is None else ask.item, ask.choice
            origin.chunk_start, origin.chunk_end = ask.span or (None, None)
        elif isinstance(ask, Waiting):
            origin.stage = WAITING
        yield Draft(origin, task, row, ask, hold if origin.stage == "answer" and task.name in workload.needed else 0)


def _with_history(rows: Iterable[Row], history: Sequence[Iterable[Entry]]) -> Iterator[tuple[Row, list[list[Entry]]]]:
    streams = [groupby(entries, attrgetter("row")) for entries in history]
    heads = [next(stream, None) for stream in streams]
    for row in rows:
        rounds: list[list[Entry]] = [[] for _ in streams]
        for index, head in enumerate(heads):
            if head and head[0] == row.index:
                rounds[index], heads[index] = list(head[1]), next(streams[index], None)
        yield row, rounds
