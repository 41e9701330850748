"""An admitted request, and its tokens that wait for the model."""

from collections.abc import Sequence

from prefixflow.engine.decoding.decoder import AS_PROMISED, Read, Reading
from prefixflow.engine.request import Completion, Generation, Request, SpanUse
from prefixflow.engine.tree import Node


class Running:
    __slots__ = (
        *("_end", "_in_flight", "_is_stale", "_readings", "_wasted"),
        *("generation", "leaf", "position", "reads", "request", "seat", "tokens"),
    )

    def __init__(self, request: Request, leaf: Node, seat: int) -> None:
        self.generation = Generation(request, leaf.span)
        self.request, self.leaf, self.seat = request, leaf, seat
        feed = self.generation.start()
        self.tokens: Sequence[int] = [*request.prompt[leaf.start :].tolist(), *feed.tokens]
        """What waits for the model. A pick that the host has not seen is `~i`, for the last step's `i`-th read."""
        self.reads: Sequence[Read] = feed.reads
        """For the last of those tokens."""
        self.position = self.generation.completion.cached_tokens = leaf.start
        """Of the first of them."""
        self._end = len(request.prompt) + request.decoder.room
        self._readings: list[Reading] = []
        self._in_flight = self._wasted = 0
        self._is_stale = False
        """The step in flight has a token of it that the decoder did not want after all."""

    def launch_part(self, tokens: int, reads: int) -> None:
        """The first of its tokens and reads have gone to the model."""
        self.position += tokens
        self.tokens, self.reads = self.tokens[tokens:], self.reads[reads:]

    def receive_part(self, readings: list[Reading]) -> None:
        self._readings += readings

    def launch(self, last_read: int) -> None:
        """All that waited has gone to the model, in a step where its last read has this index."""
        self.position += len(self.tokens)
        self._in_flight += 1
        if self.reads and (read := self.reads[-1]).is_promised and self.position < self._end:
            self.tokens, self.reads = (~last_read,), (read.following(),)
        else:
            self.tokens = ()

    def receive(self, readings: list[Reading]) -> bool:
        """Hand the decoder what it asked for. Returns whether that ended the request."""
        self._in_flight -= 1
        if self._is_stale:
            self._is_stale = False
            return False
        if self._readings:
            readings, self._readings = self._readings + readings, []
        feed = self.generation.advance(readings)
        if feed is AS_PROMISED:
            if not self._in_flight:
                self.tokens = (readings[-1].token,)
            return False
        if self._in_flight:
            self._is_stale, self.position, self._wasted = True, self.position - 1, self._wasted + 1
        if feed is None:
            return True
        self.tokens, self.reads = feed.tokens, feed.reads
        return False

    def finish(self) -> Completion:
        """The completion, with the spans that its cached tokens came from. Call it while the path is still held."""
        completion, prompt_tokens = self.generation.completion, len(self.request.prompt)
        cached = completion.cached_tokens
        completion.computed_tokens = prompt_tokens - cached
        completion.decode_tokens += self.position - prompt_tokens + self._wasted
        used: dict[int, int] = {}
        node = self.leaf
        while parent := node.parent:
            if node.start < cached:
                used[node.span] = used.get(node.span, 0) + node.length
            node = parent
        completion.uses = list(map(SpanUse._make, reversed(used.items())))
        return completion
