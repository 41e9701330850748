"""How many branches may be open at once on a server whose cache may be too small for all that are in flight."""

import math

from prefixflow.pipeline.backends.server.branches import Branch, Pending
from prefixflow.pipeline.records import Answer

_FIRST_GROWTH, _LATER_GROWTH, _AFTER_A_MISS = 0.25, 0.02, 0.6


class Width:
    """It grows with each branch that closes, and shrinks when a follower finds its prefix evicted.

    A branch is open from its first request to its last answer.
    """

    def __init__(self, least: float) -> None:
        self._least = self._width = least
        self._growth, self._is_reached = _FIRST_GROWTH, False
        self._unanswered: dict[Branch, int] = {}
        self._excused: set[Branch] = set()
        """Those that were open at the last miss."""
        self._shortest_hit = math.inf
        """A server that caches in large blocks, or not at all, misses shorter branches however few are open."""

    def allows_another(self, last: Branch | None) -> bool:
        """`last` is the branch of the request before, whose path is not counted."""
        self._is_reached = len(self._unanswered.keys() - set(last.path() if last else ())) >= int(self._width)
        return not self._is_reached

    def enter(self, pending: Pending) -> None:
        for branch in pending.branch.path() if pending.branch else ():
            self._unanswered[branch] = self._unanswered.get(branch, 0) + 1

    def leave(self, pending: Pending, answer: Answer) -> None:
        path = list(pending.branch.path()) if pending.branch else []
        if answer.prompt_tokens and (followed := next((each for each in path if each not in pending.leads), None)):
            self._note(followed, answer.cached_tokens * pending.request.length / answer.prompt_tokens)
        for branch in path:
            self._unanswered[branch] -= 1
            if not self._unanswered[branch]:
                del self._unanswered[branch]
                self._width += self._growth * (self._is_reached and branch not in self._excused)

    def _note(self, branch: Branch, cached: float) -> None:
        own = branch.end - (branch.parent.end if branch.parent else 0)
        if cached > branch.end - own / 2:
            self._shortest_hit = min(self._shortest_hit, own)
        elif own >= self._shortest_hit and branch not in self._excused:
            self._width, self._growth = max(self._least, self._width * _AFTER_A_MISS), _LATER_GROWTH
            self._excused = set(self._unanswered)
