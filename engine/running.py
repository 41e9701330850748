"""An admitted request, and its tokens that wait for the model."""

from collections.abc import Sequence

from prefixflow.engine.decoding.decoder import AS_PROMISED, Feed, Read, Reading
from prefixflow.engine.errors import OutgrownError
from prefixflow.engine.request import Completion, Generation, Request, SpanUse
from prefixflow.engine.states import State, Trail
from prefixflow.engine.tree import Node

FIRST_ROOM = 256
"""Slots that an answer starts with. It then grows by half each time, and by at least so many."""


class Running:
    __slots__ = (
        *("_end", "_fed", "_is_stale", "_readings", "_run_again", "generation", "in_flight", "is_resumed", "leaf"),
        *("position", "reads", "request", "room_end", "searched", "seat", "tokens"),
        *("saves", "state", "stepped_back", "trails"),
    )
    leaf: Node
    seat: int
    room_end: int
    """The position at which its slots end."""
    tokens: Sequence[int]
    """What waits for the model. A pick that the host has not seen is `~i`, for the last step's `i`-th read."""
    reads: Sequence[Read]
    """For the last of those tokens."""
    searched: int
    """Slots after those tokens that a label search needs. One that only seeks the best asks for more as it goes."""
    state: State | None
    """That of recurrent layers, before the first waiting token."""
    saves: Sequence[tuple[int, State]]
    """The branch points in its own part of the prompt."""

    def __init__(self, request: Request, most_slots: int) -> None:
        self.request, self.generation = request, Generation(request)
        self.position = len(request.prompt)
        """Of the first waiting token."""
        self.in_flight = self._run_again = 0
        self.is_resumed = self.stepped_back = False
        self.trails: dict[int, Trail] = {}
        """By slot: the paths of its label search."""
        self._end = min(len(request.prompt) + request.decoder.room, most_slots)
        self._fed: list[int] = []
        """All that follows the prompt, to run again if it is preempted."""
        self._readings: list[Reading] = []
        self._is_stale = False
        """The step in flight has a token of it that the decoder did not want after all."""
        if self._take(self.generation.start()):
            self._fed.clear()
            self._take(Feed((), ()))

    @property
    def wanted_end(self) -> int:
        needed = self.position + len(self.tokens) + self.searched
        return min(self._end, needed + max(FIRST_ROOM, (len(self._fed) + self.searched) // 2))

    def take_seat(self, leaf: Node, seat: int, room_end: int) -> None:
        self.leaf, self.seat, self.room_end = leaf, seat, room_end
        self.tokens = [*self.request.prompt[leaf.start :].tolist(), *self._fed]
        if self.is_resumed:
            self._run_again += self.position - leaf.start
        else:
            completion = self.generation.completion
            completion.span, completion.cached_tokens = leaf.span, leaf.start
        self.position = leaf.start

    def unseat(self) -> None:
        """Call it while the path is still held, and with no step of its own in flight."""
        self._count_uses()
        self.is_resumed, self.stepped_back, self.state, self.saves = True, False, None, ()

    def launch_part(self, tokens: int, reads: int) -> None:
        """The first of its tokens and reads have gone to the model."""
        self.position += tokens
        self.tokens, self.reads = self.tokens[tokens:], self.reads[reads:]

    def receive_part(self, readings: list[Reading]) -> None:
        self._readings += readings

    def launch(self, last_read: int) -> None:
        """All that waited has gone to the model, in a step where its last read has this index."""
        self.position += len(self.tokens)
        self.in_flight += 1
        if self.reads and (read := self.reads[-1]).is_promised and self.position < self._end:
            self.tokens, self.reads = (~last_read,), (read.following(),)
        else:
            self.tokens = ()

    def receive(self, readings: list[Reading]) -> bool:
        """Hand the decoder what it asked for. Returns whether that ended the request."""
        self.in_flight -= 1
        if self._is_stale:
            self._is_stale = False
            return False
        if self._readings:
            readings, self._readings = self._readings + readings, []
        feed = self.generation.advance(readings)
        if feed is AS_PROMISED:
            self._fed.append(readings[-1].token)
            if self.in_flight:
                return False
            self.tokens = (readings[-1].token,)
            return self._has_outgrown()
        if self.in_flight:
            self._is_stale, self.position, self._run_again = True, self.position - 1, self._run_again + 1
        return feed is None or self._take(feed)

    def widen_search(self) -> bool:
        """Its search has filled its room. Returns whether it can ever have more."""
        self.searched = self.room_end - self.position + 1
        return not self._has_outgrown()

    def restart_search(self) -> None:
        """With much more room, so that few searches start over twice."""
        self.in_flight -= 1
        self.searched = min(4 * self.searched, self._end - self.position)

    def finish(self) -> Completion:
        """Call it while the path is still held."""
        completion, prompt_tokens = self.generation.completion, len(self.request.prompt)
        completion.computed_tokens = prompt_tokens - completion.cached_tokens
        completion.decode_tokens += self.position - prompt_tokens + self._run_again
        self._count_uses()
        return completion

    def _take(self, feed: Feed) -> bool:
        """Returns whether it is more than can ever have slots."""
        if feed.replaces_last:
            self._fed.pop()
            self.stepped_back = True
            self.position, self._run_again = self.position - 1, self._run_again + 1
        self.tokens, self.reads = feed.tokens, feed.reads
        search = feed.reads[-1].search if feed.reads else None
        self.searched = 0 if search is None else search.trie.size if search.scores_all else 1
        self._fed += feed.tokens
        return self._has_outgrown()

    def _has_outgrown(self) -> bool:
        if (needed := self.position + len(self.tokens) + self.searched) > self._end:
            self.generation.completion.error = OutgrownError(needed)
        return needed > self._end

    def _count_uses(self) -> None:
        """The spans that its cached tokens came from when it first ran."""
        if self.is_resumed:
            return
        completion, node = self.generation.completion, self.leaf
        used: dict[int, int] = {}
        while parent := node.parent:
            if node.start < completion.cached_tokens:
                used[node.span] = used.get(node.span, 0) + node.length
            node = parent
        completion.uses = list(map(SpanUse._make, reversed(used.items())))
