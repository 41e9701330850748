"""Where one row's tasks stand after the answers so far, and what each of them asks next."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from prefixflow.pipeline.errors import NullError, RowError
from prefixflow.pipeline.job.task import ESCALATED
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.fitting.window import Window
from prefixflow.pipeline.tasks.graph import TaskGraph
from prefixflow.pipeline.tasks.outputs import CORRECTED
from prefixflow.pipeline.tasks.prompt import Prompt
from prefixflow.pipeline.tasks.references import References
from prefixflow.pipeline.tasks.retry import needs_retry, with_retry
from prefixflow.pipeline.tasks.task import RowTask


@dataclass(frozen=True, slots=True)
class Waiting:
    """Stands for the requests of a task that needs an answer which has yet to come, or another model."""

    likely: Prompt | None = None
    """The first of them, with stand-ins for those answers."""
    requests: int = 1
    tokens: int = 0
    """About how many they would compute."""
    inherits: float = 0
    """The share of the row's first prompt that they also compute, if that one is answered without the model."""


class Move(NamedTuple):
    task: RowTask
    row: Row
    """With the answers that the task uses among its cells."""
    prompts: Sequence[Prompt | RowError | Waiting]


class _NotYetError(Exception):
    pass


class RowState:
    def __init__(
        self, tasks: TaskGraph, windows: Mapping[str, Window], own: Window, row: Row, rounds: Sequence[Sequence[Answer]]
    ) -> None:
        """`rounds` has the row's answers in each round so far. Only tasks with the `own` window can run in this one."""
        self._tasks, self._windows, self._own, self._row = tasks, windows, own, row
        self._rounds: dict[tuple[str, int | None], list[list[Answer]]] = {}
        for answers in rounds:
            for member, given in tasks.by_member(answer for answer in answers if not answer.is_waiting).items():
                self._rounds.setdefault(member, []).append(given)
        self._answers: defaultdict[str, dict[int | None, Answer | None]] = defaultdict(dict)
        self._failures: dict[str, Answer] = {}
        self._unfinished: set[str] = set()
        self._results: dict[str, dict[str, Any]] = {}
        self._with_answers: dict[tuple[str, ...], Row] = {}
        """By the variables that were added, so that a task's items share one row."""

    def moves(self, is_under_way: Callable[[RowTask], bool] = lambda _: False) -> Iterator[Move]:
        """For each task that has not ended. One that is under way is not asked again."""
        for task in self._tasks.of_row(self._row):
            if correction := self._tasks.corrections.of(task.name, self._row):
                self._answers[task.name][None] = correction
                continue
            rounds = self._rounds.get((task.name, task.item), [])
            if rounds and self._has_ended(task, rounds[-1]):
                continue
            if move := self._move(task, rounds, is_under_way(task)):
                self._unfinished.add(task.name)
                yield move
            elif rounds:
                self._answers[task.name][task.item] = None

    def _has_ended(self, task: RowTask, answers: list[Answer]) -> bool:
        if needs_retry(answers):
            return False
        is_final = answers[0].is_final
        is_supported = is_final and not answers[0].error_code and task.supports(self._row, answers[0])
        if is_supported and task.name in self._tasks.needed:
            answers = self._tasks.validated(answers)
        if failed := next((answer for answer in answers if answer.error_code), None):
            self._failures.setdefault(task.name, failed)
        elif is_final and (calibrator := self._tasks.calibrators.get(task.name)) and not calibrator.calibration:
            self._unfinished.add(task.name)
        elif is_final:
            self._answers[task.name][task.item] = (
                self._tasks.calibrated(answers[0], self._row) if is_supported else None
            )
        return bool(failed) or is_final

    def _move(self, task: RowTask, rounds: list[list[Answer]], is_under_way: bool) -> Move | None:
        """None if the task is left out, or ends on no answer."""
        row, window = self._row, self._windows[task.name]
        try:
            if task.escalates and not self._is_unsure(*task.escalates):
                return None
            row.check()
            row = self._with(task.tested)
            if not task.applies(row, window.chat.date):
                return None
            if is_under_way:
                return Move(task, row, ())
            row = self._with(task.references)
            program = with_retry(task.program(row, window), window)
            prompts = next(program)
            for answers in rounds:
                prompts = program.send(answers)
            if not (made := list(prompts())):
                return None
            return Move(task, row, made if window is self._own else [Waiting()])
        except _NotYetError:
            return Move(task, self._row, [Waiting()])
        except RowError as error:
            # A task that cannot do without an answer is left out together with the task that would have given it.
            if isinstance(error, NullError) and error.name in task.references and row[error.name] is None:
                return None
            return Move(task, row, [error])

    def _is_unsure(self, task: str, below: float) -> bool:
        if task in self._unfinished:
            raise _NotYetError
        answer = self._answers[task].get(None)
        return answer is not None and answer.stage != CORRECTED and (answer.confidence or 0) < below

    def _with(self, references: References) -> Row:
        if not references:
            return self._row
        if any({each.task, each.task + ESCALATED} & self._unfinished for each in references.values()):
            raise _NotYetError
        if (variables := tuple(references)) not in self._with_answers:
            cells = {variable: self._result(each.task)[each.column] for variable, each in references.items()}
            self._with_answers[variables] = replace(self._row, cells=self._row.cells | cells)
        return self._with_answers[variables]

    def _result(self, task: str) -> dict[str, Any]:
        if failed := self._failures.get(task) or self._failures.get(task + ESCALATED):
            raise RowError(
                failed.error_code or "", f"it needs the answer of task '{task}', which failed: {failed.error}"
            )
        if task not in self._results:
            columns, answers = self._tasks.columns[task], self._answers[task] | self._answers[task + ESCALATED]
            self._results[task] = dict(zip(columns.fields, columns.cells(answers, self._row), strict=True))
        return self._results[task]
