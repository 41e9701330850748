"""The result columns of each kind of task."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import pyarrow as pa

from prefixflow.pipeline.answers.structs import arrow_type, to_cell
from prefixflow.pipeline.answers.subschemas import JsonSchema
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tables.rows import Row

_SPAN = pa.struct([("start", pa.int64()), ("end", pa.int64())])
_SCORES = pa.list_(pa.struct([("label", pa.string()), ("score", pa.float64())]))
_BESIDE: dict[str, pa.DataType] = {"finish_reason": pa.string(), "scores": _SCORES}
_BESIDE |= dict.fromkeys(("probability", "confidence"), pa.float64())

CORRECTED = "corrected"
"""The stage of an answer that a person gave."""
Answers = Mapping[int | None, Answer | None]
"""A task's for one row, by item. What was left out is missing, and what ended on no answer is None."""


class Output(Protocol):
    """One answer as columns of the results."""

    fields: dict[str, pa.DataType]

    def cells(self, answer: Answer | None, row: Row | None) -> Sequence[Any]:
        """A value for each field. `answer` is None if the task ended, without an error, on no answer.

        `row` is given if any task of the job has `sources`.
        """


class Columns(Protocol):
    """A whole task's columns in the results."""

    fields: dict[str, pa.DataType]

    def cells(self, answers: Answers, row: Row | None) -> Sequence[Any]: ...


class PlainColumns:
    """Of a task that runs once for a row."""

    def __init__(self, output: Output) -> None:
        self._output, self.fields = output, output.fields

    def cells(self, answers: Answers, row: Row | None) -> Sequence[Any]:
        return self._output.cells(answers[None], row) if answers else [None] * len(self.fields)


class TextOutput:
    """The answer as text, which for a classification is its label, and some of its other fields beside it."""

    def __init__(self, task: str, *beside: str) -> None:
        self._beside = beside
        self.fields = {task: pa.string(), **{f"{task}_{n}": _BESIDE[n] for n in beside}}

    def cells(self, answer: Answer | None, row: Row | None) -> Sequence[Any]:
        if answer is None:
            return [None] * len(self.fields)
        scores = [{"label": label, "score": score} for label, score in answer.scores or ()] or None
        return [answer.text, *(scores if name == "scores" else getattr(answer, name) for name in self._beside)]


class EscalatedOutput:
    """Another output, and which of two models gave its answer."""

    def __init__(self, task: str, output: Output, first: str | None, second: str) -> None:
        self._task, self._output, self._models = task, output, (first, second)
        self.fields = {**output.fields, f"{task}_model": pa.string()}

    def cells(self, answer: Answer | None, row: Row | None) -> Sequence[Any]:
        return [*self._output.cells(answer, row), answer and self._models[answer.task != self._task]]


class CorrectedOutput:
    """Another output, and whether a person gave its answer. Nothing else stands beside such a one."""

    def __init__(self, task: str, output: Output, bare: Output) -> None:
        self._output, self._bare = output, bare
        self.fields = {**output.fields, f"{task}_corrected": pa.bool_()}

    def cells(self, answer: Answer | None, row: Row | None) -> Sequence[Any]:
        if answer and answer.stage == CORRECTED:
            return [self._bare.cells(answer, row)[0], *[None] * (len(self.fields) - 2), True]
        return [*self._output.cells(answer, row), False]


class JsonOutput:
    def __init__(self, task: str, schema: JsonSchema) -> None:
        self._type = arrow_type(schema)
        self.fields = {task: self._type}

    def cells(self, answer: Answer | None, row: Row | None) -> Sequence[Any]:
        return [to_cell(json.loads(answer.text) if answer and answer.text else None, self._type)]


class LookupOutput:
    """Another output, and whether and where its answer was found. Both are null unless one passage gave it."""

    def __init__(self, task: str, output: Output) -> None:
        self._output = output
        self.fields = {**output.fields, f"{task}_found": pa.bool_(), f"{task}_source": _SPAN}

    def cells(self, answer: Answer | None, row: Row | None) -> Sequence[Any]:
        own = self._output.cells(answer, row)
        if answer is None:
            return [*own, False, None]
        if answer.chunk_start is None:
            return [*own, None, None]
        return [*own, True, {"start": answer.chunk_start, "end": answer.chunk_end}]
