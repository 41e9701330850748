"""Which requests may go now. A server caches a prefix only once it has read it, so one request leads the others."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from prefixflow.pipeline.backends.server.dialect import Place
from prefixflow.pipeline.prices.catalog import CacheRules
from prefixflow.pipeline.prices.replay import is_worth_marking
from prefixflow.pipeline.prompts.messages import Message
from prefixflow.pipeline.prompts.provider import ProviderChat
from prefixflow.pipeline.records import Request

_NEAR_CHARACTERS = 200
"""A breakpoint moves back so far to reach the end of a line, where cutting the text changes no token."""


@dataclass(eq=False)
class Branch:
    """A prefix that is worth caching."""

    end: int
    parent: "Branch | None"
    place: Place | None
    name: str
    is_cached: bool = False
    waiting: list["Pending"] = field(default_factory=list)
    replica: int | None = None
    sent: int = 0

    def path(self) -> Iterator["Branch"]:
        """Upward."""
        yield self
        yield from self.parent.path() if self.parent else ()


@dataclass(eq=False)
class Pending:
    """A request that has no answer yet."""

    request: Request
    branch: Branch | None
    """The deepest that it is in."""
    leads: list[Branch]
    failures: int = 0
    sendings: int = 0
    not_before: float = 0
    without: set[str] = field(default_factory=set)
    """Fields that the server has refused for this request."""


class Branches:
    def __init__(self, rules: CacheRules | None, chat: ProviderChat) -> None:
        """Without `rules`, every request may go at once."""
        self._rules, self._chat = rules, chat
        self.last: Branch | None = None
        """The deepest branch of the last request."""

    def add(self, request: Request, shared: int, *, waits: bool = True) -> tuple[Pending, bool]:
        """Takes the requests in tree order, each with what it shares with the last. Says whether it may go now."""
        while self.last and self.last.end > shared:
            self.last = self.last.parent
        above, leads = self.last, []
        for end in request.branch_points or () if self._rules else ():
            if self._rules and is_worth_marking(end, self.last.end if self.last else 0, self._rules):
                leads.append(branch := self._branch(request, end))
                self.last = branch
        pending = Pending(request, self.last, leads)
        if waits and above and not above.is_cached:
            above.waiting.append(pending)
        return pending, above is None or above.is_cached

    def release(self, answered: Pending) -> list[Pending]:
        """The requests that waited for it."""
        freed: list[Pending] = []
        for branch in answered.leads:
            freed += branch.waiting
            branch.is_cached, branch.waiting = True, []
        return freed

    def breakpoints(self, pending: Pending) -> list[Place]:
        places = (branch.place for branch in pending.branch.path()) if pending.branch and self._rules else ()
        return list(dict.fromkeys(filter(None, places)))[: self._rules.breakpoints if self._rules else 0]

    def _branch(self, request: Request, end: int) -> Branch:
        place = None
        if self._rules and self._rules.breakpoints:
            messages = json.loads(request.conversation or "")[0]
            place = _at_a_break(messages, *self._chat.place_of(messages, request.length - end))
        # Estimated tokens are numbered anew in each run, so a name that lasts comes from the text.
        opening = ascii((request.tenant, (request.conversation or "")[:end]))
        return Branch(end, self.last, place, hashlib.sha256(opening.encode()).hexdigest()[:32])


def _at_a_break(messages: list[Message], index: int, character: int) -> Place | None:
    """The last good place up to there. Neither side of a cut may be blank."""
    text = messages[index]["content"]
    if character < len(text) or not text.strip():
        start = max(0, character - _NEAR_CHARACTERS)
        cut = text.rfind("\n", start, character) + 1 or (text.rfind(" ", start, character) if start else 0)
        character = character if cut < 0 else cut
        if not (text[:character].strip() and text[character:].strip()):
            return _at_a_break(messages, index - 1, len(messages[index - 1]["content"])) if index else None
    return index, character
