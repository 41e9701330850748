"""Columns of a format that has only text, where `3` may mean a number and `false` a boolean."""

import operator
import re
from collections.abc import Callable, Collection
from decimal import Decimal
from functools import partialmethod
from typing import Any, NoReturn

import pyarrow as pa

_MARK = b"prefixflow.untyped"
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?")


def untyped_field(name: str) -> "pa.Field[Any]":
    return pa.field(name, pa.large_string(), metadata={_MARK: b"1"})


def is_untyped(field: "pa.Field[Any]") -> bool:
    return _MARK in (field.metadata or {})


def as_untyped(cells: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return cells | {name: Untyped(cells[name]) for name in names if cells.get(name) is not None} if names else cells


class Untyped(str):
    """Such a cell in a template. It prints as typed, and is tested as the number or boolean that it spells."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __bool__(self) -> bool:
        return self not in ("", "[]") and _meaning(self) != 0

    def __eq__(self, other: object) -> bool:
        return _meaning(self) == _meaning(str(other)) if isinstance(other, int | float) else str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: object) -> str:
        if isinstance(other, str) and not (isinstance(other, Untyped) and None not in map(_meaning, (self, other))):
            return str.__add__(self, other)
        self._refuse(other)

    def _refuse(self, *others: object) -> NoReturn:
        raise TypeError(f"the cell {self[:40]!r} is text; to calculate with it, add '| int' or '| float'")

    __mul__ = __rmul__ = __sub__ = __rsub__ = __truediv__ = __rtruediv__ = __floordiv__ = __round__ = _refuse

    def _compare(self, order: Callable[[Any, Any], bool], other: object) -> bool:
        pair = _meaning(self), _meaning(str(other))
        if isinstance(other, int | float | Untyped) and None not in pair:
            return order(*pair)
        if isinstance(other, int | float):
            raise TypeError(f"the cell {self[:40]!r} is not a number")
        return order(str(self), str(other))

    __lt__ = partialmethod(_compare, operator.lt)
    __le__ = partialmethod(_compare, operator.le)
    __gt__ = partialmethod(_compare, operator.gt)
    __ge__ = partialmethod(_compare, operator.ge)


def _meaning(text: str) -> Decimal | int | None:
    text = text.strip().lower()
    return Decimal(text) if _NUMBER.fullmatch(text) else {"true": 1, "false": 0}.get(text)
