"""The prefix tree's shared nodes, recovered in one pass from what each request shares with the one before."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from prefixflow.pipeline.records import WITHHELD, Request

_LARGEST = 200
_SNIPPET_TOKENS = 32
_LEAST_TOKENS = 3
"""A shorter node is a word that some rows happen to begin with."""


@dataclass(slots=True, eq=False)
class Branch:
    """The requests from `first` on, in tree order, share their first `end` tokens."""

    first: int
    end: int
    requests: int = 0
    parent: "Branch | None" = None

    @property
    def start(self) -> int:
        return self.parent.end if self.parent else 0


class TreeWalk:
    def __init__(self) -> None:
        self._open = [Branch(0, 0)]
        self._count = 0

    def step(self, shared: int) -> tuple[Branch, list[Branch]]:
        """Go on to a request that shares so many tokens with the last; after the last of all, pass 0.

        Returns the deepest branch above the last request, and the branches that end with it.
        """
        deepest, closed, first = self._open[-1], [], self._count - 1
        while self._open[-1].end > shared:
            closed.append(self._open.pop())
            first = closed[-1].first
            closed[-1].requests = self._count - first
        if self._open[-1].end < shared:
            deepest = Branch(first, shared) if not closed else deepest
            self._open.append(Branch(first, shared) if closed else deepest)
        for child, parent in zip(closed, [*closed[1:], self._open[-1]], strict=False):
            child.parent = parent
        self._count += 1
        return deepest, closed


class TreeTop:
    """The branches that save the most tokens. One that only sensitive rows have shows just the job's own text."""

    def __init__(self) -> None:
        self._walk = TreeWalk()
        self._last: Request | None = None
        self._sensitive_streak = 0
        self._largest: list[tuple[int, int, int, Branch, list[int], bool]] = []

    def add(self, request: Request | None, shared: int) -> None:
        for branch in self._walk.step(shared)[1]:
            if branch.end - branch.start < _LEAST_TOKENS:
                continue
            saved = (branch.requests - 1) * (branch.end - branch.start)
            if self._last and (len(self._largest) < _LARGEST or saved > self._largest[0][0]):
                end = min(branch.end, branch.start + _SNIPPET_TOKENS)
                shown = min(end, self._last.fixed_tokens) if branch.requests <= self._sensitive_streak else end
                tokens = self._last.tokens()[branch.start : shown].tolist()
                keep = heapq.heappush if len(self._largest) < _LARGEST else heapq.heappushpop
                keep(self._largest, (saved, -branch.first, branch.end, branch, tokens, shown < end))
        self._last = request
        self._sensitive_streak = self._sensitive_streak + 1 if request and request.is_sensitive else 0

    def nodes(self, decode: Callable[[Sequence[int]], str]) -> list[dict[str, Any]]:
        """Ends the walk. Depth first; `depth` counts the listed nodes above."""
        self.add(None, 0)
        nodes, above = [], list[Branch]()
        for *_, branch, tokens, is_cut in sorted(self._largest, key=lambda entry: (-entry[1], entry[2])):
            while above and branch.first >= above[-1].first + above[-1].requests:
                above.pop()
            place = {"depth": len(above), "first_request": branch.first, "requests": branch.requests}
            text = decode(tokens) + WITHHELD if is_cut else decode(tokens)
            nodes.append(place | {"start": branch.start, "tokens": branch.end - branch.start, "text": text})
            above.append(branch)
        return nodes
