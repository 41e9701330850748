"""How a request's answer is to be made, in the form that a shard stores."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

from pydantic import NonNegativeInt

from prefixflow.pipeline.answers.schema import typical_tokens
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.job.sampling import SamplingSettings
from prefixflow.pipeline.validation import Settings

LONGEST_ANSWER = 4096
"""Where the user gives no limit."""
_TYPICAL_TEXT = 256
_PER_REQUEST = {"max_tokens", "seed"}


class Limits(NamedTuple):
    """As `Request` has them."""

    max_tokens: int
    typical_tokens: int


class Thought(Settings):
    budget: int
    mark: str
    """The text that closes it."""
    closings: tuple[tuple[int, ...], ...]
    """The tokens up to the answer: from a thought that is cut short, and then from each character of the mark on."""


class Decoding(SamplingSettings):
    """Free text, unless it has labels, a schema or a grammar."""

    labels: tuple[str, ...] | None = None
    label_tokens: tuple[tuple[int, ...], ...] | None = None
    """Each label as it follows this request's prompt. Planning fills them in."""
    scores: bool = False
    confidence: bool = False
    """Score only the labels that matter to the best one's share."""
    json_schema: dict[str, Any] | None = None
    is_label_list: bool = False
    """The schema is that of `of_label_list`."""
    grammar: str | None = None
    """From `text_grammar`."""
    min_tokens: NonNegativeInt = 0
    """Nothing ends the answer before it has so many."""
    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    """They end the answer as the model's end tokens do."""
    keeps_stop: bool = False
    """The stop string that ends the answer stays in it."""
    logprobs: int | None = None
    """Keep each token's log-probability, and those of so many likeliest tokens."""
    continues: bool = False
    """The answer goes on from the prompt's last character."""
    thinking: bool | int = False
    """As the job gives it. Planning replaces it with `thought`."""
    thought: Thought | None = None

    @classmethod
    def of_label_list(cls, labels: tuple[str, ...], **sampling: Any) -> Self:
        schema = {"type": "array", "items": {"enum": list(labels)}, "maxItems": len(labels)}
        return cls(json_schema=schema, is_label_list=True, **sampling)

    def changed(self, **fields: Any) -> Self:
        """`model_copy` would keep the cached properties."""
        return self.model_validate(self.model_dump() | fields)

    def with_thinking(self, thinking: bool | int | None, sampling: Mapping[str, Any]) -> Self:
        """A label is never sampled, but the thought before it may be."""
        if not thinking:
            return self
        for_thought = {name: value for name, value in sampling.items() if name not in ("stop", "max_tokens")}
        return self.changed(thinking=thinking, **for_thought)

    def with_label_tokens(self, tokens: Sequence[tuple[int, ...]]) -> Self:
        """Raises `RowError`."""
        if len(set(tokens)) < len(tokens):
            raise RowError("invalid_labels", "the model's tokenizer gives two of the labels the same tokens")
        return self.changed(label_tokens=tokens, max_tokens=max(map(len, tokens)) + 1)

    @cached_property
    def thought_tokens(self) -> int:
        """The most that a planned request writes before its answer."""
        return self.thought.budget + max(map(len, self.thought.closings)) if self.thought else 0

    @cached_property
    def stored(self) -> str:
        return self.model_dump_json(exclude=_PER_REQUEST, exclude_defaults=True)

    @cached_property
    def continuing(self) -> Self:
        return self.changed(continues=True)

    @cached_property
    def typical_tokens(self) -> int:
        """What stands for a missing limit in plans and prices, and when a long text is fitted to the window."""
        return _TYPICAL_TEXT if self.json_schema is None else min(typical_tokens(self.json_schema), LONGEST_ANSWER)

    def limits(self, left: int) -> Limits:
        """For a window that leaves so many tokens for the answer."""
        most, typical = self._roomy_limits
        if self.max_tokens or left >= max(most, typical):
            return self._roomy_limits
        return Limits(min(most, left), min(typical, left))

    @cached_property
    def _roomy_limits(self) -> Limits:
        return Limits(self.max_tokens, 0) if self.max_tokens else Limits(LONGEST_ANSWER, self.typical_tokens)


@lru_cache(maxsize=1024)
def load_decoding(stored: str) -> Decoding:
    return Decoding.model_validate_json(stored)
