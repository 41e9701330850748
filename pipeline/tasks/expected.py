"""A cell of right answers, in the forms that tables and data sets give them."""

import ast
import json
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.answers.labels import as_label, label_text
from prefixflow.pipeline.answers.subschemas import JsonSchema, types_of
from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.tables.rows import read_rows
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.tasks.task import RowTask
from prefixflow.pipeline.templates.template import to_json

_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_NUMPY_ARRAY = re.compile(r"array\((\[.*?\])(?:,\s*dtype=\w+)?\)", re.DOTALL)


class Expected(NamedTuple):
    kind: Literal["labels", "label_lists", "json", "text"]
    value: Any
    """A label, a set of labels, a JSON value, or a list of texts of which any is right."""
    is_reachable: bool = True

    @property
    def answer(self) -> Any:
        """One that would be right."""
        return (
            self.value[0] if self.kind == "text" else sorted(self.value) if self.kind == "label_lists" else self.value
        )


def expected_of(cell: Any, item: int | None) -> Any:
    """The right answer, or None. With `for_each`, the cell lists one for each item."""
    if item is not None and cell is not None:
        each = _listed(cell, ())
        cell = each[item] if item < len(each) else None
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def read_expected(cell: Any, decoding: Decoding, classes: Sequence[str] = ()) -> Expected | None:
    """None if nothing is expected. `classes` has the names for which the column's integers stand."""
    schema = decoding.json_schema
    labels = decoding.labels or (schema["items"]["enum"] if schema and decoding.is_label_list else ())
    if classes and cell == -1:  # A test split's labels are withheld.
        return None
    # A job may have the integers themselves as its labels.
    if classes and sum(name in labels for name in classes) >= sum(str(n) in labels for n in range(len(classes))):
        cell = cell if schema and "integer" in types_of(schema) else _named(cell, classes)
    if cell is None or (decoding.labels and cell == ""):
        return None
    if decoding.labels:
        label = _label(cell[0] if isinstance(cell, list) and len(cell) == 1 else cell, labels)
        return Expected("labels", label, label in labels)
    if labels:
        several = {_label(value, labels) for value in _listed(cell, labels)}
        return Expected("label_lists", several, several <= set(labels))
    if schema is not None:
        value = _json_value(cell, schema)
        return Expected("json", value, isinstance(value, dict) or "object" not in types_of(schema))
    return Expected("text", _texts(cell))


def check_expected(table: Table, tasks: Sequence[RowTask]) -> None:
    """Raises `JobError` for a task that could be right in no row."""
    for name, column in {task.name: task.expected for task in tasks if task.expected}.items():
        members = [task for task in tasks if task.name == name]
        if place := _first_unless_any_is_reachable(table, members, column):
            raise JobError(
                f"task '{name}' cannot give any answer that the column '{column}' expects, as in {place}. "
                "Spell its labels, or shape its schema, as that column does, or name another column in 'expected'."
            )


def plain_text(text: str) -> str:
    """The form in which a row is looked for among the examples."""
    return " ".join(text.casefold().split())


def _first_unless_any_is_reachable(table: Table, members: Sequence[RowTask], column: str) -> str | None:
    """The place of the first row that expects anything."""
    columns, classes, first = list({column, *members[0].columns}), table.class_names(column), None
    for row in read_rows(table.batches(columns), columns):
        for task in members:
            with suppress(RowError):
                expected = read_expected(expected_of(row[column], task.item), task.decoding(row), classes)
                if expected and expected.value != set():
                    if expected.is_reachable:
                        return None
                    first = first or row.place
    return first


def _named(cell: Any, classes: Sequence[str]) -> Any:
    if isinstance(cell, list):
        return [_named(value, classes) for value in cell]
    return classes[cell] if isinstance(cell, int) and 0 <= cell < len(classes) else cell


def _label(value: Any, labels: Collection[str]) -> str:
    if (text := as_label(value, labels)) in labels:
        return text
    alike = [label for label in labels if label.strip().casefold() == text.strip().casefold()]
    return alike[0] if len(alike) == 1 else text.strip()


def _parsed(cell: Any) -> Any:
    """A nested value, whether the cell holds it as such, as JSON, or as Python or NumPy prints it."""
    if not isinstance(cell, str):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    if re.fullmatch(r"\s*[\[({][\s,]*[\])}]\s*", _QUOTED.sub("", cell)):
        return [single or double for single, double in _QUOTED.findall(cell)]
    if cell.startswith(("{'", "[{'")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(to_json(ast.literal_eval(_NUMPY_ARRAY.sub(r"\1", cell))))
    return cell


def _listed(cell: Any, labels: Collection[str]) -> list[Any]:
    if isinstance(cell, str) and _label(cell, labels) in labels:
        return [cell]
    if isinstance(parsed := _parsed(cell), list):
        return parsed
    if not isinstance(cell, str):
        return [cell]
    # A label may itself hold one of the separators.
    splits = [[part.strip() for part in cell.strip().strip("[]").split(sign) if part.strip()] for sign in ",;|\n"]
    return max(splits, key=lambda parts: (sum(_label(part, labels) in labels for part in parts), len(parts)))


def _json_value(cell: Any, schema: JsonSchema) -> Any:
    """An object gets each key of the schema, so that leaving one out is judged too."""
    value = json.loads(to_json(_parsed(cell)))
    if isinstance(value, dict):
        return dict.fromkeys(schema.get("properties", ())) | value
    is_text = isinstance(cell, str) and ("string" in types_of(schema) or cell in schema.get("enum", ()))
    return cell if is_text and not isinstance(value, str) else value


def _texts(cell: Any) -> list[str]:
    """SQuAD has them under `text`, and none for a question that has no answer."""
    if isinstance(cell, str):
        items = parsed if isinstance(parsed := _parsed(cell), list) else [parsed]
        is_nested = isinstance(parsed, list | dict) and all(isinstance(item, str | dict) for item in items)
        return [cell, *(_texts(parsed) if is_nested else ())]
    if isinstance(cell, dict):
        is_squad = {key for key in cell if not str(key).endswith(("start", "end"))} == {"text"}
        return _texts(cell["text"]) if is_squad else [to_json(cell)]
    if isinstance(cell, list):
        return [text for each in cell if each is not None for text in _texts(each)] or [""]
    return list({label_text(cell), label_text(cell).removesuffix(".0")})
