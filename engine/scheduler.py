"""Continuous batching over the prefix tree, in plain integers.

Requests are admitted in depth-first order, each with slots for its uncached tokens and its longest answer, so nothing
is preempted and nothing deadlocks. Work runs in order of admission, so a node is always filled before, or in the same
step as, the tokens below it.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from prefixflow.engine.decoding.decoder import Read, Reading
from prefixflow.engine.request import Completion, Request
from prefixflow.engine.running import Piece, Running
from prefixflow.engine.step import Step, StepBuilder
from prefixflow.engine.tree import Node, PrefixTree


@dataclass(frozen=True, slots=True)
class Batch:
    """A step, and whose work it is."""

    step: Step
    reads: list[Read]
    pieces: list[Piece]


class Scheduler:
    def __init__(self, capacity: int, spans: Iterator[int], *, share: bool, max_tokens: int, max_reads: int) -> None:
        self.max_tokens = max_tokens
        """The token budget of a step."""
        self.max_reads = max_reads
        """The most rows of logits in a step, and the most running requests."""
        self.tree = PrefixTree(capacity)
        self.waiting: deque[Request] = deque()
        self.running: dict[Running, None] = {}
        self._spans = spans
        self._share = share
        # In depth-first order the next prompt shares most with the last one, so that path is kept for it.
        self._last = self.tree.hold(self.tree.root)

    def schedule(self) -> Batch | None:
        """The next step, if any work is ready. Until `commit`, a step that fails can be scheduled again."""
        # Admission splits nodes, so all the work is chosen before any of it is laid out.
        if not (pieces := self._choose()):
            return None
        builder, reads = StepBuilder(), list[Read]()
        add, tokens, logit_rows = builder.add, builder.tokens, builder.logit_rows
        for piece in pieces:
            if piece.position >= piece.node.start:
                add(piece.node, piece.position, piece.tokens)
            else:
                _add_across_splits(builder, piece)
            if len(piece.reads) == 1:
                logit_rows.append(len(tokens) - 1)
            else:
                logit_rows += range(len(tokens) - len(piece.reads), len(tokens))
            reads += piece.reads
        return Batch(builder.build(), reads, pieces)

    def commit(self, batch: Batch) -> None:
        """Count a step that the device has taken."""
        for piece in batch.pieces:
            piece.owner.count(piece)

    def look_ahead(self, batch: Batch) -> None:
        """Queue each pick of a committed batch that its decoder has promised to feed, as `~index`."""
        index = -1
        for piece in batch.pieces:
            index += len(piece.reads)
            if piece.reads and piece.reads[-1].ahead and piece.owner in self.running:
                piece.owner.queue_guess(~index, piece.reads[-1].following())

    def deliver(self, batch: Batch, readings: list[Reading]) -> list[Completion]:
        """Hand a committed batch's readings to the decoders, and return the requests that ended."""
        ended, offset = [], 0
        for piece in batch.pieces:
            running, start = piece.owner, offset
            offset += len(piece.reads)
            # A request that ended may still have had a token in this step.
            if running in self.running and not running.receive(piece, readings[start:offset]):
                self._retire(running)
                ended.append(running.generation.completion)
        return ended

    def _choose(self) -> list[Piece]:
        """The pieces of the next step. The last is cut where a budget ends."""
        chosen, tokens_left, reads_left = list[Piece](), self.max_tokens, self.max_reads
        for running in self._in_order():
            for piece in running.pieces:
                tokens_left -= len(piece.tokens)
                reads_left -= len(piece.reads)
                if tokens_left <= 0 or reads_left <= 0:
                    return [*chosen, running.cut(piece, len(piece.tokens) + min(tokens_left, reads_left))]
                chosen.append(piece)
        return chosen

    def _in_order(self) -> Iterator[Running]:
        """The running requests, then new ones for as long as the caller wants more and they fit."""
        yield from self.running
        while self.waiting and len(self.running) < self.max_reads and (admitted := self._admit(self.waiting[0])):
            self.waiting.popleft()
            self.running[admitted] = None
            yield admitted

    def _admit(self, request: Request) -> Running | None:
        prompt, room = request.prompt, request.decoder.room
        # The last token always runs, because its logits are needed.
        cached = self.tree.match(prompt[: -1 if self._share else 0])
        self._keep(cached)
        if len(prompt) - cached.end + room > self.tree.slots.available:
            return None
        leaf = self.tree.grow(cached, prompt[cached.end :].copy(), room, next(self._spans))
        self._keep(self.tree.hold(leaf))
        return Running(request, leaf)

    def _keep(self, node: Node) -> None:
        self.tree.release(self._last)
        self._last = node

    def _retire(self, running: Running) -> None:
        del self.running[running]
        for branch in running.branches.values():
            self.tree.slots.release(branch.extents)
        self.tree.release(running.leaf)


def _add_across_splits(builder: StepBuilder, piece: Piece) -> None:
    """Add a piece whose first tokens are in its node's ancestors, because a later prompt has split the node."""
    for part in reversed(list(piece.node.path())):
        if inside := piece.tokens[max(0, part.start - piece.position) : max(0, part.end - piece.position)]:
            builder.add(part, max(piece.position, part.start), inside)
