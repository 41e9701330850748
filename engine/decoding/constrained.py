"""Decoding under a grammar. Tokens that the grammar forces need no logits, so they enter many to a step."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from prefixflow.engine.decoding.decoder import Answer, Decoding, Feed, Matcher, Ranking, Read
from prefixflow.engine.decoding.text import TextDecoder, first_pick
from prefixflow.engine.tree import Tokens

_DRAWN_FROM = 20
"""A sampled pick without the mask is one of so many likeliest tokens."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ConstrainedDecoder(TextDecoder):
    new_matcher: Callable[[], Matcher]

    def decode(self, prompt: Tokens) -> Decoding:
        answer: list[int] = []
        rankings: list[Ranking] = []
        matcher, limit, top, fed = self.new_matcher(), self.max_tokens, self.sampling.logprobs, None
        read, joined = first_pick(self.sampling, prompt, answer, matcher), None
        while True:
            reads: Sequence[Read] = ()
            if forced := matcher.forced():
                matcher.accept(forced)
                if top is not None:  # Forced tokens need logits after all if their log-probabilities are wanted.
                    reads = [Read(top=top, given=token) for token in forced[: limit - len(answer)]]
                answer += forced
            is_whole = matcher.is_finished() or (self.should_stop is not None and self.should_stop(answer))
            if is_whole or len(answer) >= limit:
                break
            withheld = matcher.withheld()
            asked = replace(read, top=max(top or 0, self._candidates)) if withheld else read
            tokens = answer[fed:] if joined is None else [joined, *answer[fed:][1:]]
            *given, (token, _, ranking) = yield Feed(tokens, (*reads, asked), replaces_last=joined is not None)
            is_whole_token, joined = joined is None or len(tokens) > 1, None
            if withheld:
                if (own := self._unmasked_pick(ranking[1:], read.draw))[0] in withheld and matcher.allows(own[0]):
                    token, ranking = own[0], [own, *ranking[1:]]
                elif is_whole_token and not matcher.allows(own[0]):
                    # It wrote `[` on its way to what is forbidden. It has seen `["` often, and `[` then `"` never.
                    joined = matcher.joined(answer[-1], token)
                ranking = ranking[: 1 + (top or 0)]
            if top is not None:
                rankings += [*(reading.ranking for reading in given), ranking]
            fed, read = len(answer), read.following()
            answer.append(token)
            if token in self.end_tokens:
                matcher.is_finished()  # One whose mask failed allows only an end token.
                return Answer(answer, "stop", rankings=rankings)
            matcher.accept([token])
        if reads or fed is None:
            readings = yield Feed(answer[:limit][fed:-1] if reads else (), reads)
            rankings += [reading.ranking for reading in readings]
        if is_whole and len(answer) <= limit:
            return Answer((answer + sorted(self.end_tokens)[:1])[:limit], "stop", rankings=rankings)
        return Answer(answer[:limit], "length", rankings=rankings)

    @property
    def _candidates(self) -> int:
        return min(self.sampling.top_k or _DRAWN_FROM, _DRAWN_FROM) if self.sampling.temperature else 1

    def _unmasked_pick(self, likeliest: Ranking, draw: int) -> tuple[int, float]:
        """What the model would write with no grammar, and its log-probability."""
        if self._candidates == 1:
            return likeliest[0]
        (_, best), *_ = candidates = likeliest[: self._candidates]
        weights = [math.exp((logprob - best) / self.sampling.temperature) for _, logprob in candidates]
        weights = [weight * (weight >= self.sampling.min_p) for weight in weights]
        kept = 1 + sum(mass < self.sampling.top_p * sum(weights) for mass in accumulate(weights))
        return random.Random(draw).choices(candidates[:kept], weights[:kept])[0]
