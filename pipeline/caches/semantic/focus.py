"""The parts in which two texts differ. What they have in common would drown those, for embedder and verifier alike."""

import re

from more_itertools import ilen, longest_common_prefix

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\s*\n\s*")
_CONTEXT_WORDS = 8


def differing_parts(first: str, second: str) -> tuple[str, str]:
    """Without the sentences that both have, and with only a few words of a common beginning and end."""
    sentences, others = (_SENTENCE_END.split(text.strip()) for text in (first, second))
    one = " ".join(sentence for sentence in sentences if sentence not in others).split()
    other = " ".join(sentence for sentence in others if sentence not in sentences).split()
    start = _spare_words(one, other)
    one, other = one[start:], other[start:]
    end = _spare_words(one[::-1], other[::-1])
    return " ".join(one[: len(one) - end]), " ".join(other[: len(other) - end])


def _spare_words(one: list[str], other: list[str]) -> int:
    return max(0, ilen(longest_common_prefix([one, other])) - _CONTEXT_WORDS)
