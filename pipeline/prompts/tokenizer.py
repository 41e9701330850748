"""A tokenizer, with a way to say that a control token's spelling is only text.

A prompt is one string on its way through the chat template. Users' text is escaped first: a mark goes inside each
control token that it spells. Encoding removes the marks and gives those spellings the tokens of ordinary text.
"""

import json
import re
import secrets
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import tokenizers

_MARK = f"0{secrets.token_hex(8)}0"
_BLOCK_CHARACTERS = 1 << 16
_LONGEST_WORD = 1 << 16
WORD_END = r"[^\W\d_](?=[ \n,.\u3001\u3002\uff0c])"
"""A letter before a space or a stop. Tokenizers do not merge across that."""
_WORD_END = re.compile(WORD_END)


class Tokenizer(ABC):
    def __init__(self, control_tokens: Collection[str]) -> None:
        self._controls = sorted((token for token in control_tokens if len(token) > 1), key=len, reverse=True)
        spellings = "|".join(map(re.escape, self._controls)) or "(?!)"
        self._control = re.compile(spellings)
        self._initials = {token[0] for token in self._controls}
        self._control_start = re.compile(f"(?={spellings})(.)", re.DOTALL)
        self.start_tokens: list[int] = []
        """What the tokenizer puts before a text that no chat template has framed."""

    def escape(self, value: Any) -> Any:
        """`value`, with every text in it made safe to place in a prompt."""
        if isinstance(value, str):
            has_control = any(map(value.__contains__, self._initials)) and self._control.search(value)
            return self._control_start.sub(rf"\g<1>{_MARK}", value) if has_control else value
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    @staticmethod
    def unescape(text: str) -> str:
        return text.replace(_MARK, "")

    def pieces(self, text: str) -> list[str]:
        """An escaped prompt as its texts, unescaped, with the control token between each two."""
        return [self.unescape(piece) for piece in re.split(f"({self._control.pattern})", text)]

    def controls(self, text: str, start: int, end: int) -> list[tuple[int, int]]:
        """The span of each control token in that part of an escaped prompt. No token reaches across one."""
        return [found.span() for found in self._control.finditer(text, max(0, start), end)]

    def encode(self, text: str) -> list[int]:
        return self.encode_many([text])[0]

    def count(self, text: str, most: int = sys.maxsize) -> int:
        """The number of tokens, or any number above `most` if there are more.

        A long text is counted in blocks, since encoding takes a hundred times its memory. Where no word ends, a block
        ends inside one, and the count can be off by a few tokens.
        """
        total = start = 0
        while start < len(text) and total <= most:
            latest = start + _BLOCK_CHARACTERS + _LONGEST_WORD
            word_end = _WORD_END.search(text, start + _BLOCK_CHARACTERS, latest)
            end = word_end.end() if word_end else latest
            # With the letter before it, a block is not taken for the start of a text.
            before, block = self.encode_many([text[max(0, start - 1) : start], text[max(0, start - 1) : end]])
            total, start = total + len(block) - len(before), end
        return total

    @abstractmethod
    def encode_many(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abstractmethod
    def token_starts(self, text: str) -> list[int]:
        """The character at which each token starts, in a text that is not escaped."""

    @abstractmethod
    def decode(self, tokens: Sequence[int], *, control_tokens: bool = False) -> str: ...


class ModelTokenizer(Tokenizer):
    def __init__(self, backend: tokenizers.Tokenizer, control_tokens: Collection[str]) -> None:
        super().__init__(control_tokens)
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        bare, framed = (backend.encode("a", add_special_tokens=add).ids for add in (False, True))
        self.start_tokens = framed[: framed.index(bare[0])] if bare else []

    def encode_many(self, texts: Sequence[str]) -> list[list[int]]:
        plain = ["" if _MARK in text else text for text in texts]
        encodings = self._backend.encode_batch_fast(plain, add_special_tokens=False)
        return [self._encode_marked(t) if _MARK in t else e.ids for t, e in zip(texts, encodings, strict=True)]

    def token_starts(self, text: str) -> list[int]:
        return [start for start, _ in self._backend.encode(text, add_special_tokens=False).offsets]

    def decode(self, tokens: Sequence[int], *, control_tokens: bool = False) -> str:
        text: str = self._backend.decode(tokens, skip_special_tokens=not control_tokens)
        return text

    def definition(self) -> str:
        """The tokenizer as JSON."""
        return self._backend.to_str()

    def _encode_marked(self, text: str) -> list[int]:
        twin, aliases, true_ids = self._twin
        text = self.unescape(self._control.sub(lambda found: aliases[found[0]], text))
        return [true_ids.get(token, token) for token in twin.encode(text, add_special_tokens=False).ids]

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int, int]]:
        """This tokenizer with its control tokens under secret names, those names, and the way back to the true ids.

        Encoding the text between control tokens piece by piece would not do: many tokenizers treat the start of a
        text, or the spaces around a control token, in a way of their own.
        """
        secret = secrets.token_hex(8)
        aliases = {token: f"<{secret}{index}>" for index, token in enumerate(self._controls)}
        definition = json.loads(self.definition())
        for added in definition["added_tokens"]:
            added["content"] = aliases.get(added["content"], added["content"])
        twin = tokenizers.Tokenizer.from_str(json.dumps(definition))
        true_ids = {added["content"]: added["id"] for added in definition["added_tokens"]}
        return twin, aliases, {id: true_ids[token.content] for id, token in twin.get_added_tokens_decoder().items()}
