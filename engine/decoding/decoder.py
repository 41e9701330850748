"""The interface between a request's decoder and the scheduler.

A decoder is a generator. It yields the tokens to feed and what to read from their logits, is sent the readings, and
returns its answer. It never touches a tensor, so the reads of all requests are served in one batch on the device.
"""

from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from prefixflow.engine.decoding.settings import GREEDY, Sampling
from prefixflow.engine.decoding.trie import Search
from prefixflow.engine.tree import Tokens

_MULTIPLIER, _LOW_64_BITS = 6364136223846793005, 2**64 - 1
"""A full-period linear congruential generator. The sampler hashes each draw."""

Masks = NDArray[np.int32]
"""[rows, words]: a bit for each token that may be picked, lowest bit first. A token without a bit may not."""


class Masking(Protocol):
    def masks(self, matchers: Sequence[Self]) -> Masks:
        """What may come next, for all the matchers of a step at once. An end token may once the answer is whole."""


class Matcher(Masking, Protocol):
    """One answer's place in a grammar."""

    def forced(self) -> Sequence[int]:
        """The tokens that must come next."""

    def accept(self, tokens: Sequence[int]) -> None: ...

    def withheld(self) -> Collection[int]:
        """Tokens that the next mask leaves out, since they must not win merely because others are forbidden."""

    def allows(self, token: int) -> bool: ...

    def joined(self, first: int, second: int) -> int | None:
        """The one token that spells both, if there is one."""

    def is_finished(self) -> bool:
        """Whether only an end token can follow. Raises `RequestError` once anything has failed, its mask included."""


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class History:
    """The tokens that penalties count."""

    prompt: Tokens
    answer: Sequence[int]
    """The decoder appends each pick to it, and then any tokens of its own."""


@dataclass(slots=True)
class Read:
    """What a decoder wants from one row of logits."""

    sampling: Sampling = GREEDY
    """How to pick the next token."""
    draw: int = 0
    """The 64 bits that decide a sampled pick."""
    history: History | None = None
    """Needed if `sampling` has penalties."""
    matcher: Masking | None = None
    """Limits the pick. Its mask is made while the device runs the step."""
    is_promised: bool = False
    """The decoder will most likely go on `AS_PROMISED`, so the next step can run before the host has seen the pick."""
    top: int | None = None
    """Asks for the log-probabilities of the pick and of so many likeliest tokens, as the model gives them."""
    given: int | None = None
    """A token that stands in for the pick."""
    scored: Sequence[int] = ()
    """Tokens whose log-probabilities are wanted, as the model gives them."""
    search: Search | None = None
    """Asks for the labels that could be written from here on. It must be a decoder's last read."""

    def following(self) -> "Read":
        """The same read, for the next token."""
        if not self.sampling.temperature:
            return self
        draw = (self.draw * _MULTIPLIER + 1) & _LOW_64_BITS
        return Read(self.sampling, draw, self.history, self.matcher, self.is_promised, self.top)


Ranking = Sequence[tuple[int, float]]
"""Tokens with their log-probabilities: the pick, and then the likeliest."""


class Reading(NamedTuple):
    token: int
    """The pick, or -1 if the logits were not finite."""
    logprobs: Sequence[float] = ()
    """One for each scored token."""
    ranking: Ranking = ()
    """After a search it has labels, by their index, in place of tokens."""


@dataclass(slots=True)
class Feed:
    """Tokens to append to the prompt and the earlier feeds. Only a decoder's first feed may have none."""

    tokens: Sequence[int]
    reads: Sequence[Read]
    """For the logits after each of the last tokens. A decoder's first feed may have one more, after the prompt."""
    replaces_last: bool = False
    """Its first token takes the place of the last one that was fed."""


AS_PROMISED = Feed((), ())
"""After a promised read, it stands for the pick and that read's `following()`. Any other feed costs a wasted token."""


@dataclass(slots=True)
class Answer:
    tokens: list[int]
    """What the model wrote, its end token included."""
    finish_reason: str
    """`stop` or `length`."""
    label_logprobs: dict[int, float] = field(default_factory=dict)
    """For a classification: the labels that were scored in full, by their index, best first."""
    rankings: list[Ranking] = field(default_factory=list)
    """If they were asked for, one for each token that the model was run for."""
    thought: list[int] = field(default_factory=list)
    """What came before `tokens`, its closing included."""


Decoding = Generator[Feed, list[Reading], Answer]
"""Yields at least once. Each time it is sent a reading for every read, in order. It may raise `RequestError`."""


class Decoder(Protocol):
    @property
    def max_tokens(self) -> int:
        """The longest answer, with any thought. It must fit in the window, after the prompt."""

    @property
    def room(self) -> int:
        """The most tokens that it will feed or search through."""

    def decode(self, prompt: Tokens) -> Decoding: ...
