"""What is valid in a JSON Schema, but can hardly be what its author meant."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches

from jsonschema import Draft7Validator, Draft202012Validator

from prefixflow.pipeline.answers.subschemas import HOLD_NAMED, HOLD_SCHEMAS, JsonSchema, in_use, with_pointers
from prefixflow.pipeline.errors import suggestion

_ANNOTATIONS = {
    *("$schema", "$id", "id", "$anchor", "$comment", "title", "description", "default", "examples", "example"),
    *("deprecated", "readOnly", "writeOnly", "discriminator", "contentEncoding", "contentMediaType"),
}
_CONSTRAINTS = {
    *(*HOLD_SCHEMAS, *HOLD_NAMED, "minContains", "maxContains"),
    *(*Draft202012Validator.VALIDATORS, *Draft7Validator.VALIDATORS),
}
_KNOWN = _CONSTRAINTS | _ANNOTATIONS
_SIMILARITY = 0.75


def slips(schema: JsonSchema) -> Iterator[str]:
    """A sentence for each. The schema is valid."""
    for at, part in in_use(with_pointers(schema)).items():
        for key in map(str, part):
            if key == "nullable" and part[key] is True:
                yield f"""{at}: 'nullable' is not JSON Schema, and allows no null. Write type: [string, "null"]."""
            elif not (key in _KNOWN or key.startswith("x-")) and (hint := _near(key, {*_CONSTRAINTS, "description"})):
                yield f"{at}: '{key}' is not a JSON Schema keyword, so nothing enforces it.{hint}"
        listed, required = part.get("properties", {}).keys(), part.get("required", ())
        for name in required:
            if name not in listed and (hint := _near(name, listed - set(required))):
                yield f"{at}: 'required' names '{name}', which is not among the properties.{hint}"
        for member in part.get("enum", ()):
            if member is not None and not is_of_type(member, part):  # A null there is an idiom of OpenAPI.
                yield f"{at}: the enum's member {member!r} is not of its type, {part['type']!r}, so it is never chosen."


def is_of_type(value: object, part: JsonSchema) -> bool:
    return "type" not in part or Draft202012Validator({"type": part["type"]}).is_valid(value)


def _near(word: str, known: Collection[str]) -> str:
    is_near = get_close_matches(word.casefold(), [each.casefold() for each in known], n=1, cutoff=_SIMILARITY)
    return suggestion(word, known) if is_near else ""
