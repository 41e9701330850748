"""Random prompts and decoders, and brute-force counts of what they cost."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

from prefixflow.engine.decoding.decoder import AS_PROMISED, Answer, Feed, Read, Reading


def random_prompts(rng: random.Random, count: int, *, vocabulary: int, longest_run: int) -> list[list[int]]:
    """A shuffled tree of any depth, with repeated prompts, prompts inside others, and unrelated ones."""
    prompts = [[]]
    while len(prompts) <= count:
        base = rng.choice(prompts)
        shared = base[: rng.choice([len(base), rng.randint(0, len(base))])]
        own = rng.choices(range(vocabulary), k=rng.choice([0, 1, rng.randint(1, longest_run), longest_run]))
        if shared or own:
            prompts.append(shared + own)
    return rng.sample(prompts[1:], count)


def prefixes(prompts: Iterable[Sequence[int]]) -> set[tuple[int, ...]]:
    """One entry for each token of the prompts' tree."""
    return {tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))}


def least_computed(prompts: Sequence[Sequence[int]]) -> int:
    """The tokens in the prompts' tree, and one for each repeated prompt, which needs logits of its own."""
    return len(prefixes(prompts)) + len(prompts) - len(set(map(tuple, prompts)))


def random_labels(rng: random.Random, tokens: Sequence[int]) -> list[tuple[int, ...]]:
    """Each continues a part of an earlier one, so some fork and some are whole prefixes of others."""
    labels = [()]
    for _ in range(rng.randint(1, 12)):
        stem = rng.choice(labels)
        labels.append((*stem[: rng.randint(0, len(stem))], *rng.choices(tokens, k=rng.randint(1, 4))))
    return list(dict.fromkeys(labels[1:]))


class RandomFeeds:
    """A decoder that forces tokens, promises and breaks its promises at random.

    It keeps each reading with the tokens that it should follow.
    """

    def __init__(self, rng: random.Random, *, vocabulary: int, read: Read) -> None:
        self.readings: list[tuple[list[int], Reading]] = []
        self.rounds: list[Feed] = []
        self.broken_promises, is_promised = 0, False
        for _ in range(rng.randint(1, 6)):
            if is_promised and rng.random() < 0.5:
                self.rounds.append(AS_PROMISED)
                continue
            tokens = rng.choices(range(vocabulary), k=rng.randint(bool(self.rounds), 6))
            reads = [read] * rng.randint(not self.rounds, len(tokens) + (not self.rounds))
            self.broken_promises += is_promised
            if is_promised := bool(reads) and rng.random() < 0.5:
                reads[-1] = replace(read, is_promised=True)
            self.rounds.append(Feed(tokens, reads))
        self.room = self.max_tokens = sum(len(feed.tokens) + (feed is AS_PROMISED) for feed in self.rounds)

    def decode(self, prompt):
        path, readings = prompt.tolist(), []
        for feed in self.rounds:
            path += [readings[-1].token] if feed is AS_PROMISED else feed.tokens
            readings = yield feed
            assert len(readings) == len(feed.reads) + (feed is AS_PROMISED)
            self.readings += [(path[: len(path) - back], reading) for back, reading in enumerate(readings[::-1])]
        return Answer([], "stop")
