"""`sources: true`: where the document has each value of an answer."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.answers.subschemas import JsonSchema, resolve, with_pointers
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.finding.values import Finder
from prefixflow.pipeline.tasks.outputs import Output

_PLACE: dict[str, pa.DataType] = {**dict.fromkeys(("start", "end", "page"), pa.int64()), "quote": pa.string()}
SOURCES = pa.list_(pa.struct([("field", pa.string()), ("found", pa.bool_()), *_PLACE.items()]))
_finder = lru_cache(maxsize=1)(Finder)
"""A row's tasks and items ask one after another."""


class SourcedOutput:
    """Another output, and a source for each of its values."""

    def __init__(self, task: str, output: Output, decoding: Decoding, document: str) -> None:
        self._task, self._output, self._document, self._is_json = (
            task,
            output,
            document,
            decoding.json_schema is not None,
        )
        self.fields = {**output.fields, f"{task}_sources": SOURCES}
        self._schema = with_pointers(decoding.json_schema or {})

    def cells(self, answer: Answer | None, row: Row | None) -> Sequence[Any]:
        own = self._output.cells(answer, row)
        if answer is None or row is None or not isinstance(text := row[self._document], str):
            return [*own, None]
        passage = None if answer.chunk_start is None else (answer.chunk_start, answer.chunk_end or 0)
        sources = []
        whole = json.loads(answer.text or "null") if self._is_json else answer.text
        for field, value in self._values(whole, "", [self._schema]):
            source = {"field": field or self._task, "found": False}
            if place := _finder(text).find(value, field or self._task, passage):
                start, end = place
                page = next((number for first, last, number in row.pages or () if first <= start < last), None)
                source |= {"found": True, "start": start, "end": end, "page": page, "quote": text[start:end]}
            sources.append(dict.fromkeys(_PLACE) | source)
        return [*own, sources]

    def _values(self, value: Any, field: str, parts: list[Any]) -> Iterator[tuple[str, str | float]]:
        """`parts` of the schema describe the value. A boolean or a choice is a judgment, which no text need spell."""
        parts = [each for part in parts for each in self._alternatives(part, ())]
        choices = [choice for part in parts for choice in (part.get("const"), *part.get("enum", ()))]
        if isinstance(value, dict):
            for key, inner in value.items():
                own = [part.get("properties", {}).get(key) for part in parts]
                yield from self._values(inner, f"{field}.{key}" if field else key, own)
        elif isinstance(value, list):
            for index, inner in enumerate(value):
                yield from self._values(inner, f"{field}[{index}]", [part.get("items") for part in parts])
        elif not isinstance(value, bool) and str(value).strip() and value not in (None, *choices):
            yield field, value

    def _alternatives(self, part: Any, inside: tuple[str, ...]) -> Iterator[JsonSchema]:
        whole, inside = resolve(part, self._schema, inside)
        yield whole
        for each in (*whole.get("anyOf", ()), *whole.get("oneOf", ()), *whole.get("allOf", ())):
            yield from self._alternatives(each, inside)
