"""Free text: one token a step, until an end token, a stop string or the limit."""

import hashlib
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from prefixflow.engine.decoding.decoder import Answer, Decoding, Feed, Read
from prefixflow.engine.decoding.settings import Sampling
from prefixflow.engine.tree import Tokens


def picks(sampling: Sampling, prompt: Tokens, answer: Sequence[int]) -> Iterator[Read]:
    """The read for each next token of `answer`, which the caller extends as it goes."""
    if not sampling.temperature and not sampling.penalizes:
        yield from repeat(Read())
    draws = random.Random(hashlib.sha256(f"{sampling.seed}:".encode() + prompt.tobytes()).digest())
    seen = np.unique(prompt) if sampling.repetition_penalty != 1 else None
    while True:
        yield Read(sampling, draws.getrandbits(64), seen, answer)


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
        reads = picks(self.sampling, prompt, answer)
        for _ in range(self.max_tokens):
            (reading,) = yield (Feed(answer[-1:], (next(reads),)),)
            answer.append(reading.token)
            if reading.token in self.end_tokens or (self.should_stop and self.should_stop(answer)):
                return Answer(answer, "stop")
        return Answer(answer, "length")
