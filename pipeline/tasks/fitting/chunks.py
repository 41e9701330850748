"""Cuts a text into even chunks within a token budget, at natural breaks.

Each cut looks only at the text just ahead, so the time is linear.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import regex

from prefixflow.pipeline.prompts.tokenizer import Tokenizer

_STOP = regex.compile(r"(?V1)[.!?]\p{Sentence_Break=Close}*(?=\s)|[\p{Sentence_Break=STerm}--[!?]]+[\p{Pe}\p{Pf}]*")
"""The stops of every script, as Unicode lists them. Those of ASCII also stand inside numbers and addresses."""
SENTENCE_END = regex.compile(rf"{_STOP.pattern}|(?<![^\n]{{60}}[\p{{L}},])[\n\u2028\u2029]+|\n\n+")
"""A long line that ends in a letter or a comma was only wrapped, as a PDF's are."""
_WORD_END = regex.compile(r"(?V1)\S(?=\s)|[\p{Terminal_Punctuation}--\p{ASCII}]")
_BREAKS = (regex.compile(r"\n\s*\n"), SENTENCE_END, regex.compile(r"\n"), _WORD_END, regex.compile(r"\X"))
"""From the best to the worst. A cut falls where a match ends, so a space stays with the word that follows it."""
_FILL = 0.9
"""The share of the budget that chunks aim at, at most, so that ending each at a break leaves no remnant."""
_EVENED = 3
"""So many last chunks share what is left. The others stay as they are if the text grows, and keep stored notes."""
_LEEWAY = 0.25
"""How far a cut may stray from its aim for a better break, as a share of the chunk."""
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
            rest, size = len(text) - start, _FILL * (end - start)
            size = rest / math.ceil(rest / size) if rest < _EVENED * size else size
            earliest, latest = (start + int(size * (1 + side * _LEEWAY)) for side in (-1, 1))
            end = _nearest_break(text, start, start + int(size), Span(max(covered, earliest), min(end, latest + 1)))
            end = _shrink(tokenizer, text, Span(start, end), budget, keep_start=True).end
        if end <= covered:  # The overlap left no room to get further.
            start = covered
            continue
        yield Span(start, end)
        covered = end
        start = _overlap_start(tokenizer, text, Span(start, end), min(overlap, budget // 2))


def sentences(text: str, span: Span) -> list[Span]:
    ends = sorted({*span, *(found.end() for found in SENTENCE_END.finditer(text, *span))})
    return [Span(*pair) for pair in pairwise(ends)]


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


def _nearest_break(text: str, start: int, aim: int, within: Span) -> int:
    """The search begins at the chunk's `start`, since what reads as one character cannot be told from inside it."""
    for pattern in _BREAKS:
        ends = [found.end() for found in pattern.finditer(text, start, within.end + 1)]
        if ends := [end for end in ends if within.start < end <= within.end]:
            return min(ends, key=lambda end: abs(end - aim))
    return within.end


def _overlap_start(tokenizer: Tokenizer, text: str, chunk: Span, overlap: int) -> int:
    """The first break in the chunk's last `overlap` tokens."""
    if not overlap:
        return chunk.end
    earliest = chunk.start + max(1, tail_start(tokenizer, chunk.of(text), overlap))
    return _nearest_break(text, chunk.start, earliest, Span(earliest - 1, max(earliest, chunk.end - 1)))
