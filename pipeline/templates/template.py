"""Users' Jinja templates: sandboxed, with undefined names an error and a null never printed."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.runtime import Context

from prefixflow.pipeline import limits
from prefixflow.pipeline.errors import JobError, NullError, RowError
from prefixflow.pipeline.templates.bounds import BoundedEnvironment, PastLimitError, begin_rendering, mark_growth
from prefixflow.pipeline.templates.spelled import FILTER, mark_uses, spelled

ESCAPE = "escape texts"
"""Among a template's values, what makes a cell safe to place, if cells need that. No variable can have this name."""


class _NullUsed(jinja2.UndefinedError):
    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class _Null(jinja2.StrictUndefined):
    """A null value. A template may test it or give it a `default`; any other use fails the row."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None or isinstance(other, _Null)

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return not self == other

    def __repr__(self) -> str:
        return str(self)


def _mark_nulls(value: Any, column: str, inside: bool = False) -> Any:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        error: Any = partial(_NullUsed, name=column)
        return _Null(hint=f"column '{column}' {'holds a null' if inside else 'is null'}", exc=error)
    if isinstance(value, list):
        return [_mark_nulls(item, column, True) for item in value]
    if isinstance(value, dict):
        return {key: _mark_nulls(item, column, True) for key, item in value.items()}
    return value


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(
        value, ensure_ascii=False, indent=indent, default=lambda v: None if isinstance(v, _Null) else str(v)
    )


def _printable(value: Any) -> Any:
    if value is None:
        raise _NullUsed("an expression gives null")
    return to_json(value) if isinstance(value, list | dict) else value


@jinja2.pass_context
def _spelled(context: Context, value: Any, name: str, use: str) -> Any:
    if not isinstance(value, str) or isinstance(value := spelled(value, name, use), str):
        return value
    escape = context.get(ESCAPE)  # JSON has its own ways to spell a control token.
    return _mark_nulls(escape(value) if escape else value, name)


class _Environment(BoundedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A struct's field wins over a method of the same name, such as `items`."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


_ENVIRONMENT = _Environment(undefined=jinja2.StrictUndefined, finalize=_printable, keep_trailing_newline=True)
_ENVIRONMENT.filters["tojson"] = to_json  # Jinja's own escapes for HTML.
_ENVIRONMENT.filters[FILTER] = _spelled
_ENVIRONMENT.tests["none"] = lambda value: value is None or isinstance(value, _Null)
_FUNCTIONS = {name: function for name, function in _ENVIRONMENT.globals.items() if name != "lipsum"}
"""Given only to a template that calls them, since a column may be named `range` or `namespace`."""
_ENVIRONMENT.globals.clear()
_SINGLE_BRACES = re.compile(r"\{\s*(\w[\w -]*)([.\[][^{}\s]*\s*)?\}")


class Template:
    def __init__(self, source: str, place: str) -> None:
        """`place` is where the template stands in the job."""
        self.source, self.place = source, place
        try:
            self.syntax = _ENVIRONMENT.parse(source)
            called = {call.node.name for call in self.syntax.find_all(nodes.Call) if isinstance(call.node, nodes.Name)}
            functions = {name: _FUNCTIONS[name] for name in called & _FUNCTIONS.keys()}
            marked = mark_growth(mark_uses(_ENVIRONMENT.parse(source)))
            marked.set_environment(_ENVIRONMENT)
            self._template = _ENVIRONMENT.from_string(marked, functions)
            self.names = sorted(jinja2.meta.find_undeclared_variables(marked) - functions.keys())
        except jinja2.TemplateSyntaxError as error:
            raise JobError(f"{place}, line {error.lineno} of the template: {error.message}") from None
        except (RecursionError, SyntaxError, ValueError) as error:  # Python's own limits on nesting and on digits.
            raise JobError(f"{place}: the template is too much for Python to compile ({error}); simplify it") from None
        if any(node.name == "self" for node in self.syntax.find_all(nodes.Name)):
            raise JobError(f"{place}: Jinja keeps the name 'self' for itself; write self_ for that column")
        outputs = (node for output in self.syntax.find_all(nodes.Output) for node in output.nodes)
        self.printed = {node.name for node in outputs if isinstance(node, nodes.Name)}
        """The names that it prints whole."""
        self._fixed: str | None = None
        self._pieces = _plain_pieces(self.syntax)
        self._last_values: dict[str, tuple[Any, Any]] = {}
        self._overruns, self._has_rendered = 0, False

    def place_of(self, name: str) -> str:
        line = min(node.lineno for node in self.syntax.find_all(nodes.Name) if node.name == name)
        return f"{self.place}, line {line}, at {{{{ {name} }}}}"

    def single_braces(self) -> list[re.Match[str]]:
        """Each `{name}`, `{name.field}` or `{name[0]}` in its plain text, outside `{% raw %}`."""
        tokens = pairwise([(0, "", ""), *_ENVIRONMENT.lex(self.source)])
        texts = [text for (_, before, _), (_, kind, text) in tokens if kind == "data" and before != "raw_begin"]
        return [found for text in texts for found in _SINGLE_BRACES.finditer(text)]

    def fields_of(self, name: str) -> set[str]:
        """Each `field` in `name.field` and `name["field"]`, unless that is a method which it calls."""
        called = [call.node for call in self.syntax.find_all(nodes.Call)]
        fields = set()
        for node in self.syntax.find_all((nodes.Getattr, nodes.Getitem)):
            match node:
                case (
                    nodes.Getattr(node=nodes.Name(name=owner), attr=field)
                    | nodes.Getitem(node=nodes.Name(name=owner), arg=nodes.Const(value=str(field)))
                ) if owner == name and node not in called:
                    fields.add(field)
        return fields

    def opening(self, values: Mapping[str, Any], end: str) -> str:
        """What it prints before it needs a name that `values` lacks, and then `end` if it did."""

        def pieces() -> Iterator[str]:
            try:
                yield from self._template.generate(values)
            except Exception:  # Using an undefined name is the usual one.
                yield end

        begin_rendering()
        try:
            return _ENVIRONMENT.concat(pieces())
        except PastLimitError:
            return end

    def render(self, values: Mapping[str, Any]) -> str:
        """`values` has each of `names`. Raises `RowError`, or `JobError` if it is past a limit row after row."""
        if self._fixed is not None:
            return self._fixed
        if self.names and self._pieces:
            try:
                return "".join([values[text] if is_name else text for text, is_name in self._pieces])
            except TypeError:  # A value is not text.
                pass
        begin_rendering()
        try:
            marked = {name: self._marked(name, values[name]) for name in self.names}
            text = self._template.render(marked | {ESCAPE: values.get(ESCAPE)})
        except _NullUsed as error:
            raise NullError(f"{error}, and {self.place} uses it", error.name) from None
        except PastLimitError as error:
            self._overruns += 1
            if self._overruns >= limits.TEMPLATE_OVERRUNS and not self._has_rendered:
                raise JobError(f"{self.place} fails for row after row: {error}; simplify the template") from None
            raise RowError("too_large", f"{self.place} failed: {error}") from None
        except Exception as error:  # A template is a small program, and can fail like any other.
            raise RowError("template_error", f"{self.place} failed: {error}") from None
        self._fixed, self._has_rendered = None if self.names else text, True
        return text

    def _marked(self, name: str, value: Any) -> Any:
        """A list that each of a row's items reads is gone through once."""
        last = self._last_values.get(name)
        if last is None or last[0] is not value:
            last = self._last_values[name] = value, _mark_nulls(value, name)
        return last[1]


def _plain_pieces(syntax: nodes.Template) -> list[tuple[str, bool]] | None:
    """Each text or name, and whether it is a name, if the template does nothing but print them."""
    match syntax.body:
        case [nodes.Output(nodes=parts)] if all(isinstance(part, nodes.Name | nodes.TemplateData) for part in parts):
            return [(part.name, True) if isinstance(part, nodes.Name) else (part.as_const(), False) for part in parts]
    return None
