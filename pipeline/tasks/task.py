"""What the planner and the merge ask of a task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from prefixflow.pipeline.decoding import Decoding
from prefixflow.pipeline.prompts.chat import ChatFormat
from prefixflow.pipeline.records import Entry
from prefixflow.pipeline.tables.rows import Row


@dataclass(frozen=True, slots=True)
class Ask:
    """One request to the model."""

    text: str
    """The whole prompt, with users' text escaped."""
    decoding: Decoding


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

    def asks(self, row: Row, chat: ChatFormat) -> Sequence[Ask]:
        """Raises `RowError`."""
