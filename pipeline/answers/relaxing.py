"""As much of a JSON Schema as a grammar can hold, and what is left to validation."""

from collections.abc import Callable, Collection
from itertools import chain
from typing import Any, NamedTuple

from prefixflow.pipeline.answers.patterns import without_assertions
from prefixflow.pipeline.answers.subschemas import JsonSchema, held, pointer, resolve, target, types_of, with_pointers

Refusal = Callable[[JsonSchema], str | None]
"""Why no grammar can be made of a schema, if none can."""

_HELD = {
    *("type", "enum", "const", "required", "minItems", "maxItems", "minLength", "maxLength", "minProperties"),
    *("maxProperties", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_NEVER_HELD = {
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedProperties", "unevaluatedItems"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_CONDITIONAL: tuple[str, ...] = ("then", "else", "dependentSchemas", "dependencies")
_UNLISTED_KEYS = "no unlisted keys"
"""The grammar's own rule, which can clash with a `required` that stands elsewhere."""
_NARROWING = ({"oneOf"}, {_UNLISTED_KEYS})
_FRAGILE = (
    *_NARROWING,
    {"minProperties", "maxProperties"},
    {"patternProperties"},
    {"multipleOf"},
    {"pattern"},
    {"minLength", "maxLength", "minItems", "maxItems"},
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
    {"allOf"},
    {"$ref"},
    {"anyOf"},
    {"enum", "const"},
    {"properties", "items"},
)
"""What a grammar holds only in some company or up to some size, in the order in which it is given up."""
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FORMATS = {"url": {"format": "uri"}, **{f"uuid{n}": {"pattern": _UUID % n} for n in range(1, 9)}}
"""Those of pydantic and others, as a grammar knows them."""


class Gap(NamedTuple):
    """A keyword that the grammar does not hold, or not all of."""

    at: str
    keyword: str


class Relaxed(NamedTuple):
    schema: JsonSchema
    gaps: list[Gap]


def relax(schema: JsonSchema, refusal: Refusal) -> Relaxed:
    """Takes a valid schema. Raises `ValueError` if no answer could meet it."""
    root = with_pointers(schema)
    if not refusal(schema):
        return Relaxed(schema, _Relaxer(root, (), lambda _: None).whole().gaps)

    def without(groups: list[set[str]]) -> Relaxed:
        return _Relaxer(root, set(chain(*groups)), refusal).whole()

    given_up: list[set[str]] = []
    while cause := refusal(without(given_up).schema):
        if len(given_up) == len(_FRAGILE) or (len(given_up) >= len(_NARROWING) and "unsatisfiable" in cause.lower()):
            raise ValueError(f"no answer can meet it: {cause}")
        given_up.append(_FRAGILE[len(given_up)])
    for group in reversed(given_up[:-1]):
        if not refusal(without(others := [each for each in given_up if each != group]).schema):
            given_up = others
    return without(given_up)


def conditional_keys(part: JsonSchema, at: str = "#") -> dict[str, tuple[str, Any]]:
    """The keys that an object lists or requires only under a condition, each with its schema's place and itself."""
    conditions = {key: part[key] for key in _CONDITIONAL if key in part}
    lists = [*part.get("dependencies", {}).values(), *part.get("dependentRequired", {}).values()]
    branches = list(held(conditions, at))
    lists += [branch.get("required") for _, branch in branches]
    keys: dict[str, tuple[str, Any]] = {key: (at, True) for each in lists if isinstance(each, list) for key in each}
    for place, branch in branches:
        for key, inner in branch.get("properties", {}).items():
            is_shared = sum(key in other.get("properties", ()) for _, other in branches) > 1
            keys[key] = (at, True) if is_shared else (pointer(place, "properties", key), inner)
    return {key: found for key, found in keys.items() if key not in part.get("properties", ())}


def _only_requires_listed_keys(part: JsonSchema) -> bool:
    """Whether its choices say no more than which of its keys must be there, so that it needs no others."""
    choices = [choice for keyword in ("allOf", "anyOf", "oneOf") for choice in part.get(keyword, ())]
    if not choices or "$ref" in part or not all(isinstance(c, dict) and c.keys() <= {"required"} for c in choices):
        return False
    return all(key in part["properties"] for each in (part, *choices) for key in each.get("required", ()))


class _Relaxer:
    """Writes a new schema in the newest draft, with only the keywords that a grammar knows."""

    def __init__(self, root: JsonSchema, given_up: Collection[str], refusal: Refusal) -> None:
        self._root, self._given_up, self._refusal = root, given_up, refusal
        self._references: list[str] = []
        self._gaps: list[Gap] = []

    def whole(self) -> Relaxed:
        schema, definitions = self._part(self._root, "#"), dict[str, Any]()
        for number, reference in enumerate(self._references):  # It grows.
            definitions[str(number)] = self._part(target(reference, self._root), reference)
        return Relaxed(schema | {"$defs": definitions}, list(dict.fromkeys(self._gaps)))

    def _part(self, part: Any, at: str) -> Any:
        if not isinstance(part, dict):
            return part
        kept: JsonSchema = {}
        for keyword, value in part.items():
            if keyword in self._given_up or (keyword in _NEVER_HELD and (keyword, value) != ("uniqueItems", False)):
                self._gaps.append(Gap(at, keyword))
            if keyword not in self._given_up or keyword == "oneOf":
                kept |= self._keyword(keyword, value, part, at)
        if "format" in part and "pattern" not in kept:
            kept |= _FORMATS.get(part["format"], {})
        if "oneOf" in kept and "oneOf" in self._given_up:
            choices = {"anyOf": kept.pop("oneOf")}
            kept |= {"allOf": [*kept.get("allOf", ()), choices]} if "anyOf" in kept else choices
        if any(key in part and key not in kept for key in ("properties", "patternProperties")):
            kept["additionalProperties"] = True  # It would apply to their keys too.
        elif "properties" in kept and "additionalProperties" not in part:
            kept["properties"] |= {
                k: self._part(inner, place) for k, (place, inner) in conditional_keys(part, at).items()
            }
            is_combined = "Of/" in at or at.startswith(tuple(self._references))
            if _only_requires_listed_keys(kept) and not (is_combined or _UNLISTED_KEYS in self._given_up):
                kept["additionalProperties"] = False
        elif "propertyNames" in part and not kept.keys() & {"properties", "patternProperties"}:
            kept |= self._named_keys(resolve(part["propertyNames"], self._root, ())[0], kept)
        return {"additionalProperties": True} | kept if _UNLISTED_KEYS in self._given_up else kept

    def _keyword(self, keyword: str, value: Any, part: JsonSchema, at: str) -> JsonSchema:
        match keyword:
            case "$ref":
                self._references += [] if value in self._references else [value]
                return {keyword: f"#/$defs/{self._references.index(value)}"}
            case "patternProperties" if not self._holds({"type": "object", keyword: dict.fromkeys(value, True)}):
                self._gaps.append(Gap(at, keyword))
            case "properties" | "patternProperties":
                return {keyword: {key: self._part(inner, pointer(at, keyword, key)) for key, inner in value.items()}}
            case "allOf" | "anyOf" | "oneOf" | "prefixItems" | "items" if isinstance(value, list):
                inner = [self._part(each, pointer(at, keyword, n)) for n, each in enumerate(value)]
                return {"prefixItems" if keyword == "items" else keyword: inner}
            case "additionalItems" if isinstance(part.get("items"), list) and "items" not in self._given_up:
                return {"items": self._part(value, pointer(at, keyword))}
            case "items" | "additionalProperties":
                return {keyword: self._part(value, pointer(at, keyword))}
            case "pattern":
                if self._holds({"type": "string", keyword: value}):
                    return {keyword: value}
                self._gaps.append(Gap(at, keyword))
                wider: JsonSchema = {keyword: without_assertions(value)}
                return wider if self._holds({"type": "string"} | wider) else {}
            case "format" if value not in _FORMATS and "string" in (types_of(part) or ["string"]):
                if self._holds({"type": "string", keyword: value}):
                    return {keyword: value}
                self._gaps.append(Gap(at, keyword))
        return {keyword: value} if keyword in _HELD else {}

    def _named_keys(self, names: JsonSchema, kept: JsonSchema) -> JsonSchema:
        """`propertyNames` as the keys that an object may have."""
        values = kept.get("additionalProperties", True)
        if keys := [key for key in names.get("enum", [names.get("const")]) if isinstance(key, str)]:
            return {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
        pattern = names.get("pattern")
        if pattern and "patternProperties" not in self._given_up and self._holds({"patternProperties": {pattern: {}}}):
            return {"patternProperties": {pattern: values}, "additionalProperties": False}
        return {}

    def _holds(self, schema: JsonSchema) -> bool:
        return not self._refusal(schema)
