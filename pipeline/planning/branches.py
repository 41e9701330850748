"""The prefix tree's shared nodes, recovered in one pass from what each request shares with the one before."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefixflow.engine.step import Indices
from prefixflow.pipeline.planning.columns import RequestColumns
from prefixflow.pipeline.records import WITHHELD, Request

_LARGEST = 200
_SNIPPET_TOKENS = 32
_LEAST_TOKENS = 3
"""A shorter node is a word that some rows happen to begin with."""


@dataclass(slots=True, eq=False)
class Branch:
    """So many `requests` from `first` on, in tree order, share their tokens from `start` to `end`, and all before."""

    first: int
    requests: int
    start: int
    end: int
    parent: "Branch | None" = None


class TreeWalk:
    def __init__(self, least_tokens: int = 1, least_requests: float = 2) -> None:
        """Smaller branches are passed over."""
        self._least_tokens, self._least_requests = least_tokens, least_requests
        self._firsts, self._ends = [0], [0]
        """Of the branches above the last request."""
        self.requests = 0

    def ended(self, shared: Sequence[int]) -> list[Branch]:
        """Go on over requests that each share so many tokens with the one before. After the last of all, pass a 0.

        Returns the branches that they leave, each behind those below it.
        """
        firsts, ends, branches = self._firsts, self._ends, []
        for at, length in enumerate(shared, self.requests):
            first = at - 1
            while ends[-1] > length:
                first, end = firsts.pop(), ends.pop()
                start = length if length > ends[-1] else ends[-1]
                if end - start >= self._least_tokens and at - first >= self._least_requests:
                    branches.append(Branch(first, at - first, start, end))
            if ends[-1] < length:
                firsts.append(first)
                ends.append(length)
        self.requests += len(shared)
        return branches


def deepest_branches(shared: Sequence[int]) -> list[Branch]:
    """For each request the deepest branch above it, which has its `parent`."""
    root, orphans = Branch(0, len(shared), 0, 0), list[Branch]()
    deepest = [root] * len(shared)
    for branch in [*TreeWalk().ended([*shared, 0]), root]:
        end = branch.first + branch.requests
        while orphans and orphans[-1].first >= branch.first:
            (child := orphans.pop()).parent = branch
            deepest[child.first + child.requests : end] = [branch] * (end - child.first - child.requests)
            end = child.first
        deepest[branch.first : end] = [branch] * (end - branch.first)
        orphans.append(branch)
    return deepest


class TreeTop:
    """The branches that save the most tokens. One that only sensitive rows have shows just the job's own text."""

    def __init__(self) -> None:
        self._walk = TreeWalk(_LEAST_TOKENS)
        self._last: Request | None = None
        self._last_open = -1
        """The place of the latest request that is not sensitive."""
        self._largest: list[tuple[int, int, int, Branch, list[int], bool]] = []

    def add(self, part: RequestColumns, shared: Indices) -> None:
        places = np.where(part.numbers("is_sensitive"), -1, self._walk.requests + np.arange(len(part)))
        last_open = np.maximum.accumulate(np.append(self._last_open, places)).tolist()
        self._note(shared.tolist(), lambda at: part.request(at - 1) if at else self._last, last_open)
        self._last, self._last_open = part.request(-1), last_open[-1]

    def _note(self, shared: list[int], before: Callable[[int], Request | None], last_open: Sequence[int]) -> None:
        """`before` and `last_open` tell of what comes ahead of each of these requests."""
        offset = self._walk.requests
        for branch in self._walk.ended(shared):
            saved, at = (branch.requests - 1) * (branch.end - branch.start), branch.first + branch.requests - offset
            if (len(self._largest) < _LARGEST or saved > self._largest[0][0]) and (last := before(at)):
                end = min(branch.end, branch.start + _SNIPPET_TOKENS)
                shown = min(end, last.fixed_tokens) if last_open[at] < branch.first else end
                tokens = last.tokens()[branch.start : shown].tolist()
                keep = heapq.heappush if len(self._largest) < _LARGEST else heapq.heappushpop
                keep(self._largest, (saved, -branch.first, branch.end, branch, tokens, shown < end))

    def nodes(self, decode: Callable[[Sequence[int]], str]) -> list[dict[str, Any]]:
        """Ends the walk. Depth first; `depth` counts the listed nodes above."""
        self._note([0], lambda _: self._last, [self._last_open])
        nodes, above = [], list[Branch]()
        for *_, branch, tokens, is_cut in sorted(self._largest, key=lambda entry: (-entry[1], entry[2])):
            while above and branch.first >= above[-1].first + above[-1].requests:
                above.pop()
            place = {"depth": len(above), "first_request": branch.first, "requests": branch.requests}
            text = decode(tokens) + WITHHELD if is_cut else decode(tokens)
            nodes.append(place | {"start": branch.start, "tokens": branch.end - branch.start, "text": text})
            above.append(branch)
        return nodes
