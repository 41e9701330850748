"""What the planner and the merge ask of a task."""

import datetime
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.answers.validators import Validator
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.prompts.chat import ChatFormat
from prefixflow.pipeline.prompts.messages import canonical_tools
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.fitting.window import Claim, Window
from prefixflow.pipeline.tasks.prompt import ROW_TEXT, Program, Prompt, text_before_row
from prefixflow.pipeline.tasks.references import References


class RowTask(ABC):
    """A task, or with `for_each` one of its items."""

    name: str
    item: int | None = None
    columns: Sequence[str]
    """The input columns that it reads."""
    references: References = MappingProxyType({})
    """The answers of other tasks that it reads. A row must have them among its cells."""
    tested: References = MappingProxyType({})
    """Those of them that `applies` reads."""
    places: Mapping[str, str] = MappingProxyType({})
    """Where the job puts each column into the prompt."""
    expected: str | None = None
    """The column of right answers."""
    validator: Validator | None = None
    example_counts: Mapping[str, int] = MappingProxyType({})
    """For the plan."""
    uses_date = False
    escalates: tuple[str, float] | None = None
    """For a second model's part of a task: that task, and the confidence under which a row comes here."""

    @abstractmethod
    def decoding(self, row: Row) -> Decoding:
        """How the row's final answer is made. Raises `RowError`."""

    @abstractmethod
    def opening(self, chat: ChatFormat) -> str:
        """The job's own text with which its prompts begin."""

    @abstractmethod
    def program(self, row: Row, window: Window) -> Program:
        """It and its rounds may raise `RowError`."""

    def prompter(self, chat: ChatFormat) -> Callable[[Row], Prompt] | None:
        """The quick way to a row's prompt, if the task always asks just once. Both raise `RowError`."""
        return None

    def applies(self, row: Row, date: datetime.date) -> bool:
        """False leaves the task out of this row. Raises `RowError`."""
        return True

    def is_example(self, row: Row) -> bool:
        """Whether one of its examples is this very row."""
        return False

    def prepare(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """Do for many rows at once what each of them will need."""

    def nearest_answer(self, row: Row) -> str | None:
        """That of the example nearest to the row, if it picks examples so."""
        return None

    def masks(self, row: Row, date: datetime.date, ignored: Collection[str]) -> Iterable[tuple[str, str]]:
        """Each text in the row's prompts that shows an ignored column, and one that says all else about it."""
        return ()

    def claims(self, row: Row, window: Window) -> Iterable[Claim]:
        """The room that the row has for a document that must be cut. Raises `RowError`."""
        return ()

    def supports(self, row: Row, answer: Answer) -> bool:
        """False for an answer from a passage that does not hold it, which counts as none."""
        return True


class StandaloneTask(RowTask):
    """The only task of a table whose rows are finished requests."""

    name = "output"

    def __init__(self, job: Job, options: Options) -> None:
        self._tools, self._thinking = canonical_tools(job.tools), job.thinking
        self._defaults, self._overrides = job.request_defaults(), options.sampling_overrides
        self._long_conversations = job.long_conversations

    def opening(self, chat: ChatFormat) -> str:
        return text_before_row([{"role": "user", "content": ROW_TEXT}], self._tools, chat, bool(self._thinking))


def with_stand_ins(row: Row, task: RowTask) -> Row:
    """The row as it may look once the answers that the task reads are there."""
    stand_ins = {variable: reference.stand_in for variable, reference in task.references.items()}
    return replace(row, cells=row.cells | stand_ins) if stand_ins else row
