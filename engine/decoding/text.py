"""Free text: one token a step, until an end token, a stop string or the limit."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from prefixflow.engine.decoding.decoder import AS_PROMISED, Answer, Decoding, Feed, History, Matcher, Ranking, Read
from prefixflow.engine.decoding.settings import GREEDY, Sampling
from prefixflow.engine.tree import Tokens


def first_pick(sampling: Sampling, prompt: Tokens, answer: Sequence[int], matcher: Matcher | None = None) -> Read:
    """The read for the first token of `answer`, which the caller extends as it goes. Without a matcher it promises."""
    read = Read(GREEDY, 0, None, matcher, matcher is None, sampling.logprobs)
    if sampling.temperature:
        read.sampling = sampling
        read.draw = int.from_bytes(hashlib.sha256(f"{sampling.seed}:".encode() + prompt.tobytes()).digest()[:8])
    if sampling.penalizes:
        read.sampling, read.history = sampling, History(prompt, answer)
    return read


@dataclass(frozen=True, slots=True)
class TextDecoder:
    sampling: Sampling
    end_tokens: Collection[int]
    should_stop: Callable[[Sequence[int]], bool] | None = None
    """Sees the answer after each token. Stop strings need a tokenizer, so the caller checks them."""

    @property
    def max_tokens(self) -> int:
        return self.sampling.max_tokens

    @property
    def room(self) -> int:
        return self.max_tokens - 1  # The last token is never fed back.

    def decode(self, prompt: Tokens) -> Decoding:
        answer: list[int] = []
        rankings: list[Ranking] = []
        feed = Feed((), (first_pick(self.sampling, prompt, answer),))
        for _ in range(self.max_tokens):
            ((token, _logprobs, ranking),) = yield feed
            answer.append(token)
            if ranking:
                rankings.append(ranking)
            if token in self.end_tokens or (self.should_stop and self.should_stop(answer)):
                return Answer(answer, "stop", rankings=rankings)
            feed = AS_PROMISED
        return Answer(answer, "length", rankings=rankings)
