"""JSON Schemas: checking one, checking an answer against it, and how long its answers run."""

import json
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

import jsonschema
import referencing

from prefixflow.pipeline import limits
from prefixflow.pipeline.errors import suggestion

JsonSchema = dict[str, Any]

_HOLDS_ONE = "items additionalItems additionalProperties contains propertyNames not if then else contentSchema"
_HOLDS_ONE += " unevaluatedItems unevaluatedProperties allOf anyOf oneOf prefixItems"
_HOLDS_NAMED = "properties patternProperties dependentSchemas $defs definitions"
_ANNOTATIONS = "$schema $id id $anchor $comment title description default examples example deprecated readOnly"
_ANNOTATIONS += " writeOnly discriminator contentEncoding contentMediaType"
_KEYWORDS = {
    *f"{_HOLDS_ONE} {_HOLDS_NAMED} {_ANNOTATIONS} minContains maxContains".split(),
    *jsonschema.Draft202012Validator.VALIDATORS,
    *jsonschema.Draft7Validator.VALIDATORS,
}

_STRING_CHARACTERS, _NUMBER_TOKENS, _ANY_TOKENS, _ARRAY_ITEMS = 48, 24, 256, 12
_LEAST_TOKENS = 32


class Schema:
    """A schema that is well formed and refers to nothing outside itself. Raises `ValueError` for any other."""

    def __init__(self, schema: Any) -> None:
        if not isinstance(schema, dict):
            raise ValueError("expected a JSON Schema object")
        _check_size(schema)
        kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        try:
            kind.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ValueError(f"not a valid JSON Schema at {error.json_path}: {error.message}") from None
        for part in subschemas(schema):
            for keyword in part:
                if keyword not in _KEYWORDS and not keyword.startswith("x-"):
                    hint = ' Write type: [string, "null"].' if keyword == "nullable" else suggestion(keyword, _KEYWORDS)
                    raise ValueError(f"'{keyword}' is not a JSON Schema keyword, so nothing would enforce it.{hint}")
            if not part.get("$ref", "#").startswith("#"):
                raise ValueError(f"the $ref {part['$ref']} is outside the schema; copy it into $defs")
            _check_required(part)
            _check_enum(part, kind)
        exact = jsonschema.validators.extend(kind, {"multipleOf": _multiple_of})  # type: ignore[no-untyped-call]
        # An empty registry fetches nothing.
        self._validator = exact(schema, registry=referencing.Registry())

    def fault(self, text: str) -> str | None:
        """What is wrong with a JSON text, as the end of a sentence. None if it is valid."""
        try:
            value = json.loads(text, parse_int=_int64, parse_float=_finite)
        except OverflowError:
            return "has a number too large for a 64-bit column"
        except (ValueError, RecursionError) as error:
            return f"is not JSON: {error}"
        broken = jsonschema.exceptions.best_match(self._validator.iter_errors(value))
        return f"breaks the schema at {broken.json_path}: {broken.message}" if broken else None


def _check_size(root: JsonSchema) -> None:
    """The schema may still be malformed. A few references can stand for billions of parts."""
    if limits.is_too_deep(root):
        raise ValueError(f"it nests deeper than the limit of {limits.DEPTH} lists and objects; flatten it")
    waiting: list[tuple[Any, tuple[str, ...], int]] = [(root, (), 1)]
    for _ in range(limits.SCHEMA_PARTS):
        part, inside, depth = waiting.pop()
        part, inside = resolve(part, root, inside)
        if max(depth, len(inside)) > limits.SCHEMA_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {limits.SCHEMA_DEPTH} schemas; flatten it")
        waiting += [(inner, inside, depth + 1) for inner in _held(part)]
        if not waiting:
            return
    raise ValueError(
        f"with each $ref written out it has more parts than the limit of {limits.SCHEMA_PARTS:,}; split the task"
    )


def _held(part: JsonSchema) -> list[JsonSchema]:
    """The schemas directly inside one, which may be malformed: `referencing` then fails with Python's own errors."""
    held = [part[keyword] for keyword in _HOLDS_ONE.split() if keyword in part]
    held += [list(named.values()) for keyword in _HOLDS_NAMED.split() if isinstance(named := part.get(keyword), dict)]
    return [one for each in held for one in (each if isinstance(each, list) else [each]) if isinstance(one, dict)]


def _check_required(part: JsonSchema) -> None:
    """JSON Schema lets `required` name an unlisted key, but one that is nearly a listed key is a slip."""
    listed = part.get("properties", {})
    for name in part["required"] if isinstance(part.get("required"), list) else ():
        if name not in listed and (hint := suggestion(name, listed.keys() - set(part["required"]))):
            raise ValueError(f"'required' names '{name}', which is not among the properties.{hint}")


def _check_enum(part: JsonSchema, kind: Any) -> None:
    """A member that its type rules out could never be the answer. A null there is an idiom of OpenAPI."""
    for member in part.get("enum", ()) if "type" in part else ():
        if member is not None and not any(kind.TYPE_CHECKER.is_type(member, name) for name in types_of(part)):
            raise ValueError(f"the enum's member {member!r} is not of its type, {part['type']!r}; change one of them")


def _multiple_of(_: object, step: float, value: object, __: object) -> Iterator[jsonschema.ValidationError]:
    """In decimal, as the numbers are written: in binary, 19.99 is no multiple of 0.01."""
    if isinstance(value, int | float) and not isinstance(value, bool) and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def subschemas(schema: JsonSchema) -> Iterator[JsonSchema]:
    """A schema, and every schema inside it."""
    yield schema
    for inner in _held(schema):
        yield from subschemas(inner)


def resolve(part: Any, root: JsonSchema, inside: tuple[str, ...]) -> tuple[JsonSchema, tuple[str, ...]]:
    """`part` with its `$ref` followed, and the references now entered. One that recurs gives the schema of anything.

    So does one into a list, which `referencing` would follow, and so change the type of a column in the results.
    """
    while isinstance(part, dict) and (reference := part.get("$ref")) and isinstance(reference, str):
        if reference in inside:
            return {}, inside
        target: Any = root
        for step in unquote(reference).split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        if not isinstance(target, dict) or (target is root and reference != "#"):
            return {}, inside
        part, inside = target | {k: v for k, v in part.items() if k != "$ref"}, (*inside, reference)
    return part if isinstance(part, dict) else {}, inside


def types_of(part: JsonSchema) -> list[str]:
    """The types that a schema names, or plainly implies."""
    named = part.get("type") or ("object" if "properties" in part else "array" if "items" in part else [])
    return [named] if isinstance(named, str) else named


def typical_tokens(schema: JsonSchema) -> int:
    """The length of an ordinary answer, with room to spare."""
    return max(_LEAST_TOKENS, _tokens(schema, schema, ()) + 1)


def _tokens(part: Any, root: JsonSchema, inside: tuple[str, ...]) -> int:
    part, inside = resolve(part, root, inside)
    if values := part.get("enum") or ("const" in part and [part["const"]]):
        return max(len(json.dumps(value, ensure_ascii=False).encode()) for value in values)
    if choices := part.get("anyOf") or part.get("oneOf"):
        return max(_tokens(choice, root, inside) for choice in choices)

    def of_type(kind: str) -> int:
        if kind == "string":
            # A character outside ASCII often takes more than a token.
            characters = part.get("maxLength", max(_STRING_CHARACTERS, part.get("minLength", 0) * 2))
            return int(characters) * 2 + 2
        if kind == "array":
            items = part.get("maxItems", max(_ARRAY_ITEMS, part.get("minItems", 0), len(part.get("prefixItems", ()))))
            return int(items) * (_tokens(part.get("items"), root, inside) + 1) + 2
        if kind == "object" and (properties := part.get("properties")):
            return sum(len(name.encode()) + 4 + _tokens(value, root, inside) for name, value in properties.items()) + 2
        return _ANY_TOKENS if kind == "object" else _NUMBER_TOKENS

    return max(map(of_type, types_of(part)), default=_ANY_TOKENS)


def _int64(digits: str) -> int:
    if len(digits) > 20 or not -(2**63) <= int(digits) < 2**63:
        raise OverflowError
    return int(digits)


def _finite(digits: str) -> float:
    if math.isinf(value := float(digits)):
        raise OverflowError
    return value
