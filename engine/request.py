"""What goes into the engine and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from prefixflow.engine.decoding.decoder import Answer, Decoder, Feed, Ranking, Reading
from prefixflow.engine.errors import RequestError
from prefixflow.engine.tree import Fence, Tokens


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    id: int
    """The caller's name for it, returned with its completion."""
    prompt: Tokens
    decoder: Decoder
    fence: Fence | None = None
    keep: int = 0
    """So many of the prompt's first tokens are offered to the engine's prefix store."""
    hold: int = 0
    """If above 0, its KV outlives it until `Engine.follow` releases it.

    It then starts only when it leaves so many slots free, so that what follows it can run in a full pool.
    """
    branch_points: Sequence[int] = ()
    """Lengths at which prompts that are submitted later will part from it. Recurrent layers can share only there."""


class SpanUse(NamedTuple):
    """A request read the first `length` tokens that another one computed."""

    span: int
    length: int


@dataclass(slots=True)
class Completion:
    """A request's answer or error, and the work done for it, counted as the engine ran."""

    id: int
    tokens: list[int] = field(default_factory=list)
    """The answer, its end token included."""
    finish_reason: str | None = None
    """`stop` or `length`; None after an error."""
    label_logprobs: dict[int, float] = field(default_factory=dict)
    """For a classification: the labels that were scored in full, by their index, best first."""
    rankings: list[Ranking] = field(default_factory=list)
    """With `Sampling.logprobs`: for each token, it and the likeliest tokens, with their log-probabilities."""
    thought: list[int] = field(default_factory=list)
    """What a reasoning model wrote before the answer, its closing included."""
    error: RequestError | None = None
    computed_tokens: int = 0
    """Prompt tokens run through the model for this request."""
    cached_tokens: int = 0
    """Prompt tokens that another request computed, or that came from the prefix store."""
    decode_tokens: int = 0
    """Tokens run through the model after the prompt, and all that had to run again."""
    decode_steps: int = 0
    """Times that the decoder went back to the model after its first logits."""
    span: int = 0
    """Names the computed tokens in other requests' `uses`."""
    uses: list[SpanUse] = field(default_factory=list)
    """Where the cached tokens came from."""


class Generation:
    """A request under way: drives its decoder and fills in its completion."""

    __slots__ = ("_decoding", "completion")

    def __init__(self, request: Request, span: int = 0) -> None:
        self.completion = Completion(request.id, span=span)
        self._decoding = request.decoder.decode(request.prompt)

    def start(self) -> Feed:
        """The decoder's first feed. If it fails at once, the failure comes with the first `advance`."""
        try:
            return next(self._decoding)
        except RequestError as error:
            self.completion.error = error
            return Feed((), ())

    def advance(self, readings: list[Reading]) -> Feed | None:
        """The decoder's next feed, or None once the completion is final."""
        completion = self.completion
        if completion.error:
            return None
        try:
            for reading in readings:
                if reading.token < 0:
                    raise RequestError("non_finite_logits", _NOT_FINITE)
            feed = self._decoding.send(readings)
        except StopIteration as end:
            answer: Answer = end.value
            completion.tokens, completion.finish_reason = answer.tokens, answer.finish_reason
            completion.label_logprobs, completion.rankings = answer.label_logprobs, answer.rankings
            completion.thought = answer.thought
            return None
        except RequestError as error:
            completion.error = error
            return None
        completion.decode_steps += 1
        return feed


_NOT_FINITE = "the model's logits are not finite; if it ran in float16, try --dtype bfloat16 or float32"
