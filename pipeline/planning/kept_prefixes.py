"""Picks the prefixes whose KV is worth keeping for later runs: long ones that many rows use.

The prefix cache then cuts each down to the job's own text.
"""

from array import array

import numpy as np

from prefixflow.pipeline.planning.branches import TreeWalk
from prefixflow.pipeline.planning.shards import Ordered

LEAST_TOKENS = 256
_LEAST_ROWS, _LEAST_SHARE = 4, 0.05


class PrefixPicker:
    def __init__(self, requests: int) -> None:
        self._least_requests = max(_LEAST_ROWS, _LEAST_SHARE * requests)
        self._walk = TreeWalk()
        self._rows = array("q")
        self._lengths: dict[int, int] = {}

    def note(self, ordered: Ordered) -> Ordered:
        """Takes each request, in tree order, and gives it back."""
        self._step(ordered[1])
        self._rows.append(ordered[0].row)
        return ordered

    def chosen(self) -> list[tuple[int, int]]:
        """Ends the walk. Each is a request's place in tree order, and how many of its tokens to keep."""
        self._step(0)
        return sorted(self._lengths.items())

    def _step(self, shared: int) -> None:
        for branch in self._walk.step(shared)[1]:
            if branch.end < LEAST_TOKENS or branch.requests < self._least_requests:
                continue
            if len(np.unique(self._rows[branch.first : branch.first + branch.requests])) >= _LEAST_ROWS:
                self._lengths[branch.first] = max(branch.end, self._lengths.get(branch.first, 0))
