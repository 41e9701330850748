"""Measures requests against the window, and remembers what it has counted, split and indexed."""

import hashlib
import sys
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache

from cachetools import LRUCache, cachedmethod

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.answers.thoughts import ThoughtFitter
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.prompts.chat import ChatFormat
from prefixflow.pipeline.tasks.fitting.chunks import Span, split
from prefixflow.pipeline.tasks.fitting.rankers import Scorer, index_chunks
from prefixflow.pipeline.tasks.prompt import Prompt

JOIN_TOKENS = 4
"""Kept free for the two ends of a text that is counted alone, which can tokenize differently inside a prompt."""
_LEAST_ROOM = 16
_REMEMBERED = 100_000
"""Counts, and chunks."""

Claim = tuple[bytes, int]
"""A document's key, and the room that one request has for it."""


def key_of(*texts: str) -> bytes:
    """Names texts in a cache without keeping them in memory."""
    return hashlib.sha256("\0".join(texts).encode()).digest()


class Window:
    def __init__(self, chat: ChatFormat, size: int | None, survey: Callable[["Window"], Iterable[Claim]]) -> None:
        """`survey` goes through the whole input. It is called once, and only if a document may have to be cut."""
        self.chat = chat
        self.size = size or sys.maxsize
        self.thoughts = ThoughtFitter(chat, self.size)
        self._survey = survey
        self._counts: LRUCache[bytes, int] = LRUCache(_REMEMBERED)
        self._chunks: LRUCache[object, list[Span]] = LRUCache(_REMEMBERED, lambda spans: min(len(spans), _REMEMBERED))
        self._scorers: LRUCache[object, tuple[int, Scorer]] = LRUCache(_REMEMBERED, lambda s: min(s[0], _REMEMBERED))
        self.label_tokens = lru_cache(maxsize=256)(lambda labels: max(map(self.count, labels)))

    def count(self, text: str) -> int:
        """The tokens of a user's text."""
        return self._count(self.chat.tokenizer.escape(text))

    @cachedmethod(lambda self: self._chunks, key=lambda _, text, budget, overlap: (key_of(text), budget, overlap))
    def chunks(self, text: str, budget: int, overlap: int) -> list[Span]:
        return list(split(self.chat.tokenizer, text, budget, overlap))

    def scorer(self, text: str, chunks: list[Span], embedder: str | None) -> Scorer:
        key = key_of(text), hash(tuple(chunks)), embedder
        if key not in self._scorers:
            self._scorers[key] = len(chunks), index_chunks([span.of(text) for span in chunks], embedder)
        return self._scorers[key][1]

    def answer_tokens(self, decoding: Decoding) -> int:
        """What is kept free for the answer and its thought. A default may take a quarter of the window."""
        thought = self.thoughts.reserved(decoding) if decoding.thinking else 0
        if decoding.labels:
            return thought + self.label_tokens(decoding.labels) + 1 + JOIN_TOKENS
        return thought + (decoding.max_tokens or min(decoding.typical_tokens, max(1, self.size // 4)))

    def left(self, prompt: Prompt) -> int:
        """The tokens that a request leaves free. Negative if it does not fit."""
        return self._for_prompt(prompt) - self._count(prompt.text)

    def surely_fits(self, prompt: Prompt) -> bool:
        """A test without tokenizing: a token has at least one byte."""
        return len(prompt.text.encode()) + JOIN_TOKENS <= self._for_prompt(prompt)

    def fits(self, prompt: Prompt) -> bool:
        return self.surely_fits(prompt) or self.left(prompt) >= 0

    def room(self, prompt: Prompt) -> int:
        """The tokens that can go into a request's empty place."""
        return self.left(prompt) - JOIN_TOKENS

    def shared_room(self, key: bytes, own: int) -> int:
        """The least room that any request has for this document, so that all of them cut it alike and share it."""
        return self.require(min(own, self._rooms.get(key, own)))

    def is_cut(self, key: bytes) -> bool:
        """Whether any request lacks the room for this document."""
        return key in self._rooms

    def require(self, room: int) -> int:
        if room < _LEAST_ROOM:
            raise RowError(
                "too_long",
                f"the instructions, examples, question and answer alone take {self.size - room:,} tokens "
                f"of the window of {self.size:,}, which leaves no room for the long text",
            )
        return room

    @cached_property
    def _rooms(self) -> dict[bytes, int]:
        rooms: dict[bytes, int] = {}
        for key, room in self._survey(self):
            # One huge question cuts the document its own way, and does not shrink everyone's chunks.
            if room >= max(_LEAST_ROOM, self.size // 8):
                rooms[key] = min(room, rooms.get(key, room))
        return rooms

    def _for_prompt(self, prompt: Prompt) -> int:
        start = 0 if self.chat.has_template else len(self.chat.tokenizer.start_tokens)
        return self.size - start - self.answer_tokens(prompt.decoding)

    @cachedmethod(lambda self: self._counts, key=lambda _, escaped: key_of(escaped))
    def _count(self, escaped: str) -> int:
        return self.chat.tokenizer.count(escaped)
