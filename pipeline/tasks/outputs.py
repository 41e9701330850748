"""The result columns of each kind of task."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from prefixflow.pipeline.answers.schema import JsonSchema
from prefixflow.pipeline.answers.structs import arrow_type, to_cell
from prefixflow.pipeline.records import Entry

_SCORES = pa.list_(pa.struct([("label", pa.string()), ("score", pa.float64())]))
_BESIDE: dict[str, pa.DataType] = {"finish_reason": pa.string(), "probability": pa.float64(), "scores": _SCORES}


class TextOutput:
    """The answer as text, which for a classification is its label, and some of the entry's fields beside it."""

    def __init__(self, task: str, *beside: str) -> None:
        self._beside = beside
        self.fields: dict[str, pa.DataType] = {task: pa.string(), **{f"{task}_{n}": _BESIDE[n] for n in beside}}

    def cells(self, answer: Entry) -> Sequence[Any]:
        return [answer.text, *(_scores(answer) if name == "scores" else getattr(answer, name) for name in self._beside)]


class JsonOutput:
    def __init__(self, task: str, schema: JsonSchema) -> None:
        self._type = arrow_type(schema)
        self.fields = {task: self._type}

    def cells(self, answer: Entry) -> Sequence[Any]:
        return [to_cell(json.loads(answer.text or "null"), self._type)]


def _scores(answer: Entry) -> list[dict[str, Any]] | None:
    if answer.scores is None:
        return None
    return [{"label": label, "score": score} for label, score in json.loads(answer.scores).items()]
