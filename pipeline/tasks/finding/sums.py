"""The numbers and sums of money in a text, each with its place."""

from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

import regex

from prefixflow.pipeline.tasks.finding.numbers import NUMBER_WORDS, SCALES, numbers, numerals

_UNITS = {
    **dict.fromkeys(("$", "us$", "usd", "cad", "aud", "dollar", "dollars"), "$"),
    **dict.fromkeys(("€", "eur", "euro", "euros"), "€"),
    **dict.fromkeys(("£", "gbp", "pound", "pounds"), "£"),
    **dict.fromkeys(("¥", "jpy", "cny", "yen", "yuan", "元", "円"), "¥"),
    **dict.fromkeys(("₹", "inr", "rupees"), "₹"),
    **dict.fromkeys(("chf", "francs"), "chf"),
    **dict.fromkeys(("%", "percent", "per cent"), "%"),
}
_SCALES = SCALES | {"k": 10**3, "m": 10**6, "mn": 10**6, "mio": 10**6, "bn": 10**9, "万": 10**4, "亿": 10**8}
_SUM = regex.compile(
    r"""(?<![\p{Latin}\d]|\d[.,:/]|\d{4}-|\p{Latin}-\d+-|\p{Latin}-)(?P<minus>[-\u2212])?(?:(?P<unit>\L<before>)\s?)?(?P<minus>[-\u2212])?
    (?:(?P<digits>\d{1,3}(?:[\ \xa0\u202f'\u2019]\d{3})+(?:[.,]\d+)?(?!\d)|\d+(?:[.,]\d+)*+)
    (?:\s?(?P<scale>\L<scales>))?
    |(?P<words>\L<words>(?:(?:[\s-]+and)?[\s-]+\L<words>)*))
    (?:\s?(?P<unit>\L<units>))?(?![\p{Latin}\d]|[:/]\d)""",
    regex.IGNORECASE | regex.VERBOSE,
    before=[unit for unit in _UNITS if len(unit) <= 3 and unit != "%"],
    units=list(_UNITS),
    scales=list(_SCALES),
    words=[*NUMBER_WORDS, *SCALES],
)
_DECIMAL_MARKS = {mark: regex.compile(rf"(?<![\d.,])[\d.,]*\d[{mark}]\d\d?(?![.,]?\d)") for mark in ".,"}


class Sum(NamedTuple):
    start: int
    end: int
    values: set[Decimal]
    """What it may mean: `1.500` is also fifteen hundred."""
    unit: str | None = None

    def states(self, other: "Sum") -> bool:
        return not self.values.isdisjoint(other.values) and (not self.unit or other.unit in (None, self.unit))


def sums(text: str) -> Iterator[Sum]:
    """Not the numbers inside a code or a time, such as `AB-12` or `10:30`."""
    shown = {mark for mark, pattern in _DECIMAL_MARKS.items() if pattern.search(text)}
    for found in _SUM.finditer(text):
        (start, end), digits, scale = found.span(), found["digits"] or "", (found["scale"] or "").casefold()
        unit = _UNITS.get((found["unit"] or "").casefold())
        if " " in digits and (not unit or "." in digits):  # They may be a table's cells.
            for part in regex.compile(r"\S+").finditer(text, *found.span("digits")):
                yield Sum(*part.span(), _values(part[0], shown))
            if "." in digits:
                continue
        values = _values(digits, shown) if digits else {max(numbers(found["words"]), default=Decimal(0))}
        scaled = {value * _SCALES.get(scale, 1) for value in values}
        values = scaled | values if scale in ("m", "k") and not unit else scaled  # It may be meters.
        values |= {value / 100 for value in values} if unit == "%" else set()
        if found["minus"] or (text[start - 1 : start], text[end : end + 1]) == ("(", ")"):  # As accountants write it.
            values |= {-value for value in values}
        yield Sum(start, end, values, unit)


def _values(digits: str, shown: set[str]) -> set[Decimal]:
    """`shown` has the decimal marks that the text's other numbers use."""
    readings = numerals(regex.sub(r"[^\d.,]", "", digits))
    values = readings[0] if len(readings) == 1 else set()
    if len(values) > 1 and (digits[0] == "0" or ("." in digits and shown == {"."})):
        return {min(values)}
    return {max(values)} if len(values) > 1 and "," in digits and "," not in shown else values


def as_sum(value: str | float) -> Sum | None:
    """None unless the whole value is one."""
    if not isinstance(value, str):
        return Sum(0, 0, {Decimal(str(value))})
    if regex.match(r"0\d", value := value.strip()):  # A code, whose zeros count.
        return None
    found = next((each for each in sums(value) if (each.start, each.end) == (0, len(value))), None)
    if found and found.unit == "%":
        found = found._replace(values={max(found.values, key=abs, default=Decimal(0))})
    is_negative = found and regex.search(r"[-\u2212]\D{0,4}\d", value)
    return found._replace(values={-abs(each) for each in found.values}) if found and is_negative else found
