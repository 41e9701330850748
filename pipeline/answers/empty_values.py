"""The places where one token would leave a value empty or null.

A model that has written `[` may mean to fill the list with what the grammar forbids, such as a word without quotes. Of
the unlikely tokens that are then left, `]` is often the likeliest. So a mask never offers such a token. Nor does it
offer a line break there, after which a model expects to write many entries.
"""

import re
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask

from prefixflow.engine.decoding.decoder import Masks

TAIL_BYTES = 48
"""So much of a text's end shows such a place."""
_BEGUN = re.compile(rb'(\[\s*)\Z|(\{\s*)\Z|((?:^|[\[:,])\s*")\Z|((?:^|[:,])\s*\s)\Z')
_LAST_BYTES = b'[{" \n\t'
_ENDINGS = [
    re.compile(rb"\s*\]|\n"),
    re.compile(rb"\s*\}|\n"),
    re.compile(rb'"'),
    re.compile(rb'(n|nu|nul|null)\Z|""'),
]
"""For each group of `_BEGUN`, how the tokens start that make an empty value of it."""
_ANY_ENDING = re.compile(b"|".join(ending.pattern for ending in _ENDINGS))


class Emptying(NamedTuple):
    tokens: list[int]
    others: Masks
    """One row."""


class EmptyValues:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._emptying = lru_cache(self._find)
        self._free_text = tokenizer.tokenize_bytes(b"~")[-1:]

    def after(self, tail: bytes, matcher: LLMatcher) -> Emptying | None:
        """None where no value has just begun, and inside a free string, where the grammar takes what comes."""
        if tail[-1:] not in _LAST_BYTES or matcher.validate_tokens(self._free_text):
            return None
        if not (begun := _BEGUN.search(tail)) or not begun.lastindex:
            return None
        emptying, shortest = self._emptying(begun.lastindex - 1)
        return emptying if any(matcher.validate_tokens([token]) for token in shortest) else None

    def _find(self, kind: int) -> tuple[Emptying, list[int]]:
        """With the few of its tokens that tell whether a grammar allows any."""
        tokens = {token: spelling for token, spelling in self._candidates.items() if _ENDINGS[kind].match(spelling)}
        others = allocate_token_bitmask(1, self._tokenizer.vocab_size)[0]
        for token in tokens:
            others.view(np.uint32)[token // 32] ^= 1 << token % 32
        shortest = [token for token, text in tokens.items() if text in (b"]", b"}", b'"', b"n", b'""', b"\n")]
        return Emptying(list(tokens), others), shortest

    @cached_property
    def _candidates(self) -> dict[int, bytes]:
        spellings = (self._tokenizer.decode_bytes([token]) for token in range(self._tokenizer.vocab_size))
        return {token: spelling for token, spelling in enumerate(spellings) if _ANY_ENDING.match(spelling)}
