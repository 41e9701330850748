"""Which request gets slots next, and how many.

Requests start in depth-first order, with slots for their uncached tokens and the beginning of their answer. An answer
takes more as it grows, so a high limit costs nothing until it is used.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from prefixflow.engine.errors import OutgrownError
from prefixflow.engine.request import Request
from prefixflow.engine.running import Running
from prefixflow.engine.seats import Seats
from prefixflow.engine.slots import Extent
from prefixflow.engine.tree import Bookmark, Node, PrefixTree, Tokens


class Restoration(NamedTuple):
    tokens: int
    write: Callable[[list[Extent]], None]
    """Puts their KV into these slots."""


class Prefixes(Protocol):
    """KV that is kept outside the pool."""

    def find(self, request: Request, held: int) -> Restoration | None:
        """The prompt's tokens from `held` on that need not be computed."""

    def offer(self, request: Request, extents: list[Extent]) -> None:
        """A request with something to keep has ended. These slots have its prompt."""


class Admission:
    def __init__(self, tree: PrefixTree, seats: Seats, spans: Iterator[int], *, share: bool) -> None:
        self.waiting: deque[Request] = deque()
        self.prefixes: Prefixes | None = None
        self.longest: int | None = None
        """A length that no prompt and answer may pass here, whatever the pool holds."""
        self.most_states: int | None = None
        """For a model with recurrent layers: how many of their states fit. A request that runs alone may pass it."""
        self._tree, self._seats, self._spans, self._share = tree, seats, spans, share
        # In depth-first order the next prompt shares most with the last one, so that path is kept for it.
        self._last = Bookmark(tree)
        self._pins: dict[Request, Bookmark] = {}
        """For each follow-up and preempted request, what it shares. These are the first of `waiting`."""
        self._begun: dict[Request, Running] = {}
        """Those of `waiting` whose decoder has started."""
        self._held: dict[int, Node] = {}

    def follow(self, requests: Sequence[Request], released: Iterable[int]) -> None:
        for request in requests:
            self._put_ahead(request).move(self._match(self._tree.path_of(request.prompt, request.fence)))
        for id in released:
            if leaf := self._held.pop(id, None):
                self._tree.release(leaf)

    def admit(self) -> Running | None:
        """The first waiting request, if it fits."""
        while not (admitted := self._place(self.waiting[0])):
            if self._seats or self._held or not self._give_up_a_path():
                return None
        if pin := self._pins.pop(self.waiting.popleft(), None):
            pin.drop()
        return admitted

    def extend(self, running: Running) -> bool:
        """More room for an answer, if the pool has it."""
        if (count := (end := running.wanted_end) - running.room_end) > self._tree.slots.available:
            return False
        running.leaf.extents = running.leaf.extents + self._tree.slots.allocate(count)
        running.room_end = end
        self._seats.forget(running.seat)
        return True

    def preempt(self, running: Running) -> None:
        """It gives up its slots, and goes on ahead of all new requests."""
        running.unseat()
        self._vacate(running)
        self._tree.release(running.leaf)
        self._begun[running.request] = running
        self._put_ahead(running.request)

    def retire(self, running: Running) -> None:
        request, error = running.request, running.generation.completion.error
        if self.prefixes and request.keep and not error:
            path = reversed(list(running.leaf.path()))
            self.prefixes.offer(request, [extent for node in path for extent in node.extents])
        self._vacate(running)
        if request.hold and not isinstance(error, OutgrownError):
            self._held[request.id] = running.leaf
        else:
            self._tree.release(running.leaf)

    def _vacate(self, running: Running) -> None:
        self._seats.release(running.seat)
        if running.leaf.holds > 1 or running.request.hold:
            self._tree.free_room(running.leaf)

    def _put_ahead(self, request: Request) -> Bookmark:
        self.waiting.insert(len(self._pins), request)
        self._pins[request] = pin = Bookmark(self._tree)
        return pin

    def _give_up_a_path(self) -> bool:
        """Only requests that have yet to start fill the pool. The last of them computes its prompt again."""
        marks = [*reversed(self._pins.values())][:-1]
        mark = next((mark for mark in [self._last, *marks] if mark.node is not self._tree.root), None)
        if mark:
            mark.drop()
        return mark is not None

    def _match(self, prompt: Tokens) -> Node:
        # The last token always runs, because its logits are needed.
        match = self._tree.match if self.most_states is None else self._tree.match_saved
        splits, cached = self._tree.splits, match(prompt[: -1 if self._share else 0])
        if self._tree.splits > splits:
            self._seats.split_at(sum(cached.extents[-1]))
        return cached

    def _place(self, request: Request) -> Running | None:
        tree, running = self._tree, self._begun.pop(request, None) or Running(request, self._most_slots(request))
        prompt, end = tree.path_of(request.prompt, request.fence), running.wanted_end
        mark = self._pins.get(request, self._last)
        mark.move(cached := self._match(prompt))
        spare = request.hold if mark is self._last and (self._seats or self._held) else 0
        points = [point for point in request.branch_points if point > cached.end] if self._saves_states else []
        if end - cached.end + spare > tree.slots.available or not self._has_room_for_states(len(points) + 1):
            self._begun[request] = running
            return None
        if self.prefixes and (found := self.prefixes.find(request, cached.end)):
            # Its span is no request's, so its tokens are charged to none.
            cached = tree.grow(cached, prompt[cached.end :][: found.tokens].copy(), 0, next(self._spans))
            cached.is_leaf = False
            mark.move(cached)
            found.write(cached.extents)
        leaf = tree.grow(cached, prompt[cached.end :].copy(), end - len(prompt), next(self._spans))
        mark.move(tree.hold(leaf))
        running.take_seat(leaf, self._seats.take(leaf), end)
        running.state, running.saves = cached.state, [(point, tree.save(leaf, point)) for point in points]
        return running

    @property
    def _saves_states(self) -> bool:
        return self._share and self.most_states is not None

    def _has_room_for_states(self, count: int) -> bool:
        if self.most_states is None or not self._seats:
            return True
        return self._tree.states + len(self._seats) + count <= self.most_states

    def _most_slots(self, request: Request) -> int:
        capacity = self._tree.slots.capacity
        if self.longest and len(request.prompt) + request.decoder.max_tokens > self.longest:
            return min(capacity, self.longest)
        return capacity
