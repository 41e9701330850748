"""Where one row's tasks stand after the answers so far, and what each of them asks next."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from prefixflow.pipeline.errors import NullError, RowError
from prefixflow.pipeline.records import WAITING, Entry
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.references import References
from prefixflow.pipeline.tasks.task import Ask, RowTask
from prefixflow.pipeline.run.checked_job import Workload


@dataclass(frozen=True, slots=True)
class Waiting:
    """Stands for the requests of a task that needs an answer which has yet to come."""

    likely: Ask | None = None
    """The first of them, with stand-ins for those answers."""
    requests: int = 1
    tokens: int = 0
    """About how many they would compute."""


class Move(NamedTuple):
    task: RowTask
    row: Row
    """With the answers that the task uses among its cells."""
    asks: Sequence[Ask | RowError | Waiting]


class _NotYetError(Exception):
    pass


class RowState:
    def __init__(self, workload: Workload, row: Row, rounds: Sequence[Sequence[Entry]]) -> None:
        """`rounds` has the row's entries in each round so far."""
        self._workload, self._row = workload, row
        self._rounds: dict[tuple[str, int | None], list[list[Entry]]] = {}
        for entries in rounds:
            for member, own in workload.by_member(entry for entry in entries if entry.stage != WAITING).items():
                self._rounds.setdefault(member, []).append(own)
        self._answers: defaultdict[str, dict[int | None, Entry | None]] = defaultdict(dict)
        self._failures: dict[str, Entry] = {}
        self._unfinished: set[str] = set()
        self._results: dict[str, dict[str, Any]] = {}

    def moves(self, is_under_way: Callable[[RowTask], bool] = lambda _: False) -> Iterator[Move]:
        """For each task that has not ended. One that is under way is not asked again."""
        for task in self._workload.tasks:
            rounds = self._rounds.get((task.name, task.item), [])
            if rounds and self._has_ended(task, rounds[-1]):
                continue
            if move := self._move(task, rounds, is_under_way(task)):
                self._unfinished.add(task.name)
                yield move
            elif rounds:
                self._answers[task.name][task.item] = None

    def _has_ended(self, task: RowTask, entries: list[Entry]) -> bool:
        is_upheld = entries[0].stage == "answer" and not entries[0].error_code and task.upholds(self._row, entries[0])
        if is_upheld and task.name in self._workload.needed:
            entries = self._workload.validated(entries)
        if failed := next((entry for entry in entries if entry.error_code), None):
            self._failures.setdefault(task.name, failed)
        elif entries[0].stage == "answer":
            self._answers[task.name][task.item] = entries[0] if is_upheld else None
        return bool(failed) or entries[0].stage == "answer"

    def _move(self, task: RowTask, rounds: list[list[Entry]], is_under_way: bool) -> Move | None:
        """None if the task is left out, or ends on no answer."""
        row, window = self._row, self._workload.window
        try:
            row.check()
            row = self._with(task.tested)
            if not task.applies(row, window.chat):
                return None
            if is_under_way:
                return Move(task, row, ())
            row = self._with(task.references)
            program = task.program(row, window)
            asks = next(program)
            for entries in rounds:
                asks = program.send(entries)
            return Move(task, row, made) if (made := list(asks())) else None
        except _NotYetError:
            return Move(task, self._row, [Waiting()])
        except RowError as error:
            # A task that cannot do without an answer is left out together with the task that would have given it.
            if isinstance(error, NullError) and error.name in task.references and row[error.name] is None:
                return None
            return Move(task, row, [error])

    def _with(self, references: References) -> Row:
        if not references:
            return self._row
        if any(reference.task in self._unfinished for reference in references.values()):
            raise _NotYetError
        cells = {variable: self._result(each.task)[each.column] for variable, each in references.items()}
        return replace(self._row, cells=self._row.cells | cells)

    def _result(self, task: str) -> dict[str, Any]:
        if failed := self._failures.get(task):
            raise RowError(
                failed.error_code or "", f"it needs the answer of task '{task}', which failed: {failed.error}"
            )
        if task not in self._results:
            columns = self._workload.task_columns[task]
            self._results[task] = dict(zip(columns.fields, columns.cells(self._answers[task]), strict=True))
        return self._results[task]
