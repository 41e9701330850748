"""The dates in a text."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import regex

from prefixflow.pipeline.tasks.finding.numbers import MONTHS

_DAY = r"(?P<day>\d{1,2})(?:st|nd|rd|th|er|\.?[º°]|\.)?"
_MONTH, _YEAR = r"(?P<month>\p{L}{3,12})\.?", r"(?P<year>\d{4})"
_FORMS = (
    r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d{1,2})(?P=mark)(?P<day>\d{1,2})",
    r"(?P<year>\d{4})\s*[年년]\s*(?P<month>\d{1,2})\s*[月월]\s*(?P<day>\d{1,2})\s*[日일]",
    r"(?P<first>\d{1,2})(?P<mark>[-/.]) ?(?P<second>\d{1,2})(?P=mark) ?(?P<year>\d{4}|\d\d)",
    rf"{_DAY}[\s-]*(?:(?:day\s+)?(?:of|de)\s+)?{_MONTH}[\s,-]+(?:de\s+)?{_YEAR}",
    r"(?P<day>\d{1,2})-(?P<month>\p{L}{3})-(?P<year>\d\d)",
    rf"\b{_MONTH}\s+(?:the\s+)?{_DAY}[\s,]+{_YEAR}",
)
_DATE = regex.compile(rf"(?i)(?<!\d|\d[/.]|(?<!\d{{4}})(?<=\d)-)(?:{'|'.join(_FORMS)})(?!\d|[/.]\d)")
_MIDNIGHT = regex.compile(r"[T ]00:00(:00(\.0+)?)?(Z|\+00:?00)?$")
_LANGUAGES = ["en", "de", "fr", "es", "it", "pt", "nl", "pl", "sv", "da", "ru", "tr"]

Day = tuple[int, int, int]


class Date(NamedTuple):
    start: int
    end: int
    days: set[Day]
    """What it may mean, as year, month and day."""


def dates(text: str) -> Iterator[Date]:
    """`03/04/2025` means two days, unless the text's other dates show which number is the month."""
    found = list(_DATE.finditer(text))
    pairs = [(int(each["first"]), int(each["second"])) for each in found if each["first"]]
    day_first, month_first = any(a > 12 >= b for a, b in pairs), any(b > 12 >= a for a, b in pairs)
    for each in found:
        if each["first"]:
            a, b = int(each["first"]), int(each["second"])
            readings = [(b, a)] * (day_first or not month_first or each["mark"] == ".")
            readings += [(a, b)] * (b > 12 or (each["mark"] != "." and (month_first or not day_first)))
        else:
            readings = [(_month(each["month"].casefold()), int(each["day"]))]
        year = int(each["year"])
        years = [year] if len(each["year"]) == 4 else [1900 + year, 2000 + year]
        if days := {(y, month, day) for y in years for month, day in readings if 0 < month <= 12 and 0 < day <= 31}:
            yield Date(*each.span(), days)


def as_days(value: str) -> set[Day]:
    """Empty unless the whole value is a date."""
    value = _MIDNIGHT.sub("", value.strip().rstrip("."))
    return next((date.days for date in dates(value) if (date.start, date.end) == (0, len(value))), set())


def with_iso_dates(text: str) -> str:
    """A small model copies a date, and so would begin the year of `YYYY-MM-DD` with the day."""
    for start, end, days in reversed(list(dates(text))):
        if len(days) == 1:
            text = text[:start] + "{:04}-{:02}-{:02}".format(*days.pop()) + text[end:]
    return text


@lru_cache(maxsize=4096)
def _month(name: str) -> int:
    """0 if it is none."""
    if name.isdecimal():
        return int(name)
    if english := [number for number, month in enumerate(MONTHS.split(), 1) if month.startswith(name)]:
        return english[0]
    import dateparser  # It takes a second, and English does without.

    settings = {"PARSERS": ["absolute-time"], "STRICT_PARSING": True}
    found = dateparser.parse(f"28 {name} 2001", languages=_LANGUAGES, settings=settings)
    return int(found.month) if found else 0
