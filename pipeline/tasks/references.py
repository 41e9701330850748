"""Other tasks' result columns, as the variables of a template."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from prefixflow.pipeline.errors import JobError, suggestion
from prefixflow.pipeline.templates.condition import Condition
from prefixflow.pipeline.templates.template import Template
from prefixflow.pipeline.templates.untyped import Untyped


class Reference(NamedTuple):
    task: str
    column: str
    type: pa.DataType
    labels: tuple[str, ...] = ()
    """If the column holds a label, each that it can be."""

    @property
    def stand_in(self) -> Any:
        """A value for estimates, until there is an answer."""
        return self.labels[0] if self.labels else _blank(self.type)


References = Mapping[str, Reference]
"""By the name of the variable."""


def check_uses(template: Template, references: References) -> None:
    """Raises `JobError` for a use of an answer that no row could satisfy."""
    for variable, reference in references.items():
        if isinstance(reference.type, pa.StructType):
            known = [field.name for field in reference.type]
            for field in sorted(template.fields_of(variable) - set(known)):
                fault = f"task '{reference.task}' has no field '{field}'"
                raise JobError(f"{template.place}: {fault}.{suggestion(field, known)}")
        if isinstance(template, Condition) and reference.labels:
            _check_tests(template, variable, reference)
        elif isinstance(template, Condition) and isinstance(reference.type, pa.StructType | pa.ListType):
            _check_whole(template, variable, reference)


def _check_tests(condition: Condition, variable: str, reference: Reference) -> None:
    labels = list(map(Untyped, reference.labels))
    for value in condition.compared_with(variable):
        if value is not None and value not in labels:
            fault = f"{value!r} is not one of the labels of task '{reference.task}'"
            raise JobError(f"{condition.place}: {fault}.{suggestion(str(value), labels)}")
    if condition.tests_alone(variable) and all(labels):
        raise JobError(
            f"{condition.place}: every label of task '{reference.task}' counts as true. "
            f'Write {variable} == "{labels[0]}", or {variable} is not none.'
        )


def _check_whole(condition: Condition, variable: str, reference: Reference) -> None:
    for value in condition.compared_with(variable):
        if isinstance(value, str | int | float):
            if isinstance(kind := reference.type, pa.StructType):
                advice = f"Test one of its fields: {', '.join(field.name for field in kind)}"
            elif isinstance(kind, pa.ListType) and isinstance(kind.value_type, pa.StructType):
                advice = f"Test a field of its entries, as in: {value!r} in {variable} | map(attribute='answer')"
            else:
                advice = f"Write: {value!r} in {variable}"
            fault = f"task '{reference.task}' gives several values, so it never equals {value!r}"
            raise JobError(f"{condition.place}: {fault}. {advice}")


def _blank(kind: pa.DataType) -> Any:
    if isinstance(kind, pa.StructType):
        return {field.name: _blank(field.type) for field in kind}
    if isinstance(kind, pa.ListType):
        return [_blank(kind.value_type)]
    return "" if kind in (pa.string(), pa.large_string()) else 1
