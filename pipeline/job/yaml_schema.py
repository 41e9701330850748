"""A JSON Schema in YAML. Its keywords, and not YAML, say which scalars are text."""

import re
from collections.abc import Callable
from copy import copy

from yaml import MappingNode, Node, ScalarNode, SequenceNode

TAG = "tag:yaml.org,2002:"
_PLAIN_SPELLINGS = {"bool": r"(?i)true|false", "int": r"0|-?[1-9]\d*", "float": r"-?(0|[1-9]\d*)\.(0|\d*[1-9])"}
_EXPONENT = re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d+")
"""A number in JSON, which YAML 1.1 mostly takes for text."""
_HOLDS_TEXT = {"type", "required", "dependentRequired", "pattern", "format", "title", "description"}
_HOLDS_VALUES = {"enum", "const", "default", "examples", "example"}
_HOLDS_NAMED = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_COMBINERS = {"allOf", "anyOf", "oneOf"}
_TYPES_OF = {"int": {"integer", "number"}, "float": {"number"}, "bool": {"boolean"}, "null": {"null"}}

Types = frozenset[str]


def as_schema(node: Node, types: Types = frozenset()) -> Node:
    """A copy, since another field may share an anchor. `types` are those of the schema that it is an alternative of."""
    if not isinstance(node, MappingNode):
        return _each(node, lambda item: as_schema(item, types)) if isinstance(node, SequenceNode) else _number(node)
    pairs = _pairs(node)
    types = Types(name.value for key, held in pairs if key.value == "type" for name in _scalars(held)) or types

    def retagged(keyword: str, held: Node) -> Node:
        if keyword in _HOLDS_TEXT:
            return _text(held)
        if keyword in _HOLDS_VALUES:
            return held if keyword == "default" and _kind(held) == "null" else _values(held, types)
        if keyword in _HOLDS_NAMED:
            return _each(held, as_schema)
        return as_schema(held, types if keyword in _COMBINERS else Types())

    return _with(node, value=[(key, retagged(str(key.value), held)) for key, held in pairs])


def prints_as_typed(node: ScalarNode) -> bool:
    """Whether it is a number or a boolean, and loses nothing by being one."""
    pattern = _PLAIN_SPELLINGS.get(_kind(node))
    return bool(pattern and re.fullmatch(pattern, node.value))


def _values(node: Node, types: Types) -> Node:
    if not types:  # One `3.10` or `007` shows that its neighbors are no numbers either.
        numbers = [each for each in _scalars(node) if _kind(each) in ("int", "float")]
        if all(map(prints_as_typed, numbers)):
            return node
        types = Types({"string", "boolean", "null"})

    def retagged(value: Node) -> Node:
        if not isinstance(value, ScalarNode):
            return value
        if "string" not in types:
            return _number(value)
        is_named = types & _TYPES_OF.get(_kind(value), set())
        return value if is_named and (_kind(value) == "null" or prints_as_typed(value)) else _text(value)

    return _each(node, retagged) if isinstance(node, SequenceNode) else retagged(node)


def _text(node: Node) -> Node:
    return _with(node, tag=TAG + "str") if isinstance(node, ScalarNode) else _each(node, _text)


def _number(node: Node) -> Node:
    is_number = isinstance(node, ScalarNode) and not node.style and _EXPONENT.fullmatch(node.value)
    return _with(node, tag=TAG + "float") if is_number else node


def _pairs(node: MappingNode) -> list[tuple[Node, Node]]:
    """With what `<<` merges in."""
    pairs = list(node.value)
    for key, held in node.value:
        bases = held.value if isinstance(held, SequenceNode) else [held]
        if _kind(key) == "merge" and all(isinstance(base, MappingNode) for base in bases):
            pairs.remove((key, held))
            for base in bases:
                names = {str(name.value) for name, _ in pairs}
                pairs += [pair for pair in _pairs(base) if str(pair[0].value) not in names]
    return pairs


def _each(node: Node, change: Callable[[Node], Node]) -> Node:
    if isinstance(node, MappingNode):
        return _with(node, value=[(key, change(held)) for key, held in _pairs(node)])
    return _with(node, value=list(map(change, node.value))) if isinstance(node, SequenceNode) else node


def _scalars(node: Node) -> list[ScalarNode]:
    return [each for each in (node.value if isinstance(node, SequenceNode) else [node]) if isinstance(each, ScalarNode)]


def _kind(node: Node) -> str:
    return node.tag.removeprefix(TAG)


def _with(node: Node, **changes: object) -> Node:
    node = copy(node)
    vars(node).update(changes)
    return node
