"""Encodes many prompts while tokenizing the text that they share once.

Sorted, each prompt shares most with the one before it. It takes that one's tokens up to a word boundary, and only the
rest goes to the tokenizer. Each cut is checked: the rest is encoded behind a little of the text before it, which must
keep the tokens that it has alone. A prompt with a cut that fails the check is encoded whole.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from operator import methodcaller
from typing import AnyStr

from more_itertools import chunked, constrained_batches

from prefixflow.pipeline.prompts.tokenizer import WORD_END, Tokenizer
from prefixflow.pipeline.records import TOKEN_BYTES, Packed, packed

_LAST_WORD_END = re.compile(f".*{WORD_END}", re.DOTALL)
_CONTEXT = 24
"""Characters before a cut that its check sees."""
_LEAST_SHARED = 128
"""Characters below which a cut costs more than it saves."""
_SHORT = 3 * _LEAST_SHARED
"""Texts that are all shorter are encoded whole."""
_LEAST_GAIN = 64
"""A cut this near behind another gives way to it."""
_LONGEST_ENDING, _FEW = 128, 16
"""In characters. For so few texts, an ending is not worth its check."""
_CHARACTERS_AT_ONCE = 1 << 19
"""Encoding takes a hundred times a text's memory."""


def shared_length(first: AnyStr, second: AnyStr) -> int:
    """The length of the common beginning, by bisection, so that the comparing is done in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if second.startswith(first[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def common_beginning(texts: Sequence[AnyStr]) -> AnyStr:
    beginning = texts[0]
    for text in texts:
        if not text.startswith(beginning):
            beginning = beginning[: shared_length(beginning, text)]
    return beginning


def shared_tokens(first: Packed, second: Packed) -> int:
    return shared_length(first, second) // TOKEN_BYTES


def last_word_end(text: str, before: int) -> int:
    """The last place before `before` where a word ends, or 0."""
    found = _LAST_WORD_END.match(text, 0, before)
    return found.end() if found else 0


def encode_shared(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Packed]:
    """What `tokenizer.encode` gives for each text."""
    if len(texts) > 1 and (encoded := _behind_one_start(tokenizer, texts)):
        return encoded
    return _before_one_ending(tokenizer, texts)


def _behind_one_start(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Packed] | None:
    """What all of them begin with is cut off first, so that it is neither sorted nor compared."""
    first = common_beginning(texts)
    if (cut := last_word_end(first, len(first))) < _LEAST_SHARED:
        return None
    near = max([cut - _CONTEXT, *(start for start, _ in tokenizer.controls(first, cut - _CONTEXT, cut))])
    start, context = _encoded_once(tokenizer, first[:cut]), _encoded_once(tokenizer, first[near:cut])
    rests = _before_one_ending(tokenizer, [text[near:] for text in texts])
    if not all(rest.startswith(context) for rest in rests):
        return None
    encoded = [start + rest[len(context) :] for rest in rests]
    return encoded if encoded[-1] == _whole(tokenizer, texts[-1]) else None


def _before_one_ending(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Packed]:
    """What all of them have behind a last control token, such as the opening of the answer's turn, is encoded once."""
    last = texts[-1] if len(texts) > _FEW else ""
    for start, end in tokenizer.controls(last, len(last) - _LONGEST_ENDING, len(last)):
        if end < len(last) and all(map(methodcaller("endswith", last[start:]), texts)):
            control, ending = (_encoded_once(tokenizer, last[start:stop]) for stop in (end, len(last)))
            heads = _encode_distinct(tokenizer, [text[: end - len(last)] for text in texts])
            encoded = [head + ending[len(control) :] for head in heads if head.endswith(control)]
            if len(encoded) == len(texts) and encoded[-1] == _whole(tokenizer, last):
                return encoded
            break
    return _encode_distinct(tokenizer, texts)


@lru_cache(maxsize=8)
def _encoded_once(tokenizer: Tokenizer, text: str) -> Packed:
    """Batch after batch has the same start and ending."""
    return _whole(tokenizer, text)


def _whole(tokenizer: Tokenizer, text: str) -> Packed:
    return packed(tokenizer.encode(text))


def _encode_distinct(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Packed]:
    if max(map(len, texts), default=0) < _SHORT:
        groups = chunked(texts, _CHARACTERS_AT_ONCE // _SHORT)
        return [packed(tokens) for group in groups for tokens in tokenizer.encode_many(group)]
    # Sorting and comparing a long text is faster than hashing it.
    distinct: list[str] = []
    places = [0] * len(texts)
    for index in sorted(range(len(texts)), key=texts.__getitem__):
        if not distinct or distinct[-1] != texts[index]:
            distinct.append(texts[index])
        places[index] = len(distinct) - 1
    encoded = _encode_sorted(tokenizer, distinct)
    # The checks are local. A tokenizer that looks further than they do shows here, and then nothing is cut.
    if distinct and encoded[-1] != _whole(tokenizer, distinct[-1]):
        encoded = [_whole(tokenizer, text) for text in distinct]
    return [encoded[place] for place in places]


def _encode_sorted(tokenizer: Tokenizer, texts: list[str]) -> list[Packed]:
    spans = _own_spans(texts)
    pieces = [
        (text[max(0, start - _CONTEXT) : start], text[start:end])
        for text, own in zip(texts, spans, strict=True)
        for start, end in own
    ]
    groups = constrained_batches(pieces, _CHARACTERS_AT_ONCE, get_len=lambda piece: len(piece[1]), strict=False)
    encoded = (tokens for group in groups for tokens in _encode_pieces(tokenizer, group))
    results = []
    path: list[tuple[int, Packed | None]] = []
    for text, own in zip(texts, spans, strict=True):
        while path and path[-1][0] >= own[0][0]:
            path.pop()
        path += [(start, next(encoded)) for start, _ in own]
        parts = [tokens for _, tokens in path if tokens is not None]
        results.append(b"".join(parts) if len(parts) == len(path) else _whole(tokenizer, text))
    return results


def _own_spans(texts: list[str]) -> list[list[tuple[int, int]]]:
    """For each text, the part that it does not take from the one before, cut wherever a later text branches off."""
    spans = []
    later_cuts: list[int] = []
    for text, cut in zip(reversed(texts), reversed(_cuts(texts)), strict=True):
        points = {cut, len(text)}
        while later_cuts and later_cuts[-1] >= cut:
            points.add(later_cuts.pop())
        later_cuts.append(cut)
        spans.append(list(pairwise(sorted(points))) or [(0, 0)])
    return spans[::-1]


def _cuts(texts: list[str]) -> list[int]:
    """How much each text takes from the one before."""
    shared = [shared_length(*pair) for pair in pairwise(["", *texts])]
    taken, last = {}, 0
    for length in sorted(set(shared)):
        taken[length] = last = length if length >= max(_LEAST_SHARED, last + _LEAST_GAIN) else last
    ends = [last_word_end(text, taken[length]) for text, length in zip(texts, shared, strict=True)]
    return [end if end >= _LEAST_SHARED else 0 for end in ends]


def _encode_pieces(tokenizer: Tokenizer, pieces: Sequence[tuple[str, str]]) -> list[Packed | None]:
    """The tokens of each piece behind its context, or None if the two do not part cleanly."""
    contexts = list({context for context, _ in pieces})
    alone = dict(zip(contexts, tokenizer.encode_many(contexts), strict=True))
    results: list[Packed | None] = []
    for (context, _), tokens in zip(pieces, tokenizer.encode_many([a + b for a, b in pieces]), strict=True):
        before = alone[context]
        results.append(packed(tokens[len(before) :]) if tokens[: len(before)] == before else None)
    return results
