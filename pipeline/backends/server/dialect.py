"""What the chat APIs have in common: a request as we mean it, and a reply as we read it."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.prompts.messages import Message, Tool
from prefixflow.pipeline.records import Logprobs

Body = dict[str, Any]
Place = tuple[int, int]
"""A message, and a character of its text."""


@dataclass(frozen=True, kw_only=True)
class Call:
    """One request, in no API's terms."""

    model: str
    messages: Sequence[Message]
    tools: Sequence[Tool]
    decoding: Decoding
    max_tokens: int
    """With room for a thought."""
    thought_tokens: int
    seed: int
    tenant: str | None
    constrains: bool
    """False leaves the labels or the schema to the prompt."""
    breakpoints: Sequence[Place] = ()
    cache_key: str | None = None


class Usage(NamedTuple):
    prompt: int
    """With the cached and the written tokens."""
    completion: int
    cached: int | None = None
    written: int = 0
    reasoning: int = 0


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    ending: str
    """`stop`, `length` or `refused`."""
    usage: Usage | None
    reasoning: str | None = None
    logprobs: Logprobs | None = field(default=None, repr=False)

    @property
    def reports_cache(self) -> bool:
        return self.usage is not None and self.usage.cached is not None


class Dialect(Protocol):
    path: str

    def refusal(self, decoding: Decoding, messages: Sequence[Message]) -> str | None: ...

    def body(self, call: Call) -> tuple[Body, Collection[str]]:
        """With those of its fields that the job did not ask for, and that may go if the server refuses them."""

    def reply(self, body: Any) -> Reply:
        """Raises `LookupError`, `TypeError`, `ValueError` or `AttributeError` for what is no reply."""


def common_refusal(decoding: Decoding, messages: Sequence[Message], settings: Collection[str]) -> str | None:
    """`settings` are the sampling settings that the API has."""
    own = {
        "'scores' or 'calibration'": decoding.scores,
        "a regular expression or grammar": decoding.grammar,
        "a raw prompt": not messages,
    }
    own |= {f"'{name}'": getattr(decoding, name) for name in ("min_tokens", "stop_token_ids", "keeps_stop")}
    own |= {f"'{name}'": name not in {"max_tokens", "seed", "stop", *settings} for name in decoding.given()}
    name = next((name for name, is_asked in own.items() if is_asked), None)
    return name and f"runs on a server, which cannot take {name}"


def wanted_schema(decoding: Decoding) -> dict[str, Any] | None:
    """As providers take it: an object at the root, in which any other kind of answer is wrapped."""
    schema = {"type": "string", "enum": list(decoding.labels)} if decoding.labels else decoding.json_schema
    if schema is None or schema.get("type") == "object":
        return schema
    if "$ref" in json.dumps(schema):  # It would point elsewhere once it is wrapped.
        return None
    return {"type": "object", "properties": {WRAPPER: schema}, "required": [WRAPPER], "additionalProperties": False}


WRAPPER = "answer"


def as_blocks(text: str, cuts: Sequence[int], mark: Body) -> list[Body]:
    """A message's text in parts, of which those that end at a cut carry the `mark`."""
    parts = [(text[start:end], end in cuts) for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    return [{"type": "text", "text": part, **(mark if is_marked else {})} for part, is_marked in parts if part]


def cuts_in(index: int, breakpoints: Sequence[Place]) -> list[int]:
    return sorted({character for message, character in breakpoints if message == index})
