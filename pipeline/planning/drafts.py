"""Rows to prompts, each with what it is for."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, groupby, repeat
from operator import attrgetter
from typing import NamedTuple

from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.planning.estimates import FollowUpEstimator
from prefixflow.pipeline.planning.row_state import Move, RowState, Waiting
from prefixflow.pipeline.records import Answer, Origin
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.fitting.window import Window
from prefixflow.pipeline.tasks.graph import TaskGraph
from prefixflow.pipeline.tasks.privacy import Privacy
from prefixflow.pipeline.tasks.prompt import Prompt
from prefixflow.pipeline.tasks.task import RowTask

Prompters = list[tuple[RowTask, Callable[[Row], Prompt]]]


class Draft(NamedTuple):
    """A request before it is tokenized, or the reason that a row has none."""

    origin: Origin
    task: RowTask
    row: Row
    prompt: Prompt | RowError | Waiting
    hold: int = 0
    followed_by: Sequence[str] = ()
    """With a `hold`: about what the row's waiting tasks will ask."""


@dataclass(frozen=True)
class Drafter:
    """For one model's rounds. The tasks of other models wait."""

    tasks: TaskGraph
    privacy: Privacy
    windows: Mapping[str, Window]
    """By task: that of its model."""
    window: Window
    holds_kv: bool

    def drafts(self, rows: Iterable[Row], history: Sequence[Iterable[Answer]] = ()) -> Iterator[Draft]:
        """The next round's. `history` has each earlier round's answers, in input order."""
        may_wait = self.tasks.needed or len(set(self.windows.values())) > 1
        estimator = FollowUpEstimator(self.tasks, self.windows, self.window) if may_wait and not history else None
        order = count()
        prompters = [] if may_wait or history else self._prompters()
        rows = self.tasks.prepared(rows)
        for row, rounds in _with_history(rows, history) if history else zip(rows, repeat(())):
            if prompters and (prompts := _only_prompts(row, prompters)):
                for task, prompt in prompts:
                    yield Draft(Origin(next(order), row.index, task.name, task.item), task, row, prompt)
                continue
            moves: Iterable[Move] = self.state(row, rounds).moves()
            moves, hold = estimator.of(list(moves)) if estimator else (moves, 0)
            hold = hold if self.holds_kv and not row.calibrates else 0
            waiting = (move.prompts[0] for move in moves) if hold else ()
            followed_by = [each.likely.text for each in waiting if isinstance(each, Waiting) and each.likely]
            for move in moves:
                yield from self.drafts_of(move, order, hold, followed_by)

    def _prompters(self) -> Prompters:
        """Empty unless every task has one, and nothing else bears on a row."""
        if self.privacy.is_needed or self.tasks.corrections.texts or any(task.escalates for task in self.tasks):
            return []
        try:
            prompters = [(task, each) for task in self.tasks if (each := task.prompter(self.window.chat))]
        except RowError:
            return []
        return prompters if len(prompters) == len(self.tasks.in_order) else []

    def state(self, row: Row, rounds: Sequence[Sequence[Answer]]) -> RowState:
        return RowState(self.tasks, self.windows, self.window, row, rounds)

    def drafts_of(
        self, move: Move, order: Iterator[int], hold: int, followed_by: Sequence[str] = ()
    ) -> Iterator[Draft]:
        task, row, prompts = move
        try:
            tenant = None if isinstance(prompts[0], RowError) else self.privacy.tenant(row)
        except RowError as error:
            tenant, prompts = None, [error]
        is_sensitive, is_needed = self.privacy.is_sensitive(row), task.name in self.tasks.needed
        for prompt in prompts:
            origin = Origin(order=next(order), row=row.index, task=task.name, item=task.item)
            origin.tenant, origin.is_sensitive = tenant, is_sensitive
            if isinstance(prompt, Prompt):
                origin.stage, origin.truncated_tokens = prompt.stage, prompt.truncated_tokens
                origin.item, origin.choice = task.item if prompt.item is None else prompt.item, prompt.choice
                origin.is_sensitive |= self.privacy.matches(prompt.quoted)
                origin.chunk_start, origin.chunk_end = prompt.span or (None, None)
            is_held = is_needed and origin.stage == "answer"
            yield Draft(origin, task, row, prompt, hold, followed_by) if is_held else Draft(origin, task, row, prompt)


def _only_prompts(row: Row, prompters: Prompters) -> list[tuple[RowTask, Prompt]]:
    """Empty for a row that must go the long way, which also finds its errors."""
    try:
        return [] if row.fault or row.calibrates else [(task, prompter(row)) for task, prompter in prompters]
    except RowError:
        return []


def _with_history(rows: Iterable[Row], history: Sequence[Iterable[Answer]]) -> Iterator[tuple[Row, list[list[Answer]]]]:
    streams = [groupby(answers, attrgetter("row")) for answers in history]
    heads = [next(stream, None) for stream in streams]
    for row in rows:
        rounds: list[list[Answer]] = [[] for _ in streams]
        for index, head in enumerate(heads):
            if head and head[0] == row.index:
                rounds[index], heads[index] = list(head[1]), next(streams[index], None)
        yield row, rounds
