"""Picks the prefixes whose KV is worth keeping for later runs: long ones that many rows use.

The prefix cache then cuts each down to the job's own text.
"""

from array import array
from collections.abc import Sequence

import numpy as np

from prefixflow.pipeline.planning.branches import TreeWalk
from prefixflow.pipeline.planning.shards import Ordered

LEAST_TOKENS = 256
_LEAST_ROWS, _LEAST_SHARE = 4, 0.05


class PrefixPicker:
    def __init__(self, requests: int) -> None:
        self._walk = TreeWalk(least_requests=max(_LEAST_ROWS, _LEAST_SHARE * requests))
        self._rows = array("q")
        self._lengths: dict[int, int] = {}

    def add(self, requests: Sequence[Ordered]) -> None:
        """The next ones in tree order."""
        self._rows.extend([request.row for request, _ in requests])
        self._note([shared for _, shared in requests])

    def chosen(self) -> list[tuple[int, int]]:
        """Ends the walk. Each is a request's place in tree order, and how many of its tokens to keep."""
        self._note([0])
        return sorted(self._lengths.items())

    def _note(self, shared: list[int]) -> None:
        for branch in self._walk.ended(shared):
            rows = self._rows[branch.first : branch.first + branch.requests]
            if branch.end >= LEAST_TOKENS and len(np.unique(rows)) >= _LEAST_ROWS:
                self._lengths[branch.first] = max(branch.end, self._lengths.get(branch.first, 0))
