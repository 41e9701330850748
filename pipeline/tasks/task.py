"""What the planner and the merge ask of a task."""

import re
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol

import pyarrow as pa

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.prompts.chat import ChatFormat
from prefixflow.pipeline.prompts.messages import Message, Tool, is_prefilled
from prefixflow.pipeline.records import Entry
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.references import References

if TYPE_CHECKING:
    from prefixflow.pipeline.tasks.fitting.window import Claim, Window


@dataclass(frozen=True, slots=True)
class Ask:
    """One request to the model."""

    text: str
    """The whole prompt, with users' text escaped."""
    decoding: Decoding
    messages: Sequence[Message] = ()
    tools: Sequence[Tool] = ()
    """What `text` was rendered from."""
    stage: str = "answer"
    span: tuple[int, int] | None = None
    """The characters of the long text that it is about."""
    truncated_tokens: int = 0
    fitted_by: tuple[str, ...] = ()
    """What was done because the row did not fit."""
    item: int | None = None
    choice: int = 0
    is_raw: bool = False
    """No chat template has framed it, although the run has one."""

    def fitted(self, by: str, dropped_tokens: int = 0) -> "Ask":
        return replace(self, fitted_by=(*self.fitted_by, by), truncated_tokens=self.truncated_tokens + dropped_tokens)

    def about(self, stage: str, span: tuple[int, int]) -> "Ask":
        return replace(self, stage=stage, span=span)


Asks = Callable[[], Iterable[Ask]]
"""One round's requests, made only when that round is planned."""

Program = Generator[Asks, list[Entry], None]
"""A task's rounds for one row. It is sent each round's entries, and is replayed from its start to plan the next."""


def ask_for(messages: Sequence[Message], tools: Sequence[Tool], decoding: Decoding, chat: ChatFormat) -> Ask:
    if is_prefilled(messages):
        if messages[-1]["content"] or len(messages) == 1 or is_prefilled(messages[:-1]):
            return _ask_to_continue(messages, tools, decoding, chat)
        messages = messages[:-1]  # An empty turn only marks where the answer goes.
    text = chat.render(messages, tools, bool(decoding.thinking))
    # Where no template opens the answer, a label would run into the prompt's last word. A raw prompt is left alone.
    if decoding.labels and not chat.has_template and not chat.raw and not text[-1:].isspace():
        text += " "
    return Ask(text, decoding, messages, tools)


def _ask_to_continue(messages: Sequence[Message], tools: Sequence[Tool], decoding: Decoding, chat: ChatFormat) -> Ask:
    begun = messages[-1]["content"]
    if decoding.thinking or (decoding.json_schema is not None and re.search(r"[{\[]", begun)):
        clash = "thinking comes before an answer" if decoding.thinking else "a schema holds for the JSON from its start"
        raise RowError("invalid_messages", f"the last turn begins the answer, but {clash}; leave one of them out")
    text = chat.render(messages, tools)
    if decoding.labels:  # It follows a word or a stop as a word of its own, but a quote or a bracket directly.
        text += " " if re.fullmatch(r"[\w.,:;!?]", begun[-1:]) else ""
    elif decoding.json_schema is None:
        decoding = decoding.continuing
    return Ask(text, decoding, messages, tools)


ROW_TEXT = "\ue000row\ue000"
"""Stands for whatever a row puts into a prompt."""


def text_before_row(messages: Sequence[Message], tools: Sequence[Tool], chat: ChatFormat, thinks: bool = False) -> str:
    try:
        return chat.render(messages, tools, thinks).partition(ROW_TEXT)[0]
    except RowError:
        return ""


class Output(Protocol):
    """One answer as columns of the results."""

    @property
    def fields(self) -> Mapping[str, pa.DataType]: ...

    def cells(self, answer: Entry | None) -> Sequence[Any]:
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

    def applies(self, row: Row, chat: ChatFormat) -> bool:
        """False leaves the task out of this row. Raises `RowError`."""

    def is_example(self, row: Row, chat: ChatFormat) -> bool:
        """Whether one of its examples is this very row."""

    def decoding(self, row: Row) -> Decoding:
        """How the row's final answer is made. Raises `RowError`."""

    def opening(self, chat: ChatFormat) -> str:
        """The job's own text with which its prompts begin."""

    def masks(self, row: Row, chat: ChatFormat, ignored: Collection[str]) -> Iterable[tuple[str, str]]:
        """Each text in the row's prompts that shows an ignored column, and one that says all else about it."""

    def program(self, row: Row, window: "Window") -> Program:
        """It and its rounds may raise `RowError`."""

    def claims(self, row: Row, window: "Window") -> Iterable["Claim"]:
        """The room that the row has for a document that must be cut. Raises `RowError`."""

    def upholds(self, row: Row, answer: Entry) -> bool:
        """False for an answer from a passage that does not hold it, which counts as none."""


class StandaloneTask:
    """The only task of a table whose rows are finished requests."""

    name = "output"
    item = None
    references = tested = MappingProxyType[str, Any]({})
    uses_date = False

    def applies(self, row: Row, chat: ChatFormat) -> bool:
        return True

    def is_example(self, row: Row, chat: ChatFormat) -> bool:
        return False

    def masks(self, row: Row, chat: ChatFormat, ignored: Collection[str]) -> Iterable[tuple[str, str]]:
        return ()

    def claims(self, row: Row, window: "Window") -> Iterable["Claim"]:
        return ()

    def upholds(self, row: Row, answer: Entry) -> bool:
        return True


def with_stand_ins(row: Row, task: RowTask) -> Row:
    """The row as it may look once the answers that the task reads are there."""
    stand_ins = {variable: reference.stand_in for variable, reference in task.references.items()}
    return replace(row, cells=row.cells | stand_ins) if stand_ins else row
