"""Reads a job file's YAML the way its author meant it."""

import re
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from prefixflow.pipeline import limits
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.yaml_schema import TAG, as_schema, prints_as_typed
from prefixflow.pipeline.templates.untyped import Untyped

_UNTYPED = "!untyped"
_PROMPT_KEYS = {"prompt", "system", "stop", "user", "assistant", "labels", "map_prompt", "reduce_prompt"}
_TEXT_KEYS = {
    *(*_PROMPT_KEYS, "when"),
    *("id", "keep", "document", "messages", "expected", "tenant", "cache_ignore"),
    *("model", "revision", "adapter", "input", "context", "encoding", "separator", "sheet", "columns"),
    *("newest", "corrections", "to", "table"),
}
"""Keys whose values are text even when they look like `1.10`, `007` or `true`."""
_ODD_SPACE = "The line has a no-break space; retype it as an ordinary one."
_SLIPS = {
    r"^[ -]*\w+: +\{[{%]": "A value that starts with {{ or {% needs quotes around it.",
    r"^[ -]*\w+: +([,*!@%`]|\[[^]]*\] *[^\s#])": "A text that starts with a sign needs quotes around it.",
    r"^```": "Remove the lines of backticks, which are Markdown's.",
    r"\t": "Use spaces in place of tabs.",
    r"^ *\xa0|:\xa0": _ODD_SPACE,
    r"^[ -]*\w+:[^\s/]": "A key's colon needs a space after it.",
    r"""^[ -]*\w+: +[^"'\[{\s].*:(\s|$)""": "A value that holds a colon needs quotes around it.",
    r'^[ -]*\w+: +".*\\': "Between double quotes a backslash starts an escape; use single quotes for a path or regex.",
    r"^[ -]*\w+: +'.*\w'\w": "Between single quotes, write an apostrophe twice.",
}
"""Advice for the first pattern that a line of a syntax error has."""

Place = tuple[str, ...]
"""The keys that lead to a value."""


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor(_UNTYPED, lambda _, node: Untyped(node.value))


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        keys = parse_yaml(path.read_bytes(), str(path), ())
    except OSError as error:
        raise JobError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(keys, dict):
        raise JobError(f"{path}: a job file is a list of 'key: value' lines, starting with model and input")
    return keys


def parse_yaml(source: str | bytes, name: str, place: Place) -> Any:
    try:
        loader = _Loader(source)
        loader.name = name
        if (node := loader.get_single_node()) is None:
            return None
        _Expansion(name).measure(node)
        node = _with_schemas(node, place)
        _keep_text(node, place, set())
        return loader.construct_document(node)
    except RecursionError:
        raise JobError(f"{name} nests deeper than the limit of {limits.DEPTH} levels; flatten it") from None
    except JobError:
        raise
    except yaml.reader.ReaderError as error:
        advice = "Save it as plain UTF-8 text, without control characters."
        raise JobError(f"{name} is not valid YAML: {error.reason}, at position {error.position}. {advice}") from None
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise JobError(f"{name} is not valid YAML: {error}{_advice(error)}") from None


def _advice(error: Exception) -> str:
    """From the lines that the error marks, and then the line before, since a slip may show only on the next."""
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark) and mark.buffer:
        lines = mark.buffer.lstrip("\ufeff").splitlines()
        for line in (mark.line, (error.context_mark or mark).line, mark.line - 1):
            for pattern, advice in _SLIPS.items():
                if 0 <= line < len(lines) and re.search(pattern, lines[line]):
                    return f"\n{advice}"
    return ""


class _Size(NamedTuple):
    values: int
    characters: int
    depth: int


class _Expansion:
    """Measures what aliases stand for, without writing them out."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._sizes: dict[yaml.Node, _Size | None] = {}
        self._values = self._characters = 0

    def measure(self, node: yaml.Node) -> _Size:
        """Raises `JobError`, or `RecursionError` if it is too deep."""
        if node in self._sizes:
            return self._repeat(node)
        self._sizes[node] = None
        if isinstance(node, yaml.ScalarNode):
            size = _Size(1, len(node.value), 0)
        else:
            items = node.value if isinstance(node, yaml.SequenceNode) else chain.from_iterable(node.value)
            values, characters, depths = zip(_Size(1, 0, 0), *map(self.measure, items), strict=True)
            size = _Size(sum(values), sum(characters), max(depths) + 1)
        if size.depth > limits.DEPTH:
            raise RecursionError
        self._sizes[node] = size
        return size

    def _repeat(self, node: yaml.Node) -> _Size:
        place = f"{self._name}, line {node.start_mark.line + 1}"
        if (size := self._sizes[node]) is None:
            raise JobError(f"{place}: the anchor holds an alias of itself, so it has no end; in a schema, use $ref")
        self._values += size.values
        self._characters += size.characters
        if self._values > limits.YAML_ALIAS_VALUES or self._characters > limits.YAML_ALIAS_CHARACTERS:
            raise JobError(
                f"{place}: with those of this anchor, aliases add more than the limit of {limits.YAML_ALIAS_VALUES:,} "
                f"values or {limits.YAML_ALIAS_CHARACTERS:,} characters; put repeated data in a file of its own"
            )
        return size


def _with_schemas(node: yaml.Node, place: Place) -> yaml.Node:
    match place:
        case ("tasks", _, "schema") | ("tasks", _, "for_each", "schema") | ("tools", *_, "parameters"):
            return as_schema(node)
    if isinstance(node, yaml.SequenceNode):
        node.value = [_with_schemas(item, place) for item in node.value]
    elif isinstance(node, yaml.MappingNode):
        node.value = [
            (key, _with_schemas(held, place if key.tag == TAG + "merge" else (*place, str(key.value))))
            for key, held in node.value
        ]
    return node


def _keep_text(node: yaml.Node, place: Place, seen: set[int]) -> None:
    """Retag the scalars that YAML would turn into numbers, dates or booleans against the author's intent."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, yaml.ScalarNode):
        kind = node.tag.removeprefix(TAG)
        is_word = kind == "bool" and node.value.lower() not in ("true", "false")
        if (
            (kind == "null" and _names_null(place))
            or is_word
            or kind in ("timestamp", "value")
            or (kind in ("int", "float") and ":" in node.value)
            or (kind in ("bool", "int", "float") and _holds_text(place))
        ):
            node.tag = TAG + "str"
        elif kind == "int" and re.fullmatch(r"0\d+", node.value):
            node.value = str(int(node.value))  # Not octal.
        _check_not_cut(node, place)
    elif isinstance(node, yaml.SequenceNode):
        if len(place) == 3 and place[::2] == ("tasks", "for_each"):
            _keep_spelling(node.value)
        for item in node.value:
            _keep_text(item, place, seen)
    else:
        lines: dict[str, int] = {}
        for key, value in node.value:
            is_name = isinstance(key, yaml.ScalarNode) and key.tag != TAG + "merge"
            if is_name:
                line = key.start_mark.line + 1
                at = f"{key.start_mark.name}, line {line}"
                if key.value in lines:
                    raise JobError(f"{at}: the key '{key.value}' is repeated; it is also on line {lines[key.value]}")
                if key.value.startswith("\xa0") and not key.style:
                    raise JobError(f"{at}: {_ODD_SPACE}")
                lines[key.value] = line
                key.tag = TAG + "str"
            _keep_text(value, (*place, key.value) if is_name else place, seen)


def _keep_spelling(items: list[yaml.Node]) -> None:
    """A column of items with a `1.10`, an `007` or any text is read as a CSV file's is, so that it prints as typed."""
    columns: dict[str | None, list[yaml.ScalarNode]] = {}
    for item in items:
        cells = [(str(k.value), v) for k, v in item.value] if isinstance(item, yaml.MappingNode) else [(None, item)]
        for key, cell in cells:
            if isinstance(cell, yaml.ScalarNode) and cell.tag != TAG + "null" and key not in ("labels", "schema"):
                columns.setdefault(key, []).append(cell)
    for column in columns.values():
        if not all(map(prints_as_typed, column)):
            for cell in column:
                cell.tag = _UNTYPED if cell.tag.removeprefix(TAG) in ("bool", "int", "float") else cell.tag


def _check_not_cut(node: yaml.ScalarNode, place: Place) -> None:
    """`What is item #3?` ends before the `#`. A comment that is meant has a space after it."""
    end = node.end_mark
    is_name = bool(place) and place[-1] in _TEXT_KEYS - _PROMPT_KEYS and len(place) != 2  # If cut, it is not found.
    is_text = (_holds_text(place) and not is_name) or place[:3:2] == ("tasks", "for_each")
    behind = (end.buffer or "")[end.pointer : (end.pointer or 0) + 3]
    if is_text and node.value and not node.style and re.match(r" #\w", behind):
        raise JobError(
            f"{end.name}, line {end.line + 1}: the text ends at ' #', which starts a comment. "
            "To keep the rest, put quotes around the text. If it is a comment, put a space after the #."
        )


def _holds_text(place: Place) -> bool:
    """Whether a scalar here is text. In tools, schemas and JSON examples, numbers are numbers."""
    match place:
        case ("tasks", _):
            return True
        case ("tasks", _, "examples", key) | ("tasks", _, key) | (key,):
            return key in _TEXT_KEYS
        case ("tasks", _, "labels", *_) | ("tasks", _, "for_each", "labels", *_) | ("keep", *_):
            return True
    return False


def _names_null(place: Place) -> bool:
    """An empty `labels:` or `schema:` must be refused, not taken for absent."""
    return len(place) == 3 and place[0] == "tasks" and place[2] in ("labels", "schema", "when")
