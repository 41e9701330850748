"""Lists that a cell spells as text, since CSV and sheets have no other way. Jinja would go over the characters."""

import ast
import json
from contextlib import suppress
from typing import Any

from jinja2 import nodes

from prefixflow.pipeline.templates.untyped import Untyped

FILTER = "_spelled"
_NEED_ITEMS = {"join", "map", "select", "reject", "selectattr", "rejectattr", "sort", "unique", "groupby", "batch"}
_NEED_ITEMS |= {"slice", "sum", "min", "max", "items", "dictsort"}
_TAKE_TEXT_TOO = {"length", "count", "first", "last", "list", "reverse", "random"}


def mark_uses(syntax: nodes.Template) -> nodes.Template:
    """Puts `FILTER` behind each value that the template takes apart, with the value's name and the `use`."""
    called = {id(call.node) for call in syntax.find_all(nodes.Call)}
    for node in list(syntax.find_all(nodes.Node)):
        match node:
            case nodes.For(iter=nodes.Expr() as value):
                node.iter = _marked(value, "items")
            case nodes.Filter(node=nodes.Expr() as value) if node.name in _NEED_ITEMS | _TAKE_TEXT_TOO:
                node.node = _marked(value, "items" if node.name in _NEED_ITEMS else "list")
            case nodes.Operand(op="in" | "notin"):
                node.expr = _marked(node.expr, "list")
            case nodes.Getattr() if id(node) not in called or not hasattr(str, node.attr):
                node.node = _marked(node.node, "lookup")
            case nodes.Getitem() if not isinstance(node.arg, nodes.Slice):
                node.node = _marked(node.node, "lookup")
    return syntax


def spelled(text: str, name: str, use: str) -> Any:
    """What `text` spells. A use that suits text as well gets the text, unless the cell's format has only text."""
    if use != "items" and not isinstance(text, Untyped):
        return text
    bare = text.strip()
    if bare.startswith("[" if use == "list" else ("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(bare)
        # As pandas saves a list. NumPy's ['a' 'b'] is not ['ab']. Python's parser runs "out of memory" on deep text.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if repr(value := ast.literal_eval(bare)).replace(" ", "") == bare.replace(" ", ""):
                return value
    if use == "items" and bare:
        raise TypeError(f"'{name}' is text, not a list; write the cell as JSON, or split it, as in {name}.split(',')")
    return "" if use == "items" else text


def _marked(value: nodes.Expr, use: str) -> nodes.Expr:
    if isinstance(value, nodes.Getitem) and isinstance(value.arg, nodes.Slice) and use == "items":
        value.node = _marked(value.node, use)
    elif isinstance(value, nodes.Name | nodes.Getattr | nodes.Getitem | nodes.Or | nodes.CondExpr | nodes.Filter):
        name = value.name if isinstance(value, nodes.Name) else getattr(value, "attr", "value")
        return nodes.Filter(value, FILTER, [nodes.Const(name), nodes.Const(use)], [], None, None, lineno=value.lineno)
    return value
