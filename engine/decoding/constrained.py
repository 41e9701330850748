"""Decoding under a grammar. Tokens that the grammar forces need no logits, so they enter many to a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prefixflow.engine.decoding.decoder import Answer, Decoding, Feed, Matcher, Ranking, Read
from prefixflow.engine.decoding.text import TextDecoder, first_pick
from prefixflow.engine.tree import Tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class ConstrainedDecoder(TextDecoder):
    new_matcher: Callable[[], Matcher]

    def decode(self, prompt: Tokens) -> Decoding:
        answer: list[int] = []
        rankings: list[Ranking] = []
        matcher, limit, top, fed = self.new_matcher(), self.max_tokens, self.sampling.logprobs, None
        read = first_pick(self.sampling, prompt, answer, matcher)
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
            readings = yield Feed(answer[fed:], (*reads, read))
            if top is not None:
                rankings += [reading.ranking for reading in readings]
            fed, read = len(answer), read.following()
            answer.append(token := readings[-1].token)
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
