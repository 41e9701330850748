"""A task's `when`: one Jinja expression, under the rules of any template."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from jinja2 import nodes

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.templates.template import Template

_IN_BRACES = re.compile(r"\s*\{\{(.*)\}\}\s*", re.DOTALL)


class Condition(Template):
    def __init__(self, source: str, place: str) -> None:
        expression = match[1] if (match := _IN_BRACES.fullmatch(source)) else source
        try:
            super().__init__(f"{{% if {expression} %}}true{{% endif %}}", place)
        except JobError as error:
            raise JobError(f'{error}. Write an expression such as: kind == "lease" and pages > 2') from None

    def holds(self, values: Mapping[str, Any]) -> bool:
        """Raises `RowError`."""
        return bool(self.render(values))

    def compared_with(self, name: str) -> Iterator[Any]:
        """The constants in `name == a`, `name != a` and `name in [a, b]`."""
        for test in self.syntax.find_all(nodes.Compare):
            with suppress(nodes.Impossible):
                operator, value = test.ops[0].op, test.ops[0].expr.as_const()
                if _is_name(test.expr, name) and operator in ("eq", "ne"):
                    yield value
                elif _is_name(test.expr, name) and operator in ("in", "notin") and isinstance(value, list | tuple):
                    yield from value

    def tests_alone(self, name: str) -> bool:
        """Whether it takes the variable itself for true or false."""
        tests = self.syntax.find_all((nodes.If, nodes.And, nodes.Or, nodes.Not))
        return any(_is_name(operand, name) for test in tests for operand in test.iter_child_nodes())


def _is_name(node: nodes.Node, name: str) -> bool:
    return isinstance(node, nodes.Name) and node.name == name
