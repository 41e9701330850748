"""Prompts as a provider counts them, for pricing a job without the model that would run it."""

import datetime
import re
from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate, groupby

import tiktoken
import tokenizers

from prefixflow.pipeline.prompts.adapting import without_tool_syntax
from prefixflow.pipeline.prompts.messages import Message, Tool
from prefixflow.pipeline.prompts.thoughts import ThoughtMarks
from prefixflow.pipeline.prompts.tokenizer import ModelTokenizer, Tokenizer

_START, _SEPARATOR, _END = _FRAME = ("<|im_start|>", "<|im_sep|>", "<|im_end|>")
_FRAME_IDS = {token: 2**31 - 1 - index for index, token in enumerate(_FRAME)}
_AROUND_FRAME = re.compile(f"({'|'.join(map(re.escape, _FRAME))})")
_ROUGH_TOKEN = re.compile(r" ?[A-Za-z]{1,8}| ?\d{1,3}|\s+(?!\S)|\s*\n| ?.", re.DOTALL)


class _FramedTokenizer(Tokenizer):
    """Adds the tokens that frame a message to an encoding of plain text."""

    def __init__(self) -> None:
        super().__init__(_FRAME)

    def encode_many(self, texts: Sequence[str]) -> list[list[int]]:
        return [[token for part in _AROUND_FRAME.split(text) for token in self._encode_part(part)] for text in texts]

    def decode(self, tokens: Sequence[int], *, control_tokens: bool = False) -> str:
        runs = groupby(tokens, lambda token: token in _FRAME_IDS.values())
        return "".join("\n" if is_frame else self._decode_plain(list(run)) for is_frame, run in runs)

    def _encode_part(self, part: str) -> list[int]:
        return [_FRAME_IDS[part]] if part in _FRAME_IDS else self._encode_plain(self.unescape(part))

    @abstractmethod
    def _encode_plain(self, text: str) -> list[int]: ...

    @abstractmethod
    def _decode_plain(self, tokens: list[int]) -> str: ...


class TiktokenTokenizer(_FramedTokenizer):
    def __init__(self, encoding: tiktoken.Encoding) -> None:
        super().__init__()
        self._encoding = encoding

    def token_starts(self, text: str) -> list[int]:
        return self._encoding.decode_with_offsets(self._encode_plain(text))[1]

    def _encode_plain(self, text: str) -> list[int]:
        return self._encoding.encode_ordinary(text)

    def _decode_plain(self, tokens: list[int]) -> str:
        return self._encoding.decode(tokens)


class FileTokenizer(_FramedTokenizer):
    """A model's tokenizer.json, read without transformers."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__()
        self._backend = ModelTokenizer(backend, ())

    def token_starts(self, text: str) -> list[int]:
        return self._backend.token_starts(text)

    def _encode_plain(self, text: str) -> list[int]:
        return self._backend.encode(text)

    def _decode_plain(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens)


class RoughTokenizer(_FramedTokenizer):
    """For when there is no tokenizer at all: short words, groups of digits and single other characters."""

    def __init__(self) -> None:
        super().__init__()
        self._ids: dict[str, int] = {}
        self._pieces: list[str] = []

    def token_starts(self, text: str) -> list[int]:
        return [0, *accumulate(map(len, _ROUGH_TOKEN.findall(text)))][:-1]

    def _encode_plain(self, text: str) -> list[int]:
        return [self._ids.setdefault(piece, len(self._ids)) for piece in _ROUGH_TOKEN.findall(text)]

    def _decode_plain(self, tokens: list[int]) -> str:
        if len(self._pieces) < len(self._ids):
            self._pieces = list(self._ids)
        return "".join(self._pieces[token] for token in tokens)


class ProviderChat:
    """OpenAI's framing: three tokens and the role for each message, one more for a name, and three for the reply."""

    raw = uses_date = False
    has_template = True
    thought_marks: ThoughtMarks | None = ThoughtMarks()
    answer_ending: str = ""

    def __init__(self, tokenizer: Tokenizer, date: datetime.date) -> None:
        self.tokenizer, self.date = tokenizer, date
        self.saw_tools = False
        """Providers do not publish how they write tools and their calls, so those are counted only roughly."""

    def on(self, date: datetime.date) -> "ProviderChat":
        return self if date == self.date else ProviderChat(self.tokenizer, date)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), thinks: bool = False) -> str:
        self.saw_tools |= bool(tools) or any("tool_calls" in m or m["role"] == "tool" for m in messages)
        turns = self.tokenizer.escape(without_tool_syntax(messages, tools))
        return "".join(map(_framed, turns)) + f"{_START}assistant{_SEPARATOR}"

    def place_of(self, messages: Sequence[Message], tokens_left: int) -> tuple[int, int]:
        """The message and the character at which so many of the prompt's tokens are still to come."""
        tokens_left -= self.tokenizer.count(f"{_END}{_START}assistant{_SEPARATOR}")
        for index, message in reversed(list(enumerate(messages))):
            starts = self.tokenizer.token_starts(content := message["content"])
            if tokens_left <= len(starts):
                return index, starts[-tokens_left] if tokens_left > 0 else len(content)
            tokens_left -= self.tokenizer.count(_framed(self.tokenizer.escape(message)))
        return 0, 0


def openai_encoding(model: str) -> tiktoken.Encoding | None:
    """None if tiktoken does not know the model, or cannot fetch its encoding."""
    try:
        return tiktoken.encoding_for_model(model)
    except (KeyError, OSError, ValueError):
        return None


def _framed(message: Message) -> str:
    name = f"{_SEPARATOR}{message['name']}" if "name" in message else ""
    return f"{_START}{message['role']}{name}{_SEPARATOR}{message['content']}{_END}"
