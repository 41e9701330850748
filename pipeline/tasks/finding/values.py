"""Where a text has a value. Only spelling may differ: a value that is merely like one in the text is not found."""

import unicodedata
from collections.abc import Iterator
from functools import cached_property

import regex

from prefixflow.pipeline.tasks.finding.dates import Date, as_days, dates
from prefixflow.pipeline.tasks.finding.sums import Sum, as_sum, sums
from prefixflow.pipeline.tasks.finding.terms import UNSPACED, terms

Place = tuple[int, int]

_TOKEN = regex.compile(rf"(?V1)[{UNSPACED}\p{{Sc}}%+]|\d+(?:[.,]\d+)*|[[\p{{L}}\p{{M}}\xad]--[{UNSPACED}]]+")
_NEAR = 120
"""Characters around a value in which the words of its field's name count."""
_MOST_PLACES = 200
_LONGEST_GAP = 12
"""Characters that are no word, between two words of one value."""


class Finder:
    def __init__(self, text: str) -> None:
        self._text = text

    def find(self, value: str | float, about: str = "", passage: Place | None = None) -> Place | None:
        """Of several places: one in the `passage`, then the one with most of the words `about` it, then the first."""
        wanted = set(terms(about))

        def rank(place: Place) -> tuple[bool, int, int]:
            near = terms(self._text[max(0, place[0] - _NEAR) : place[1] + _NEAR // 2])
            return bool(passage and passage[0] <= place[0] < passage[1]), len(wanted.intersection(near)), -place[0]

        return max(sorted(set(self._places(value)))[:_MOST_PLACES], key=rank, default=None)

    def _places(self, value: str | float) -> Iterator[Place]:
        if isinstance(value, str) and (days := as_days(value)):
            yield from ((date.start, date.end) for date in self._dates if days & date.days)
        elif (wanted := as_sum(value)) and (found := [each[:2] for each in self._sums if each.states(wanted)]):
            yield from found
        elif isinstance(value, str) and not wanted:
            yield from self._spelled(value)
        elif isinstance(value, str) and value.isdecimal():  # It may be a part of a code, but not of another number.
            yield from (at for at in self._spelled(value) if not any(s.start <= at[0] < s.end for s in self._sums))

    def _spelled(self, value: str) -> Iterator[Place]:
        """Its letters and digits in order, from the start of a word to the end of one."""
        (letters, starts, ends), own = self._letters, _spelling(value)[0]
        at = letters.find(own) if own else -1
        while at >= 0:
            if at in starts and at + len(own) in ends:
                yield starts[at], ends[at + len(own)]
            at = letters.find(own, at + 1)

    @cached_property
    def _letters(self) -> tuple[str, dict[int, int], dict[int, int]]:
        return _spelling(self._text)

    @cached_property
    def _dates(self) -> list[Date]:
        return list(dates(self._text))

    @cached_property
    def _sums(self) -> list[Sum]:
        """A date's day is no number of its own, though its year is."""
        in_dates = {at for date in self._dates for at in range(date.start, date.end)}
        return [each for each in sums(self._text) if each.start not in in_dates or each.end - each.start == 4]


def _spelling(text: str) -> tuple[str, dict[int, int], dict[int, int]]:
    """Its words run together, without case, and by a place in that where a word starts or ends in the text."""
    parts, starts, ends, length, last = list[str](), {}, {}, 0, 0
    for token in _TOKEN.finditer(text):
        word = unicodedata.normalize("NFKC", token[0]).casefold().replace("\xad", "")
        # 12 beside 5 is not 125.
        is_apart = token.start() - last > _LONGEST_GAP and len(text[last : token.start()].strip()) > _LONGEST_GAP
        if parts and (is_apart or (word[:1].isdecimal() and parts[-1][-1:].isdecimal())):
            parts.append(" ")
            length += 1
        parts.append(word)
        starts[length], length, last = token.start(), length + len(word), token.end()
        ends[length] = last
    return "".join(parts), starts, ends
