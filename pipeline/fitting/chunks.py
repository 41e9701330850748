"""Cuts a text to a token budget, at the largest natural break that wastes little.

Each cut looks only at the text just ahead, so the time is linear, and a text that grows at its end keeps its chunks.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from prefixflow.pipeline.prompts.tokenizer import Tokenizer

SENTENCE_END = re.compile(r"""[.!?]["'\u201d\u2019)\]]*(?=\s)|[\u3002\uff01\uff1f][\u300d\u201d]*|\n+""")
_BREAKS = (re.compile(r"\n\s*\n"), SENTENCE_END, re.compile(r"\S(?=\s)|[\u3001\uff0c]"))
"""From the best to the worst. A cut falls where a match ends, so a space stays with the word that follows it."""
_JOINED = re.compile("(?<=\u200d)|[\u200d\ufe0f\u0300-\u036f\u3099\u309a\U0001f3fb-\U0001f3ff]")
"""Matches inside what a reader sees as one character."""
_CHARACTERS_A_TOKEN = 6


class Span(NamedTuple):
    start: int
    end: int

    def of(self, text: str) -> str:
        return text[self.start : self.end]


def split(tokenizer: Tokenizer, text: str, budget: int, overlap: int = 0) -> Iterator[Span]:
    """Spans of at most `budget` tokens that cover the text. Each starts and ends after the one before."""
    start = covered = 0
    while covered < len(text):
        end = head_end(tokenizer, text, budget, start)
        if end < len(text):
            end = _last_break(text, max(covered, (start + end) // 2), end)
            end = _shrink(tokenizer, text, Span(start, end), budget, keep_start=True).end
        if end <= covered:  # The overlap left no room to get further.
            start = covered
            continue
        yield Span(start, end)
        covered = end
        start = _overlap_start(tokenizer, text, Span(start, end), min(overlap, budget // 2))


def head_end(tokenizer: Tokenizer, text: str, budget: int, start: int = 0) -> int:
    """Where the first `budget` tokens from `start` end. At least one character is taken."""
    reach = budget * _CHARACTERS_A_TOKEN
    while len(starts := tokenizer.token_starts(text[start : start + reach])) <= budget and start + reach < len(text):
        reach *= 2
    end = start + starts[budget] if len(starts) > budget else len(text)
    return _shrink(tokenizer, text, Span(start, max(end, start + 1)), budget, keep_start=True).end


def tail_start(tokenizer: Tokenizer, text: str, budget: int) -> int:
    """Where the last `budget` tokens start."""
    reach = budget * _CHARACTERS_A_TOKEN
    while len(starts := tokenizer.token_starts(text[-reach:])) <= budget and reach < len(text):
        reach *= 2
    start = max(0, len(text) - reach) + (starts[-budget] if len(starts) > budget else 0)
    return _shrink(tokenizer, text, Span(start, len(text)), budget, keep_start=False).start


def _shrink(tokenizer: Tokenizer, text: str, span: Span, budget: int, keep_start: bool) -> Span:
    """Count a span as the prompt will have it, and take characters off one end until it fits."""
    while (length := span.end - span.start) > 1:
        excess = tokenizer.count(tokenizer.escape(span.of(text))) - budget
        if excess <= 0:
            break
        length = max(1, length - max(1, length * excess // (budget + excess)))
        span = Span(span.start, span.start + length) if keep_start else Span(span.end - length, span.end)
    return span


def _last_break(text: str, earliest: int, latest: int) -> int:
    for pattern in _BREAKS:
        ends = [found.end() for found in pattern.finditer(text, earliest, latest + 1) if found.end() <= latest]
        if ends:
            return ends[-1]
    return next((end for end in range(latest, earliest, -1) if not _JOINED.match(text, end)), latest)


def _overlap_start(tokenizer: Tokenizer, text: str, chunk: Span, overlap: int) -> int:
    """The first break in the chunk's last `overlap` tokens."""
    if not overlap:
        return chunk.end
    earliest = chunk.start + max(1, tail_start(tokenizer, chunk.of(text), overlap))
    for pattern in _BREAKS:
        if (found := pattern.search(text, earliest, chunk.end)) and found.end() < chunk.end:
            return found.end()
    return next((start for start in range(earliest, chunk.end) if not _JOINED.match(text, start)), chunk.end)
