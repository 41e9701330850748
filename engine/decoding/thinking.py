"""A reasoning model: a free thought, its closing, and then another decoder's answer."""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from prefixflow.engine.decoding.decoder import AS_PROMISED, Answer, Decoder, Decoding, Feed, Reading
from prefixflow.engine.decoding.settings import Sampling
from prefixflow.engine.decoding.text import first_pick
from prefixflow.engine.tree import Tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class ThinkingDecoder:
    """For a prompt that ends inside an open thought."""

    answer: Decoder
    sampling: Sampling
    """For the thought. Its `max_tokens` is the budget."""
    end_tokens: Collection[int]
    closings: Sequence[Sequence[int]]
    """The ways from a thought to its answer, none empty. The first is for one that the model does not close itself."""
    find_closing: Callable[[Sequence[int]], int | None]
    """Sees the thought after each token. If that token closes it: the index of the closing that takes its place."""

    @property
    def max_tokens(self) -> int:
        return self._longest_thought + self.answer.max_tokens

    @property
    def room(self) -> int:
        return self._longest_thought + self.answer.room

    @property
    def _longest_thought(self) -> int:
        return self.sampling.max_tokens + max(map(len, self.closings))

    def decode(self, prompt: Tokens) -> Decoding:
        thought, fed = yield from self._think(prompt)
        answer = yield from _behind(thought[fed:], self.answer.decode(np.append(prompt, np.array(thought, np.int32))))
        return replace(answer, thought=thought)

    def _think(self, prompt: Tokens) -> Generator[Feed, list[Reading], tuple[list[int], int]]:
        """The thought with its closing, and how many of its tokens have been fed."""
        thought: list[int] = []
        feed = Feed((), (first_pick(self.sampling, prompt, thought),))
        for fed in range(self.sampling.max_tokens):
            (reading,) = yield feed
            thought.append(reading.token)
            closing = 0 if reading.token in self.end_tokens else self.find_closing(thought)
            if closing is not None:
                return [*thought[:-1], *self.closings[closing]], fed
            feed = AS_PROMISED
        return [*thought, *self.closings[0]], len(thought) - 1


def _behind(tokens: Sequence[int], decoding: Decoding) -> Decoding:
    """A decoding whose prompt ends in `tokens`, which are yet to be fed."""
    first = next(decoding)
    try:
        feed = decoding.send((yield Feed([*tokens, *first.tokens], first.reads)) if first.reads else [])
        while True:
            feed = decoding.send((yield feed))
    except StopIteration as end:
        answer: Answer = end.value
        return answer
