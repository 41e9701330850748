"""What the planner and the merge ask of a task."""

import datetime
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Protocol

import pyarrow as pa

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.prompts.chat import ChatFormat
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.fitting.window import Claim, Window
from prefixflow.pipeline.tasks.prompt import Program
from prefixflow.pipeline.tasks.references import References


class Output(Protocol):
    """One answer as columns of the results."""

    @property
    def fields(self) -> Mapping[str, pa.DataType]: ...

    def cells(self, answer: Answer | None) -> Sequence[Any]:
        """A value for each field. `answer` is None if the task ended, without an error, on no answer."""


class RowTask(Protocol):
    """A task, or with `for_each` one of its items."""

    @property
    def name(self) -> str: ...

    @property
    def item(self) -> int | None: ...

    @property
    def references(self) -> References:
        """The answers of other tasks that it reads. A row must have them among its cells."""

    @property
    def tested(self) -> References:
        """Those of them that `applies` reads."""

    @property
    def columns(self) -> Sequence[str]:
        """The input columns that it reads."""

    @property
    def places(self) -> Mapping[str, str]:
        """Where the job puts each column into the prompt."""

    @property
    def uses_date(self) -> bool: ...

    @property
    def expected(self) -> str | None:
        """The column of right answers."""

    def applies(self, row: Row, date: datetime.date) -> bool:
        """False leaves the task out of this row. Raises `RowError`."""

    def is_example(self, row: Row, date: datetime.date) -> bool:
        """Whether one of its examples is this very row."""

    def decoding(self, row: Row) -> Decoding:
        """How the row's final answer is made. Raises `RowError`."""

    def opening(self, chat: ChatFormat) -> str:
        """The job's own text with which its prompts begin."""

    def masks(self, row: Row, date: datetime.date, ignored: Collection[str]) -> Iterable[tuple[str, str]]:
        """Each text in the row's prompts that shows an ignored column, and one that says all else about it."""

    def program(self, row: Row, window: Window) -> Program:
        """It and its rounds may raise `RowError`."""

    def claims(self, row: Row, window: Window) -> Iterable[Claim]:
        """The room that the row has for a document that must be cut. Raises `RowError`."""

    def supports(self, row: Row, answer: Answer) -> bool:
        """False for an answer from a passage that does not hold it, which counts as none."""


class StandaloneTask:
    """The only task of a table whose rows are finished requests."""

    name = "output"
    item = None
    references = tested = MappingProxyType[str, Any]({})
    uses_date = False

    def applies(self, row: Row, date: datetime.date) -> bool:
        return True

    def is_example(self, row: Row, date: datetime.date) -> bool:
        return False

    def masks(self, row: Row, date: datetime.date, ignored: Collection[str]) -> Iterable[tuple[str, str]]:
        return ()

    def claims(self, row: Row, window: Window) -> Iterable[Claim]:
        return ()

    def supports(self, row: Row, answer: Answer) -> bool:
        return True


def with_stand_ins(row: Row, task: RowTask) -> Row:
    """The row as it may look once the answers that the task reads are there."""
    stand_ins = {variable: reference.stand_in for variable, reference in task.references.items()}
    return replace(row, cells=row.cells | stand_ins) if stand_ins else row
