"""JSON Schemas: checking one, checking an answer against it, and how long its answers run."""

import json
import math
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from typing import Any, Self

import jsonschema
import referencing
import referencing.exceptions
from jsonschema import Draft4Validator, Draft6Validator, Draft7Validator, Draft201909Validator, Draft202012Validator

from prefixflow.pipeline import limits
from prefixflow.pipeline.answers import patterns
from prefixflow.pipeline.answers.subschemas import JsonSchema, held, in_use, resolve, target, types_of, with_pointers

_DRAFTS = (Draft202012Validator, Draft201909Validator, Draft7Validator, Draft6Validator, Draft4Validator)
_IN_ANY_DRAFT = (
    *("const", "contains", "propertyNames", "if", "prefixItems"),
    *("dependentRequired", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"),
)
"""People mix the drafts, and mean what they write."""

_STRING_CHARACTERS, _NUMBER_TOKENS, _ANY_TOKENS, _ARRAY_ITEMS = 48, 24, 256, 12
_LEAST_TOKENS = 32


class Schema:
    """A schema that is well formed and refers to nothing outside itself. Raises `ValueError` for any other."""

    def __init__(self, schema: Any) -> None:
        if not isinstance(schema, dict):
            raise ValueError("expected a JSON Schema object")
        _check_size(schema)
        root = with_pointers(schema)
        _check_size(root)
        parts = in_use(root)
        references = dict.fromkeys(part["$ref"] for part in parts.values() if isinstance(part.get("$ref"), str))
        for reference in references:
            if not reference.startswith("#"):
                raise ValueError(f"the $ref {reference} is outside the schema; copy it into $defs")
            if target(reference, root) is None:
                raise ValueError(f"the $ref {reference} names nothing in the schema")
        draft = _draft_of(schema.get("$schema"), root)
        for part in parts.values():  # `fault` renames those keys.
            if "/patternProperties/" in part.get("$ref", ""):
                root.setdefault("x-targets", {})[name := str(id(part))] = target(part["$ref"], root)
                part["$ref"] = f"#/x-targets/{name}"
        self._keyed = [(part, part["patternProperties"]) for part in parts.values() if part.get("patternProperties")]
        for part in parts.values():
            for pattern in filter(None, [part.get("pattern"), *part.get("patternProperties", ())]):
                patterns.compiled(pattern)
        # An empty registry fetches nothing.
        self._validator = _extended(draft)(root, registry=referencing.Registry())

    def fault(self, text: str) -> str | None:
        """What is wrong with a JSON text, as the end of a sentence. None if it is valid."""
        keys: set[str] = set()

        def noted(found: dict[str, Any]) -> dict[str, Any]:
            keys.update(found)
            return found

        try:
            value = json.loads(text, parse_int=_int64, parse_float=_finite, object_hook=noted)
        except OverflowError:
            return "has a number too large for a 64-bit column"
        except (ValueError, RecursionError) as error:
            return f"is not JSON: {error}"
        try:
            for part, given in self._keyed:
                part["patternProperties"] = {_Keys(each, n, keys): given[each] for n, each in enumerate(given)}
            validator = self._validator.evolve() if self._keyed else self._validator
            broken = jsonschema.exceptions.best_match(validator.iter_errors(value))
        except TimeoutError:
            return f"could not be matched to a pattern within the limit of {limits.SCHEMA_PATTERN_SECONDS} s"
        except (RecursionError, referencing.exceptions.Unresolvable):
            return "cannot be validated: it nests too deeply, or the schema's references lead to no end"
        return f"breaks the schema at {broken.json_path}: {broken.message}" if broken else None


class _Keys(str):
    """A pattern as the list of an answer's keys that it matches.

    Three of jsonschema's keywords give `patternProperties` to `re`, which has neither a timeout nor Unicode classes.
    """

    _pattern: str

    def __new__(cls, pattern: str, number: int, keys: set[str]) -> Self:
        spelled = ["".join(rf"\U{ord(each):08x}" for each in key) for key in keys if patterns.matches(pattern, key)]
        listed = super().__new__(cls, rf"(?#{number})\A(?:{'|'.join([*spelled, '(?!)'])})\Z")
        listed._pattern = pattern
        return listed

    def __repr__(self) -> str:
        return repr(self._pattern)


def _draft_of(named: object, root: JsonSchema) -> Any:
    """The draft that a schema names or, if it is not valid under that, the newest under which it is."""
    default = Draft202012Validator
    own = jsonschema.validators.validator_for({"$schema": named}, default) if isinstance(named, str) else default
    faults = []
    for draft in sorted(_DRAFTS, key=lambda draft: draft is not own):
        if not (found := next(_faults(draft, root), None)):
            return draft
        faults.append(found)
    at, error = faults[0]
    raise ValueError(f"not a valid JSON Schema at {error.json_path}{f' of {at}' if at != '#' else ''}: {error.message}")


def _faults(draft: Any, root: JsonSchema) -> Iterator[tuple[str, jsonschema.ValidationError]]:
    """A draft's rules reach neither what lies under a key that it does not know, nor a later draft's keyword."""
    rules, newest = draft(draft.META_SCHEMA), Draft202012Validator(Draft202012Validator.META_SCHEMA)
    known = {*draft.VALIDATORS, "definitions", *(["$defs"] if draft is Draft202012Validator else ())}
    yield from (("#", error) for error in rules.iter_errors(root))
    for at, part in in_use(root, definitions=True).items():
        unknown = {key: value for key, value in part.items() if key not in known}
        unreached = dict(held(unknown, at))
        if (
            isinstance(reference := part.get("$ref"), str)
            and reference.rpartition("/")[0][2:] not in known
            and reference != "#"
        ):
            unreached[reference] = target(reference, root) or {}
        yield from ((place, error) for place, inner in unreached.items() for error in rules.iter_errors(inner))
        later = {key: unknown[key] for key in _IN_ANY_DRAFT if key in unknown}
        if later := later | ({"$ref": reference} if "$ref" in part and not isinstance(reference, str) else {}):
            yield from ((at, error) for error in newest.iter_errors(later))


@cache
def _extended(draft: Any) -> Any:
    others = {keyword: Draft202012Validator.VALIDATORS[keyword] for keyword in _IN_ANY_DRAFT}
    others["dependencies"] = Draft7Validator.VALIDATORS["dependencies"]
    keywords = others | draft.VALIDATORS | {"multipleOf": _multiple_of, "pattern": _pattern}
    return jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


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
        waiting += [(inner, inside, depth + 1) for _, inner in held(part)]
        if not waiting:
            return
    raise ValueError(
        f"with each $ref written out it has more parts than the limit of {limits.SCHEMA_PARTS:,}; split the task"
    )


def _pattern(_: object, pattern: str, value: object, __: object) -> Iterator[jsonschema.ValidationError]:
    if isinstance(value, str) and not patterns.matches(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(_: object, step: float, value: object, __: object) -> Iterator[jsonschema.ValidationError]:
    """In decimal, as the numbers are written: in binary, 19.99 is no multiple of 0.01."""
    if isinstance(value, int | float) and not isinstance(value, bool) and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def typical_tokens(schema: JsonSchema) -> int:
    """The length of an ordinary answer, with room to spare."""
    root = with_pointers(schema)
    return max(_LEAST_TOKENS, _tokens(root, root, ()) + 1)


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
