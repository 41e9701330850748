"""Random prompts and decoders, and brute-force counts of what they cost."""

import random
from collections.abc import Iterable, Sequence

from prefixflow.engine.decoding.decoder import Answer, Branch, Feed, Read, Reading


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


class RandomSearch:
    """A decoder that forks and feeds at random, and keeps each reading with the tokens that it should follow."""

    def __init__(self, rng: random.Random, *, vocabulary: int, read: Read) -> None:
        self.readings: list[tuple[list[int], Reading]] = []
        self.rounds: list[list[Feed]] = []
        self._read_after: list[list[list[int]]] = []
        paths: dict[Branch | None, list[int]] = {None: []}
        left: dict[Branch | None, int] = {None: rng.randint(0, 8)}
        self.room = left[None]

        for _ in range(rng.randint(1, 4)):
            feeds, read_after = ([], []) if self.rounds else ([Feed([], [read])], [[]])
            for _ in range(rng.randint(1, 4)):
                branch = rng.choice(list(paths))
                while not left[branch] or rng.random() < 0.3:
                    left[branch] = 0
                    branch = Branch(branch, rng.randint(1, 6))
                    paths[branch], left[branch] = paths[branch.parent], branch.room
                    self.room += branch.room
                tokens = rng.choices(range(vocabulary), k=rng.randint(1, left[branch]))
                reads = rng.randint(0, len(tokens))
                left[branch] -= len(tokens)
                path = paths[branch] = paths[branch] + tokens
                feeds.append(Feed(tokens, [read] * reads, branch))
                read_after += [path[: end + 1] for end in range(len(path) - reads, len(path))]
            self.rounds.append(feeds)
            self._read_after.append(read_after)
        self.max_tokens = max(map(len, paths.values()))
        self.fed_tokens = sum(len(feed.tokens) for feeds in self.rounds for feed in feeds)

    def decode(self, prompt):
        for feeds, paths in zip(self.rounds, self._read_after, strict=True):
            readings = yield feeds
            self.readings += zip((prompt.tolist() + path for path in paths), readings, strict=True)
        return Answer([], "stop")
