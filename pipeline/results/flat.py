"""Results for people: a column for each field of a struct, with its source beside it."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from prefixflow.pipeline.tables.source import Source
from prefixflow.pipeline.tasks.sources import SOURCES

_Column = Callable[[pa.RecordBatch], "pa.Array[Any]"]


class FlatSource:
    def __init__(self, results: Source) -> None:
        self._results, schema = results, results.schema
        sourced = {field.name.removesuffix("_sources") for field in schema if _holds_sources(field)}
        self._columns: dict[str, _Column] = {}
        self.found_columns: dict[str, str] = {}
        """For a column of values, the one that says whether they were found."""
        for field in schema:
            if not (_holds_sources(field) and field.name.removesuffix("_sources") in schema.names):
                for path, kind in _leaves((field.name,), field.type):
                    self._add(path, kind, has_sources=field.name in sourced)
        self.schema = self._flat(pa.RecordBatch.from_pylist([], schema)).schema

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return (self._flat(batch).select(list(columns)) for batch in self._results.batches(self._results.schema.names))

    def _flat(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return pa.record_batch({name: column(batch) for name, column in self._columns.items()})

    def _add(self, path: tuple[str, ...], kind: pa.DataType, *, has_sources: bool) -> None:
        name = self._free(".".join(path))
        self._columns[name] = partial(_values, path)
        if has_sources and kind != pa.bool_():
            is_one = not pa.types.is_nested(kind) and kind != pa.large_string()
            self._columns[self._free(f"{name}.page")] = partial(_beside, path, *(_PAGE if is_one else _PAGES))
            self._columns[self._free(f"{name}.quote")] = partial(_beside, path, _quotes, pa.string())
            self.found_columns[name] = self._free(f"{name}.found")
            self._columns[self.found_columns[name]] = partial(_beside, path, _are_found, pa.bool_())

    def _free(self, name: str) -> str:
        return self._free(f"{name}_") if name in self._columns else name


def _holds_sources(field: "pa.Field[Any]") -> bool:
    return field.name.endswith("_sources") and field.type == SOURCES


def _leaves(path: tuple[str, ...], kind: pa.DataType) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
    if isinstance(kind, pa.StructType):
        for field in kind:
            yield from _leaves((*path, field.name), field.type)
    else:
        yield path, kind


def _values(path: tuple[str, ...], batch: pa.RecordBatch) -> "pa.Array[Any]":
    array: Any = batch[path[0]]
    for name in path[1:]:
        array = pc.struct_field(array, [array.type.get_field_index(name)])
    return array  # type: ignore[no-any-return]


def _beside(
    path: tuple[str, ...], cell: Callable[[list[Any]], Any], kind: pa.DataType, batch: pa.RecordBatch
) -> "pa.Array[Any]":
    """A list has the sources of all its entries."""
    below = re.compile(rf"{re.escape('.'.join(path[1:]))}($|[.\[])" if path[1:] else "")
    rows = batch[f"{path[0]}_sources"].to_pylist()
    own = ([source for source in sources or () if below.match(source["field"])] for sources in rows)
    return pa.array([cell(sources) if sources else None for sources in own], kind)


def _pages(sources: list[Any]) -> str | None:
    return ", ".join(map(str, sorted({source["page"] for source in sources} - {None}))) or None


def _quotes(sources: list[Any]) -> str:
    return " | ".join(" ".join(source["quote"].split()) if source["found"] else "(not found)" for source in sources)


def _are_found(sources: list[Any]) -> bool:
    return all(source["found"] for source in sources)


_PAGE: tuple[Callable[[list[Any]], Any], pa.DataType] = (lambda sources: sources[0]["page"], pa.int64())
_PAGES: tuple[Callable[[list[Any]], Any], pa.DataType] = (_pages, pa.string())
