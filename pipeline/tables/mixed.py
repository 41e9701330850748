"""A column whose values are of several types. Each value stays what it is alone, if need be as JSON."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.tables.arrow import python_values
from prefixflow.pipeline.templates.untyped import is_untyped, untyped_field

_KEPT = b"prefixflow.kept"
"""In a field's metadata: the plain type that the column has in the results."""
_KEPT_TYPES: dict[bytes, pa.DataType] = {b"double": pa.float64(), b"large_string": pa.large_string()}
_UNTYPED_IN = b"prefixflow.untyped_in"
_FIT_JSON = (pa.string(), pa.large_string(), pa.bool_(), pa.json_())


def numbers_field(name: str) -> "pa.Field[Any]":
    """For 12 beside 12.5, which as floats would reach a prompt as 12.0."""
    return pa.field(name, pa.json_(), metadata={_KEPT: b"double"})


def common_field(name: str, fields: Sequence[tuple[str, "pa.Field[Any]"]]) -> "pa.Field[Any]":
    """One that holds the column of every file. `fields` has each file's own, after the file's name."""
    fields = [(file, field) for file, field in fields if field.type != pa.null()]
    untyped = [file for file, field in fields if is_untyped(field)]
    if untyped and len(untyped) == len(fields):
        return untyped_field(name)
    kind = _common_type([(file, field.type) for file, field in fields], name)
    metadata = {_UNTYPED_IN: json.dumps(untyped).encode()} if untyped else {}
    if kind != pa.json_():
        return pa.field(name, kind, metadata=metadata or None)
    kept = [_plain(kept_type(field)) for _, field in fields]
    if all(map(_is_number, kept)):
        return numbers_field(name)
    return pa.field(name, kind, metadata=metadata | ({} if pa.json_() in kept else {_KEPT: b"large_string"}))


def untyped_files(field: "pa.Field[Any]") -> Collection[str]:
    """Of a mixed column's files, those that have only text."""
    return set(json.loads((field.metadata or {}).get(_UNTYPED_IN, b"[]")))


def kept_type(field: "pa.Field[Any]") -> pa.DataType:
    alias = (field.metadata or {}).get(_KEPT)
    return _KEPT_TYPES[alias] if alias else field.type


def as_kept(batch: pa.RecordBatch, columns: Mapping[str, str], results: pa.Schema) -> dict[str, Any]:
    """Some columns under their names in the results, each as its `kept_type`."""
    return {name: _kept(batch[column], results.field(name).type) for name, column in columns.items()}


def _kept(array: "pa.Array[Any]", kind: pa.DataType) -> Any:
    if array.type == kind or array.type != pa.json_():
        return array
    values = python_values(array)
    if kind != pa.large_string():
        return values
    return [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]


def _common_type(kinds: list[tuple[str, pa.DataType]], column: str) -> pa.DataType:
    known: pa.DataType = pa.null()
    for file, kind in kinds:
        pair = _plain(known), _plain(kind)
        if known in (kind, pa.null()):
            known = kind
        elif all(map(_is_number, pair)) and any(map(pa.types.is_floating, pair)):
            known = pa.json_()
        else:
            try:
                schemas = [pa.schema([("", each)]) for each in pair]
                known = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            except pa.ArrowException:
                if not all(_is_number(each) or each in _FIT_JSON for each in pair):
                    raise JobError(f"column '{column}' is {kind} in {file}, but {known} before") from None
                known = pa.json_()
    return known


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _plain(kind: pa.DataType) -> pa.DataType:
    kind = kind.value_type if isinstance(kind, pa.DictionaryType) else kind
    return pa.large_string() if kind == pa.string_view() else kind
