"""A JSON Schema as an Arrow type. A part that has no one type is kept as JSON text."""

from typing import Any

import pyarrow as pa

from prefixflow.pipeline.answers.relaxing import conditional_keys
from prefixflow.pipeline.answers.slips import is_of_type
from prefixflow.pipeline.answers.subschemas import JsonSchema, resolve, types_of, with_pointers
from prefixflow.pipeline.templates.template import to_json

_JSON = pa.large_string()
"""Tells JSON text from a string."""
_SCALARS: dict[str, pa.DataType] = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "null": pa.null(),
}
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def arrow_type(schema: JsonSchema) -> pa.DataType:
    root = with_pointers(schema)
    return _type(root, root, ())


def to_cell(value: Any, kind: pa.DataType) -> Any:
    """A valid answer as a value of its `arrow_type`."""
    if value is None:
        return None
    if isinstance(kind, pa.StructType):
        return {field.name: to_cell(value.get(field.name), field.type) for field in kind}
    if isinstance(kind, pa.ListType):
        return [to_cell(item, kind.value_type) for item in value]
    if kind == _JSON:
        return to_json(value)
    return float(value) if kind == pa.float64() else int(value) if kind == pa.int64() else value


def _type(part: Any, root: JsonSchema, inside: tuple[str, ...]) -> pa.DataType:
    part, inside = resolve(part, root, inside)
    if values := part.get("enum") or ("const" in part and [part["const"]]):
        values = [value for value in values if is_of_type(value, part)]
        return _either([_SCALARS.get(_TYPE_NAMES.get(type(value), ""), _JSON) for value in values])
    choices = part.get("anyOf") or part.get("oneOf") or part.get("allOf")
    if choices and not types_of(part):
        return _either([_type(choice, root, inside) for choice in choices])

    def of_type(name: str) -> pa.DataType:
        if name == "array" and "prefixItems" not in part and not choices:
            return pa.list_(_type(part.get("items"), root, inside))
        if name == "object" and _lists_its_keys(part) and not choices:
            return pa.struct([(key, _type(value, root, inside)) for key, value in part["properties"].items()])
        return _SCALARS.get(name, _JSON)

    return _either([of_type(name) for name in types_of(part)])


def _lists_its_keys(part: JsonSchema) -> bool:
    listed = part.get("properties", {}).keys()
    is_open = part.get("additionalProperties", bool(conditional_keys(part))) is not False or "patternProperties" in part
    return bool(listed) and not is_open and listed >= set(part.get("required", ()))


def _either(kinds: list[pa.DataType]) -> pa.DataType:
    distinct = set(kinds) - {pa.null()}
    if distinct == {pa.int64(), pa.float64()}:
        return pa.float64()
    if not distinct and kinds:
        return pa.null()
    return distinct.pop() if len(distinct) == 1 else _JSON
