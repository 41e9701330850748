"""Whether a text bears out what a model says of it."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cache
from typing import Any

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.answers.subschemas import subschemas
from prefixflow.pipeline.tasks.finding.numbers import numbers, numerals
from prefixflow.pipeline.tasks.finding.terms import terms

_SUPPORTED = 0.6
"""The share of a statement's own words, beyond the question's, that its source must have."""
_FRAMING = (
    "according answer based text document passage question mentioned mentions states stated provided says yes "
    "above find extract quote identify give many much briefly"
)
"""Words with which a model wraps an answer, and a prompt asks for one."""
_REFUSAL = re.compile(
    r"(\bnot|n't|\bno|\bcannot)\s+(\w+\s+){0,2}(mention|information|stated|specif|provided? in|say\b|found in|know\b)"
    r"|(^|: )\W*(unknown|n/a|not (given|provided|found|available))\W*$",
    re.IGNORECASE | re.MULTILINE,
)


@cache
def _framing() -> frozenset[str]:
    return frozenset(terms(_FRAMING))


def subject_of(question: str) -> set[str]:
    return set(terms(question)) - _framing()


def is_refusal(statement: str, source: str) -> bool:
    """Whether it says that the answer is not there, other than by quoting the source."""
    found = _REFUSAL.search(statement)
    return found is not None and found[0].casefold() not in source.casefold()


def bears_out(source: str, statement: str, given: str = "") -> bool:
    """Whether the source has all of the statement's numbers and most of its words, apart from those `given`."""
    if not re.search(r"\w", statement) or is_refusal(statement, source):
        return False
    known, said = numbers(source) | numbers(given), subject_of(statement)
    words = {word for word in said - subject_of(given) or said if not (word.isdecimal() or numbers(word) & known)}
    has_words = len(words.intersection(terms(source))) >= _SUPPORTED * len(words)
    return has_words and all(values & known for values in numerals(statement))


def supports_answer(passage: str, answer: str, decoding: Decoding, given: str) -> bool:
    """Whether the passage has the answer's values. One that was picked from a list need not be spelled there."""
    if decoding.labels:
        return True
    if decoding.json_schema is None:
        return bears_out(passage, answer, given)
    parts = list(subschemas(decoding.json_schema))
    listed = [value for part in parts for value in (True, False, part.get("const"), *part.get("enum", ()))]
    listed = [(type(value), value) for value in listed]
    values = [value for value in _values(json.loads(answer)) if value not in (None, "")]
    return bool(values) and all((type(value), value) in listed or _holds_value(passage, value) for value in values)


def _holds_value(passage: str, value: str | float) -> bool:
    return bears_out(passage, value) if isinstance(value, str) else abs(Decimal(str(value))) in numbers(passage)


def _values(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _values(inner)
    else:
        yield value
