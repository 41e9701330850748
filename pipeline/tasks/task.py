"""What the planner and the merge ask of a task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.prompts.chat import ChatFormat
from prefixflow.pipeline.prompts.messages import Message, Tool
from prefixflow.pipeline.records import Entry
from prefixflow.pipeline.tables.rows import Row


@dataclass(frozen=True, slots=True)
class Ask:
    """One request to the model."""

    text: str
    """The whole prompt, with users' text escaped."""
    decoding: Decoding


def ask_for(messages: Sequence[Message], tools: Sequence[Tool], decoding: Decoding, chat: ChatFormat) -> Ask:
    text = chat.render(messages, tools)
    # Where no template opens the answer, a label would run into the prompt's last word. A raw prompt is left alone.
    if decoding.labels and not chat.has_template and not chat.raw and not text[-1:].isspace():
        text += " "
    return Ask(text, decoding)


class Output(Protocol):
    """A task's columns in the results."""

    @property
    def fields(self) -> dict[str, pa.DataType]: ...

    def cells(self, answer: Entry) -> Sequence[Any]:
        """A value for each field."""


class RowTask(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def columns(self) -> Sequence[str]:
        """The input columns that it reads."""

    @property
    def output(self) -> Output: ...

    @property
    def expected(self) -> str | None:
        """The column of right answers."""

    def decoding(self, row: Row) -> Decoding:
        """How the row's final answer is made. Raises `RowError`."""

    def asks(self, row: Row, chat: ChatFormat) -> Sequence[Ask]:
        """Raises `RowError`."""
