"""What each column of a table is likely to be for."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prefixflow.pipeline.answers.labels import label_text
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.prompts.messages import check_messages
from prefixflow.pipeline.tables.arrow import python_values
from prefixflow.pipeline.tables.header import FIRST_ROWS, column_names, may_be_data
from prefixflow.pipeline.tables.names import template_name
from prefixflow.pipeline.tables.rows import Row, read_rows
from prefixflow.pipeline.tables.table import Table

_SAMPLE_ROWS = 1000
_MOST_LABELS = 20
_SHORT = 60
"""The most characters in an id or a label."""
_SHORT_TEXT = 1000
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|key|path|number))\s*$|[a-z]I[dD]$")
_LABEL_NAME = re.compile(r"label|class|categor|topic|kind|type|intent|sentiment", re.IGNORECASE)


@dataclass(frozen=True)
class Guesses:
    id: str | None
    document: str | None
    messages: str | None
    awaits_answer: bool
    """Whether every conversation ends with a user's turn."""
    has_prompts: bool
    """Whether a column named `prompt` holds text, rather than a prompt's number, say."""
    expected: str | None
    labels: list[str]
    candidates: dict[str, list[str]]
    """Where no column is clearly that of the labels: those that could be, with their values."""
    is_short: bool


def guess(table: Table) -> Guesses:
    rows = list(read_rows(table.batches(table.names, _SAMPLE_ROWS), table.names))
    values = {name: found for name in table.names if (found := _values(rows, name))}
    talks = {name: roles for name in values if (roles := _last_roles(rows, name))}
    messages = next(iter(talks), None)
    values = {name: found for name, found in values.items() if name not in talks}

    texts = {name: found for name, found in values.items() if all(isinstance(value, str) for value in found)}
    if messages:  # A short text beside a conversation is no document.
        texts = {name: found for name, found in texts.items() if not _are_short(found)}
    document = max(
        texts,
        key=lambda name: (not _ID_NAME.search(name), not _is_json(texts[name]), sum(map(len, texts[name]))),
        default=None,
    )

    short = {name: found for name, found in values.items() if name != document and _are_short(found)}
    unique = [name for name, found in short.items() if len(set(found)) == len(rows)]
    id = next((name for name in [*filter(_ID_NAME.search, unique), *table.names[:1]] if name in unique), None)
    few = [name for name, found in short.items() if name != id and _may_be_labels(name, found)]
    choices = {name: labels for name in few if len(labels := _labels(table, name)) > 1}
    named = list(filter(_LABEL_NAME.search, choices))
    expected = named[0] if len(named) == 1 else None
    return Guesses(
        id=id,
        document=document,
        messages=messages,
        awaits_answer=messages is not None and talks[messages] == {"user"},
        has_prompts=any(
            isinstance(value, str) for name in values if template_name(name) == "prompt" for value in values[name]
        ),
        expected=expected,
        labels=choices[expected] if expected else [],
        candidates={} if expected else choices,
        is_short=document is not None and max(map(len, texts[document])) <= _SHORT_TEXT,
    )


def unnamed_columns(table: Table) -> list[str] | None:
    """Names for the columns, if what was read as the header looks like a row of data."""
    if not table.header_hint:
        return None
    rows = read_rows(table.batches(table.names, FIRST_ROWS), table.names)
    if not may_be_data([table.names, *(list(row.cells.values()) for row in rows)]):
        return None
    return column_names([None] * len(table.names))


def _values(rows: list[Row], name: str) -> list[Any]:
    found = []
    for row in rows:
        with suppress(RowError):
            found.append(row[name])
    return [value for value in found if value not in (None, "")]


def _last_roles(rows: list[Row], name: str) -> set[str]:
    """Empty unless most of the column is conversations."""
    roles = []
    for row in rows:
        with suppress(RowError):
            if isinstance(turns := row.nested(name), list) and turns:
                roles.append(check_messages(turns, name)[-1]["role"])
    return set(roles) if 2 * len(roles) > len(rows) else set()


def _is_json(texts: list[str]) -> bool:
    return all(text.startswith(("{", "[")) and text.endswith(("}", "]")) for text in texts)


def _are_short(values: list[Any]) -> bool:
    return all(isinstance(value, str | int) and len(str(value)) <= _SHORT for value in values)


def _may_be_labels(name: str, values: list[Any]) -> bool:
    repeats = 1 if _LABEL_NAME.search(name) else 2
    return not _ID_NAME.search(name) and len(set(values)) <= min(_MOST_LABELS, len(values) / repeats)


def _labels(table: Table, name: str) -> list[str]:
    """From every row, since a table may be sorted by its labels. Empty if there are too many."""
    if classes := table.class_names(name):
        return list(classes)
    labels: set[str] = set()
    for batch in table.batches([name]):
        for value in python_values(batch[name]):
            if value is not None:
                labels.add(value.decode(errors="replace") if isinstance(value, bytes) else label_text(value))
        if len(labels) > _MOST_LABELS:
            return []
    labels -= {label for label in labels if label.strip() in labels - {label}}  # A stray blank makes no new label.
    return sorted(label for label in labels if label.strip() and not re.search(r"[\ud800-\udfff]", label))
