"""Classification: the label that the model is likeliest to write in full and then stop.

Greedy decoding under a constraint does not find it, because a likely first token can lead to an unlikely label.
"""

import heapq
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby

from prefixflow.engine.decoding.decoder import Answer, Branch, Decoding, Feed, Read, Reading
from prefixflow.engine.tree import Tokens

_LIKELY = math.log(0.2)
"""A path this likely is followed to its next fork in one step. Others go a token at a time, and are mostly dropped."""
_STEPS_TO_WIDEN = 6
"""A search follows one more path at once after each this many steps, so that no row keeps a batch waiting."""


@dataclass(slots=True, eq=False)
class _Edge:
    """Tokens with no fork among them. Requests share the branch as a name; each has its own KV for it."""

    tokens: Sequence[int]
    branch: Branch | None
    label: int | None = None
    """The label that ends with it."""
    children: list["_Edge"] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    """After each token: the next one, and after the last, each child's first and then the end tokens."""


class LabelTrie:
    """Built once for a set of labels, and used by every request that has them."""

    def __init__(self, labels: Sequence[Sequence[int]], end_tokens: Collection[int]) -> None:
        """`labels` are distinct and not empty."""
        self.labels = [list(tokens) for tokens in labels]
        self.end_tokens = sorted(end_tokens)
        self.root = _Edge((), None)
        self.edges: list[_Edge] = []
        """Depth first, from the root."""
        pending = [(self.root, sorted(range(len(labels)), key=self.labels.__getitem__), 0)]
        while pending:
            edge, members, depth = pending.pop()
            self.edges.append(edge)
            pending += self._grow(edge, members, depth)
        self.size = sum(len(edge.tokens) for edge in self.edges)
        self.longest = max(map(len, self.labels))

    def answer(self, logprobs: dict[int, float]) -> Answer:
        ranked = dict(sorted(logprobs.items(), key=lambda pair: (-pair[1], pair[0])))
        return Answer(self.labels[next(iter(ranked))] + self.end_tokens[:1], "stop", ranked)

    def _grow(self, edge: _Edge, members: list[int], depth: int) -> list[tuple[_Edge, list[int], int]]:
        """Give an edge its children. `members` are the labels through it, sorted, and `depth` is where it ends."""
        if len(self.labels[members[0]]) == depth:
            edge.label, *members = members
        below = []
        for _, grouped in groupby(members, key=lambda label: self.labels[label][depth]):
            group = list(grouped)
            first, last = self.labels[group[0]], self.labels[group[-1]]
            end = next((at for at in range(depth, len(first)) if first[at] != last[at]), len(first))
            edge.children.append(_Edge(first[depth:end], Branch(edge.branch, end - depth)))
            below.append((edge.children[-1], group, end))
        ways_on = [child.tokens[0] for child in edge.children] + (self.end_tokens if edge.label is not None else [])
        edge.reads = [*(Read(scored=(token,)) for token in edge.tokens[1:]), Read(scored=ways_on)]
        return below


def _ways_on(edge: _Edge, logprob: float, reading: Reading) -> Iterator[tuple[float, _Edge | int]]:
    """From the reading after an edge: each child, and the label that ends there, with its path's log-probability."""
    for child, next_logprob in zip(edge.children, reading.logprobs, strict=False):
        yield logprob + next_logprob, child
    if edge.label is not None:
        ends = reading.logprobs[len(edge.children) :]
        best = max(ends)
        yield logprob + best + math.log(sum(math.exp(end - best) for end in ends if end > -math.inf) or 1), edge.label


@dataclass(frozen=True, slots=True)
class _TrieDecoder:
    trie: LabelTrie

    @property
    def max_tokens(self) -> int:
        return self.trie.longest + 1

    @property
    def room(self) -> int:
        return self.trie.size


class LabelScores(_TrieDecoder):
    """Every label's probability, from one pass over the whole trie."""

    def decode(self, prompt: Tokens) -> Decoding:
        edges = self.trie.edges
        readings = iter((yield [Feed(edge.tokens, edge.reads, edge.branch) for edge in edges]))
        found: dict[_Edge | int, float] = {self.trie.root: 0.0}
        for edge in edges:
            logprob = found[edge] + sum(next(readings).logprobs[0] for _ in edge.tokens[1:])
            found |= {way: value for value, way in _ways_on(edge, logprob, next(readings))}
        return self.trie.answer({label: value for label, value in found.items() if isinstance(label, int)})


class LabelSearch(_TrieDecoder):
    """The exact winner, by best-first search: a path only loses probability, so none below a finished label can win."""

    def decode(self, prompt: Tokens) -> Decoding:
        frontier: list[tuple[float, int, _Edge, int]] = []
        """Minus the log-probability of a path up to its next token; a tie-breaker; its edge; the tokens already fed."""
        serial, best, best_logprob = count(), 0, -math.inf
        moves = [(0.0, self.trie.root, 0, 1)]
        for step in count():
            readings = iter((yield [Feed(e.tokens[fed:end], e.reads[fed:end], e.branch) for _, e, fed, end in moves]))
            for logprob, edge, fed, end in moves:
                logprob += sum(next(readings).logprobs[0] for _ in range(fed, min(end, len(edge.reads) - 1)))
                if end < len(edge.reads):
                    heapq.heappush(frontier, (-logprob, next(serial), edge, end))
                    continue
                for value, way in _ways_on(edge, logprob, next(readings)):
                    if isinstance(way, _Edge):
                        heapq.heappush(frontier, (-value, next(serial), way, 0))
                    elif value > best_logprob:
                        best, best_logprob = way, value

            moves = []
            while frontier and -frontier[0][0] > best_logprob and len(moves) <= step // _STEPS_TO_WIDEN:
                cost, _, edge, fed = heapq.heappop(frontier)
                moves.append((-cost, edge, fed, len(edge.tokens) if -cost > _LIKELY else fed + 1))
            if not moves:
                break
        return self.trie.answer({best: best_logprob})
