"""Values as their owner knows them, where Arrow's way into Python would show how they are stored."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from prefixflow.pipeline.tables.arrow import json_value, python_values

Mending = Callable[[Any], Any]
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def cell_values(array: "pa.Array[Any]") -> list[Any]:
    values = python_values(array)
    mend = None if array.type == pa.json_() else _mending(array.type)
    return [_mended(mend, value) for value in values] if mend else values


def _mended(mend: Mending | None, value: Any) -> Any:
    return value if mend is None or value is None else mend(value)


def _mending(kind: pa.DataType) -> Mending | None:
    """None for a type whose values are right as they are."""
    if isinstance(kind, pa.JsonType):
        return json_value
    if kind in (pa.float16(), pa.float32()):  # With the fewest digits that give the same bits.
        narrow = np.float16 if kind == pa.float16() else np.float32
        return lambda number: float(str(narrow(number)))
    if isinstance(kind, pa.StructType):
        fields = {field.name: mend for field in kind if (mend := _mending(field.type))}
        return (lambda struct: {k: _mended(fields.get(k), v) for k, v in struct.items()}) if fields else None
    if isinstance(kind, pa.MapType):
        item = _mending(kind.item_type)
        return lambda pairs: _object([[key, _mended(item, value)] for key, value in map(_pair, pairs)])
    if isinstance(kind, _LISTS):
        item = _mending(kind.value_type)
        return (lambda values: [_mended(item, value) for value in values]) if item else None
    if isinstance(kind, pa.DictionaryType):
        return _mending(kind.value_type)
    return _mending(kind.storage_type) if isinstance(kind, pa.FixedShapeTensorType) else None


def _pair(entry: Any) -> Any:
    """`python_values` gives a map's entries as structs if Python cannot hold one of them."""
    return entry.values() if isinstance(entry, dict) else entry


def _object(pairs: list[list[Any]]) -> Any:
    """A map stays a list of pairs if its keys repeat, or are not text."""
    named = {key: value for key, value in pairs if isinstance(key, str)}
    return named if len(named) == len(pairs) else pairs
