"""A request into an API's body, and a reply into an answer with its usage and its price."""

import json
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from prefixflow.pipeline.answers.decoding import Decoding, load_decoding
from prefixflow.pipeline.answers.schema import Schema
from prefixflow.pipeline.answers.thoughts import DEFAULT_BUDGET
from prefixflow.pipeline.backends.server.dialect import WRAPPER, Body, Call, Dialect, Place, Reply, Usage
from prefixflow.pipeline.prices.catalog import Tier
from prefixflow.pipeline.prompts.layout import paragraphs
from prefixflow.pipeline.prompts.messages import Message, is_prefilled
from prefixflow.pipeline.records import Answer, Logprobs, Request
from prefixflow.pipeline.templates.template import to_json

_LABEL_FRAME_TOKENS = 24
"""Beside a label's own: for quotes, a wrapping object and its spacing."""
_UNASKED_THOUGHT = 8192
"""For a model that cannot answer without thinking."""
_FRAME_TOKENS = 1024
"""At worst, what a provider adds to a prompt for its turns, tools and schema."""
_FENCED = re.compile(r"\s*```\w*\n(.*?)\n?```\s*", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Translator:
    model: str
    dialect: Dialect
    tiers: Sequence[Tier] | None
    always_thinks: bool
    constrains: bool
    """False where a schema would part the prefix that several tasks share."""
    salt: str = ""
    """It begins every prompt."""

    def body(
        self, request: Request, breakpoints: Sequence[Place] = (), cache_key: str | None = None, constrains: bool = True
    ) -> tuple[Body, Collection[str]]:
        """As `Dialect.body`."""
        (messages, tools), decoding = json.loads(request.conversation or ""), load_decoding(request.decoding)
        constrains = constrains and self.constrains
        messages[0]["content"] = self.salt + messages[0]["content"]
        call = Call(
            model=self.model,
            messages=messages if constrains else _with_guide(messages, decoding),
            tools=tools,
            decoding=decoding,
            max_tokens=self.most_tokens(request),
            thought_tokens=self._thought_tokens(decoding),
            seed=request.seed,
            tenant=request.tenant,
            constrains=constrains,
            breakpoints=[(message, at + (0 if message else len(self.salt))) for message, at in breakpoints],
            cache_key=cache_key,
        )
        return self.dialect.body(call)

    def most_tokens(self, request: Request) -> int:
        decoding = load_decoding(request.decoding)
        own = _longest_label(request.decoding) + _LABEL_FRAME_TOKENS if decoding.labels else request.max_tokens
        return own + self._thought_tokens(decoding)

    def worst_usd(self, request: Request) -> float:
        """A token has at least one byte."""
        prompt = len((request.conversation or "").encode()) + 2 * len(request.decoding.encode()) + _FRAME_TOKENS
        most, tiers = self.most_tokens(request), [tier for tier in self.tiers or () if tier.above < prompt]
        return max((prompt * max(t.input, t.cache_write) + most * t.output for t in tiers), default=0) / 1e6

    def answer(self, request: Request, reply: Reply, attempt: str) -> Answer:
        answer = Answer(*request.origin(), key=request.key, attempt=attempt, counted_by="nobody")
        answer.text, answer.reasoning = reply.text, reply.reasoning
        answer.finish_reason = "length" if reply.ending == "length" else "stop"
        if reply.usage:
            self._count(answer, reply.usage)
        if fault := _read(request, reply, answer):
            answer.error_code, answer.error = fault[0], request.blame(f"row {request.row}", fault[1])
        return answer

    def usd(self, usage: Usage) -> float:
        if not self.tiers:
            return 0
        tier = [tier for tier in self.tiers if tier.above < max(usage.prompt, 1)][-1]
        cached = min(usage.cached or 0, usage.prompt)
        prompt = (usage.prompt - cached - usage.written) * tier.input + usage.written * tier.cache_write
        return (prompt + cached * tier.cache_read + usage.completion * tier.output) / 1e6

    def _thought_tokens(self, decoding: Decoding) -> int:
        if decoding.thinking is True:
            return _UNASKED_THOUGHT if self.always_thinks else DEFAULT_BUDGET
        return decoding.thinking or _UNASKED_THOUGHT * self.always_thinks

    def _count(self, answer: Answer, usage: Usage) -> None:
        cached = min(usage.cached or 0, usage.prompt)
        answer.counted_by, answer.cache = "server", "prefix" if cached else "none"
        answer.prompt_tokens, answer.cached_tokens, answer.computed_tokens = usage.prompt, cached, usage.prompt - cached
        answer.completion_tokens, answer.reasoning_tokens = usage.completion, usage.reasoning
        answer.cache_write_tokens = usage.written
        answer.usd = self.usd(usage) if self.tiers else None


def _read(request: Request, reply: Reply, answer: Answer) -> tuple[str, str] | None:
    """Gives the answer its final text. Returns the code and the cause of an error."""
    decoding = load_decoding(request.decoding)
    if reply.ending == "refused":
        return "refused", "the model declined to answer"
    if decoding.labels:
        if (label := _label(reply.text, decoding.labels)) is None:
            return "invalid_label", "the answer is none of the labels"
        answer.text, answer.finish_reason = label, "stop"
        answer.probability = _probability(label, reply.logprobs) if reply.logprobs else None
        return None
    answer.logprobs = None if decoding.logprobs is None else reply.logprobs
    if reply.ending == "length" and decoding.json_schema is not None:
        return "json_cut_off", "the JSON was cut off: raise max_tokens, or bound the schema"
    if reply.ending == "length" and request.must_end:
        return "answer_cut_off", "the answer had not ended. Set max_tokens, to give it more room or to accept it cut."
    if decoding.json_schema is None:
        return None
    schema, text = _schema(request.decoding), fenced[1] if (fenced := _FENCED.fullmatch(reply.text)) else reply.text
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        value = _unwrapped(value) if schema.fault(text) else value
        if decoding.is_label_list and isinstance(value, list) and all(isinstance(each, str) for each in value):
            value = list(dict.fromkeys(value))
        text = to_json(value)
    if fault := schema.fault(text):
        return "invalid_answer", f"the answer {fault}"
    answer.text = reply.text if answer.logprobs else text  # They belong to the tokens as they were written.
    return None


def _unwrapped(value: object) -> object:
    return value[WRAPPER] if isinstance(value, dict) and value.keys() == {WRAPPER} else value


def _label(text: str, labels: Sequence[str]) -> str | None:
    """The one label that the text is, but for quotes, emphasis, a full stop or letter case."""
    with suppress(ValueError, RecursionError):
        text = value if isinstance(value := _unwrapped(json.loads(text)), str) else text
    for spelling in (text, text.strip(), text.strip(" \t\n*`'\".")):
        if spelling in labels:
            return spelling
    alike = [label for label in labels if label.casefold() == spelling.casefold()]
    return alike[0] if len(alike) == 1 else None


def _probability(label: str, logprobs: Logprobs) -> float | None:
    """That of the tokens which spell the label. The quotes around it were not the model's choice."""
    picks = [ranking[0] for ranking in logprobs]
    if (start := b"".join(token for token, _ in picks).lower().rfind(spelled := label.encode().lower())) < 0:
        return None
    ends = accumulate(len(token) for token, _ in picks)
    own = (p for (token, p), end in zip(picks, ends, strict=True) if start < end < start + len(spelled) + len(token))
    return math.exp(sum(own))


def _with_guide(messages: list[Message], decoding: Decoding) -> list[Message]:
    """A job's prompts name their labels or their schema. A request table's may not."""
    schema, said = decoding.json_schema, "\n".join(message["content"] for message in messages)
    if decoding.labels and not all(label in said for label in decoding.labels):
        guide = f"Answer with exactly one of these labels: {', '.join(decoding.labels)}"
    elif schema is not None and not decoding.is_label_list and to_json(schema) not in said:
        guide = f"Answer with JSON that follows this schema: {to_json(schema)}"
    else:
        return messages
    last = len(messages) - 1 - is_prefilled(messages)
    return [m | {"content": paragraphs(m["content"], guide)} if at == last else m for at, m in enumerate(messages)]


@lru_cache(maxsize=256)
def _schema(stored: str) -> Schema:
    return Schema(load_decoding(stored).json_schema)


@lru_cache(maxsize=256)
def _longest_label(stored: str) -> int:
    return max(len(label.encode()) for label in load_decoding(stored).labels or ())
