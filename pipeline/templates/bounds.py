"""What one rendering of a template may take. Jinja's sandbox bounds a single `range`, and nothing else."""

from collections.abc import Iterable, Sized
from contextvars import ContextVar
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from prefixflow.pipeline import limits

_NUMBER_BITS = limits.TEMPLATE_DIGITS * 10 // 3
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent"}
"""Filters and methods that take a width."""
_steps_left: ContextVar[int] = ContextVar("steps_left")


class PastLimitError(Exception):
    pass


def begin_rendering() -> None:
    _steps_left.set(limits.TEMPLATE_STEPS)


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    """For templates that went through `mark_growth`. Rendering raises `PastLimitError`."""

    intercepted_binops = frozenset({"*", "**", "+"})

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.filters |= {"_turns": _turns, "_width": _width, "_joined": _joined}

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            kept.append(piece)
            _check_size(size := size + len(piece))
        return "".join(kept)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _spend(1)
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match operator, left, right:
            case ("*", str() as text, int(times)) | ("*", int(times), str() as text):
                _check_size(len(text) * times)
            case ("*", list() | tuple() as items, int(times)) | ("*", int(times), list() | tuple() as items):
                _spend(len(items) * max(0, times))
                _check_size(times * sum(len(item) for item in items if isinstance(item, str)))
            case "+", str(), str():
                _check_size(len(left) + len(right))
            case "+", list() | tuple(), list() | tuple():
                _spend(min(len(left), len(right)))
            case "*", int(), int():
                _check_bits(left.bit_length() + right.bit_length())
            case "**", int(), int():
                _check_bits((left.bit_length() - 1) * max(0, right))
        return super().call_binop(context, operator, left, right)


def mark_growth(syntax: nodes.Template) -> nodes.Template:
    """Puts a check on each loop, `~` and width."""
    _Marker().visit(syntax)
    return syntax


class _Marker(NodeTransformer):
    def visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> nodes.Node:
        self.generic_visit(node)
        match node:
            case nodes.For(iter=nodes.Expr() as items):
                node.iter = _through("_turns", items)
            case nodes.Concat():
                return _through("_joined", node)
            case nodes.Filter(name=name) | nodes.Call(node=nodes.Getattr(attr=name)) if name in _PADDING:
                node.args = [_through("_width", argument) for argument in node.args]
                for keyword in node.kwargs:
                    keyword.value = _through("_width", keyword.value)
        return node


def _through(check: str, value: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(value, check, [], [], None, None, lineno=value.lineno)


# A filter that takes the context is not run ahead, when the template is compiled.
@jinja2.pass_context
def _turns(_: Context, items: Any) -> Any:
    items = items if isinstance(items, Sized) else list(items)
    _spend(len(items))
    return items


@jinja2.pass_context
def _width(_: Context, value: Any) -> Any:
    _check_size(value if isinstance(value, int) else 0)
    return value


@jinja2.pass_context
def _joined(_: Context, text: str) -> str:
    _check_size(len(text))
    return text


def _spend(steps: int) -> None:
    _steps_left.set(left := _steps_left.get() - steps)
    if left < 0:
        raise PastLimitError(f"its loops and calls take more than the limit of {limits.TEMPLATE_STEPS:,} steps")


def _check_size(characters: int) -> None:
    if characters > limits.CELL_CHARACTERS:
        raise PastLimitError(f"it makes a text longer than the limit of {limits.CELL_CHARACTERS:,} characters")


def _check_bits(bits: int) -> None:
    if bits > _NUMBER_BITS:
        raise PastLimitError(f"it makes a number longer than the limit of {limits.TEMPLATE_DIGITS:,} digits")
