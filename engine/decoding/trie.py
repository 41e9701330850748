"""A set of labels as a tree of their tokens, in arrays."""

from collections.abc import Collection, Sequence
from itertools import chain, takewhile
from typing import NamedTuple

import numpy as np

TOKEN, DEPTH, TO_FORK, FIRST_WAY, WAY_COUNT = range(5)


class LabelTrie:
    """Built once for a set of labels, and used by every request that has them.

    A node is one token of the labels through it. Node 0 is the end of the prompt, and the others follow depth first,
    so that tokens with no fork among them are neighbors.
    """

    def __init__(self, labels: Sequence[Sequence[int]], end_tokens: Collection[int]) -> None:
        """`labels` are distinct and not empty."""
        self.labels = [list(tokens) for tokens in labels]
        self.end_tokens = sorted(end_tokens)
        self.longest = max(map(len, self.labels))
        tokens, depths, ways = self._walk()
        self.size = len(tokens) - 1
        to_fork = [1] * len(tokens)
        for node in reversed(range(1, self.size)):
            if ways[node] == [(tokens[node + 1], node + 1)]:
                to_fork[node] += to_fork[node + 1]
        counts = np.array(list(map(len, ways)))
        self.nodes = np.array([tokens, depths, to_fork, counts.cumsum() - counts, counts], np.int64)
        """[5, nodes]: its token and depth, the nodes from it to the next fork, and where its `ways` are."""
        self.ways = np.array(list(chain.from_iterable(ways)), np.int64).T
        """[2, ways]: a token that may follow a node, and the node that it is, or `~label` if it ends that label."""

    def _walk(self) -> tuple[list[int], list[int], list[list[tuple[int, int]]]]:
        tokens, depths, path = [0], [0], [0]
        ways: list[list[tuple[int, int]]] = [[]]
        for label, spelling in sorted(enumerate(self.labels), key=lambda pair: pair[1]):
            pairs = zip(path[1:], spelling, strict=False)
            path[1:] = [node for node, _ in takewhile(lambda pair: tokens[pair[0]] == pair[1], pairs)]
            for token in spelling[len(path) - 1 :]:
                ways[path[-1]].append((token, len(tokens)))
                depths.append(len(path))
                path.append(len(tokens))
                tokens.append(token)
                ways.append([])
            ways[path[-1]] += [(end, ~label) for end in self.end_tokens]
        return tokens, depths, ways


class Search(NamedTuple):
    trie: LabelTrie
    scores_all: bool
    """Whether every label is scored, or only as many as it takes to know the best."""
    margin: float = 0
    """Labels whose log-probability is within so much of the best are scored too."""
