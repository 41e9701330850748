"""Passes answers through the pydantic class that their schema came from.

Shards and the cache keep what the model wrote, so a changed validator needs no new answers.
"""

import json
from dataclasses import replace

import pyarrow as pa
from pydantic import BaseModel, ValidationError

from prefixflow.pipeline.answers.structs import arrow_type, to_cell
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.templates.template import to_json


class Validator:
    def __init__(self, of: type[BaseModel]) -> None:
        self._class = of
        self.schema = of.model_json_schema(mode="serialization")
        """Of what comes out."""
        self._column = arrow_type(self.schema)

    def __call__(self, answer: Answer) -> Answer:
        if not answer.is_final or answer.error_code or answer.text is None:
            return answer
        try:
            instance = self._class.model_validate_json(answer.text)
            value = json.loads(instance.model_dump_json(by_alias=True, warnings="error"))
            pa.scalar(to_cell(value, self._column), self._column)  # So that it fails its row, and not the results file.
        except Exception as error:  # A validator is the user's code, and may raise anything.
            cause = f"the class {self._class.__name__} refuses the answer: {_described(error)}"
            return replace(answer, error_code="invalid_answer", error=answer.blame(f"row {answer.row}", cause))
        return replace(answer, text=to_json(value))


def _described(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return f"{type(error).__name__}: {error}"
    faults = [(".".join(map(str, each["loc"])), each["msg"].removeprefix("Value error, ")) for each in error.errors()]
    return "; ".join(": ".join(filter(None, fault)) for fault in faults)
