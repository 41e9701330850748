"""The result columns of each kind of task."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from prefixflow.pipeline.records import Entry


class TextOutput:
    def __init__(self, task: str) -> None:
        self.fields: dict[str, pa.DataType] = {task: pa.string(), f"{task}_finish_reason": pa.string()}

    def cells(self, answer: Entry) -> Sequence[Any]:
        return answer.text, answer.finish_reason
