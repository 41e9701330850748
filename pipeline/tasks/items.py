"""A task's `for_each`: its items, and the one column that holds their answers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefixflow.pipeline import limits
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.files import JobFiles
from prefixflow.pipeline.job.task import Task
from prefixflow.pipeline.prompts.messages import without_nulls
from prefixflow.pipeline.tables.names import template_name
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.outputs import Answers, Output

_OWN_KEYS = ("labels", "schema")


@dataclass(frozen=True)
class Item:
    value: Any
    """What a template gets as `item`: without its labels or schema."""
    labels: Any = None
    schema: Any = None

    def applied_to(self, task: Task) -> Task:
        if self.labels is None and self.schema is None:
            return task
        return task.model_copy(update={"labels": self.labels, "json_schema": self.schema})


def read_items(given: str | Sequence[Any], place: str, files: JobFiles) -> list[Item]:
    """Raises `JobError`."""
    values = files.whole_table(given, place, limits.ITEMS + 1) if isinstance(given, str) else given
    if not values:
        raise JobError(f"{place}: there are no items, so the task would never run")
    if len(values) > limits.ITEMS:
        raise JobError(f"{place}: there are more than {limits.ITEMS:,} items; make them rows of the input instead")
    keys = dict.fromkeys(key for value in values if isinstance(value, dict) for key in value)
    return [
        _item(keys | value, f"{place}, item {index}") if isinstance(value, dict) else Item(value)
        for index, value in enumerate(values)
    ]


def _item(cells: dict[str, Any], place: str) -> Item:
    own = {}
    for column in [column for column in cells if template_name(str(column)) in _OWN_KEYS]:
        key, cell = template_name(column), cells.pop(column)
        try:
            own[key] = json.loads(cell.strip() or "null") if isinstance(cell, str) else without_nulls(cell)
        except (ValueError, RecursionError) as error:
            hint = '. Write labels as ["yes", "no"]' if key == "labels" else ""
            raise JobError(f"{place}: its '{column}' is text, but not valid JSON: {error}{hint}") from None
    if None not in map(own.get, _OWN_KEYS):
        raise JobError(f"{place}: it has both labels and a schema; give one of them")
    return Item(cells or None, **own)


class ItemColumn:
    """A list with a struct for each item that ran: the `item`, its `answer`, and what stands beside an answer."""

    def __init__(self, task: str, items: Sequence[Item], outputs: Sequence[Output]) -> None:
        self._task, self._values, self._outputs = task, [item.value for item in items], outputs
        kinds = {output.fields[task] for output in outputs}
        self._is_text = len(kinds) > 1
        """A column has one type, so answers of several stay as the model wrote them."""
        parts = {"item": _stored_type(self._values, f"tasks.{task}.for_each")}
        for output in outputs:
            parts |= zip(self._names(output), output.fields.values(), strict=True)
        parts |= {"answer": pa.string()} if self._is_text else {}
        self._nulls = dict.fromkeys(parts)
        self.fields: dict[str, pa.DataType] = {task: pa.list_(pa.struct(parts.items()))}

    def cells(self, answers: Answers, row: Row | None) -> Sequence[Any]:
        structs = []
        for index in (index for index in range(len(self._values)) if index in answers):
            output, answer = self._outputs[index], answers[index]
            struct = self._nulls | dict(zip(self._names(output), output.cells(answer, row), strict=True))
            struct |= {"answer": answer.text} if self._is_text and answer else {}
            structs.append(struct | {"item": self._values[index]})
        return [structs or None]

    def _names(self, output: Output) -> list[str]:
        return [name[len(self._task) + 1 :] or "answer" for name in output.fields]


def _stored_type(values: list[Any], place: str) -> pa.DataType:
    try:
        column = pa.array(values)
        pq.write_table(pa.table({"item": column}), pa.BufferOutputStream())  # So that it fails now, not at the end.
    except (TypeError, OverflowError, pa.ArrowException) as error:
        raise JobError(f"{place}: the results hold each item, so all need values of the same types: {error}") from None
    kind: pa.DataType = column.type
    return kind
