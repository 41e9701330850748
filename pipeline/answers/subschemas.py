"""The schemas inside a JSON Schema, and the references between them. The schema may be malformed."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote, urljoin

JsonSchema = dict[str, Any]

HOLD_SCHEMAS = (
    *("items", "additionalItems", "additionalProperties", "contains", "propertyNames", "not", "if", "then", "else"),
    *("contentSchema", "unevaluatedItems", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "prefixItems"),
)
HOLD_NAMED = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_DEFINITIONS = ("$defs", "definitions")


def pointer(at: str, *steps: object) -> str:
    """The JSON pointer to a place below `at`."""
    return "/".join([at, *(str(step).replace("~", "~0").replace("/", "~1").replace("%", "%25") for step in steps)])


def held(part: JsonSchema, at: str = "#", *, definitions: bool = True) -> Iterator[tuple[str, JsonSchema]]:
    """The schemas directly inside one, with their places. `referencing` fails on a malformed one."""
    for keyword in (*HOLD_SCHEMAS, *HOLD_NAMED):
        if not (value := part.get(keyword)) or (keyword in _DEFINITIONS and not definitions):
            continue
        if isinstance(value, list):
            yield from ((pointer(at, keyword, n), one) for n, one in enumerate(value) if isinstance(one, dict))
        elif isinstance(value, dict) and keyword in HOLD_NAMED:
            yield from ((pointer(at, keyword, name), one) for name, one in value.items() if isinstance(one, dict))
        elif isinstance(value, dict):
            yield pointer(at, keyword), value


def subschemas(schema: JsonSchema) -> Iterator[JsonSchema]:
    """A schema, and every schema inside it."""
    yield schema
    for _, inner in held(schema):
        yield from subschemas(inner)


def in_use(root: JsonSchema, *, definitions: bool = False) -> dict[str, JsonSchema]:
    """By place, the parts of a `with_pointers` schema that can apply to an answer, and its unused `definitions`."""
    parts, waiting = dict[str, JsonSchema](), [("#", root)]
    while waiting:
        at, part = waiting.pop()
        if at not in parts:
            parts[at] = part
            waiting += reversed(list(held(part, at, definitions=definitions)))
            if isinstance(reference := part.get("$ref"), str) and isinstance(found := target(reference, root), dict):
                waiting.append((reference, found))
    return parts


def target(reference: str, root: JsonSchema) -> Any:
    """What a JSON pointer names. None if there is nothing, or if it is another kind of reference."""
    start, *steps = unquote(reference).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        named = {str(n): item for n, item in enumerate(found)} if isinstance(found, list) else found
        found = named.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(named, dict) else None
    return found


def resolve(part: Any, root: JsonSchema, inside: tuple[str, ...]) -> tuple[JsonSchema, tuple[str, ...]]:
    """`part` with its `$ref` followed, and the references now entered. One that recurs gives the schema of anything.

    The root is `with_pointers`.
    """
    while isinstance(part, dict) and (reference := part.get("$ref")) and isinstance(reference, str):
        if reference in inside or not isinstance(found := target(reference, root), dict):
            return {}, inside
        part, inside = found | {k: v for k, v in part.items() if k != "$ref"}, (*inside, reference)
    return part if isinstance(part, dict) else {}, inside


def types_of(part: JsonSchema) -> list[str]:
    """The types that a schema names, or plainly implies."""
    named = part.get("type") or ("object" if "properties" in part else "array" if "items" in part else [])
    return [named] if isinstance(named, str) else named


def with_pointers(schema: JsonSchema) -> JsonSchema:
    """A copy that names no draft, id or anchor, in which each reference that can be followed is a JSON pointer."""
    root: JsonSchema = _copied(schema)
    places, bases = {"": "#"}, dict[int, tuple[JsonSchema, str]]()

    def enter(part: JsonSchema, at: str, base: str) -> None:
        if id(part) in bases:
            return
        names = [part.pop(key) for key in ("$id", "id") if isinstance(part.get(key), str)][:1]
        names += [f"#{part.pop(key)}" for key in ("$anchor", "$dynamicAnchor") if key in part]
        for name in names:
            base, fragment = _split(name, base)
            places.setdefault(base, at)
            places.setdefault(f"{base}#{fragment}", at)
        part.pop("$schema", None)
        bases[id(part)] = part, base
        for place, inner in held(part, at):
            enter(inner, place, base)

    def place_of(reference: str, base: str) -> str | None:
        document, fragment = _split(reference, base)
        if fragment and not fragment.startswith("/"):
            return places.get(f"{document}#{fragment}")
        place = document in places and places[document] + quote(unquote(fragment), safe="/~$")
        return place if place and target(place, root) is not None else None

    enter(root, "#", "")
    top, done = bases[id(root)][1], 0
    while waiting := list(bases.values())[done:]:
        done += len(waiting)
        for part, base in waiting:
            key = next((key for key in ("$ref", "$dynamicRef", "$recursiveRef") if isinstance(part.get(key), str)), "")
            if not key:
                continue
            # A dynamic reference looks outermost first. And people give a part an id without meaning a new base.
            scopes, reference = (base, top) if key == "$ref" else (top, base), part.pop(key)
            part["$ref"] = place = next(filter(None, (place_of(reference, scope) for scope in scopes)), reference)
            if isinstance(found := target(place, root), dict):  # It may lie under a key that is no keyword.
                enter(found, place, base)
    return root


def _split(reference: str, base: str) -> tuple[str, str]:
    document, _, fragment = reference.partition("#")
    return urljoin(base, document), fragment


def _copied(value: Any) -> Any:
    """Unlike `deepcopy`, it makes two of what stands in two places."""
    if isinstance(value, dict):
        return {key: _copied(inner) for key, inner in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value
