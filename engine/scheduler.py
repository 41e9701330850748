"""Continuous batching over the prefix tree, in plain integers.

Requests are admitted in depth-first order, each with slots for its uncached tokens and its longest answer, so nothing
is preempted and nothing deadlocks. Work runs in order of admission, so a node is always filled before, or in the same
step as, the tokens below it.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prefixflow.engine.decoding.decoder import Branch, Feed, Read, Reading
from prefixflow.engine.request import Completion, Generation, Request, SpanUse
from prefixflow.engine.slots import cut
from prefixflow.engine.step import Step, StepBuilder
from prefixflow.engine.tree import Node, PrefixTree


@dataclass(slots=True)
class Piece:
    """Tokens that wait for the model."""

    node: Node
    position: int
    tokens: Sequence[int]
    reads: Sequence[Read]
    """For the last tokens."""


class Running:
    """An admitted request."""

    __slots__ = ("branches", "generation", "leaf", "pieces", "prompt_length", "readings")

    def __init__(self, request: Request, leaf: Node) -> None:
        self.generation = Generation(request, leaf.span)
        self.leaf = leaf
        self.prompt_length = leaf.end
        self.branches: dict[Branch, Node] = {}
        self.readings: list[Reading] = []
        self.pieces = deque([Piece(leaf, leaf.start, leaf.prompt.tolist(), ())])
        used = {node.span: node.end for node in reversed(list(leaf.path())[1:])}
        starts = [0, *used.values()]
        self.generation.completion.cached_tokens = leaf.start
        self.generation.completion.uses = [SpanUse(s, end - starts[i]) for i, (s, end) in enumerate(used.items())]
        self.queue(self.generation.start())

    def queue(self, feeds: Sequence[Feed]) -> None:
        for feed in feeds:
            tokens, reads = feed.tokens, feed.reads
            if len(reads) > len(tokens):
                self.pieces[0].reads, reads = reads[:1], reads[1:]
            if tokens:
                node = self.leaf if feed.branch is None else self._node(feed.branch)
                self.pieces.append(Piece(node, node.start + node.length, tokens, reads))
                node.length += len(tokens)

    def _node(self, branch: Branch) -> Node:
        """A branch's node. A new one takes its slots from the far end of the leaf's room."""
        if branch not in self.branches:
            parent = self.leaf if branch.parent is None else self._node(branch.parent)
            kept = sum(extent.length for extent in self.leaf.extents) - branch.room
            self.leaf.extents, extents = cut(self.leaf.extents, kept)
            self.branches[branch] = Node(parent, parent.end, 0, extents)
        return self.branches[branch]


@dataclass(frozen=True, slots=True)
class Batch:
    """A step, and whose work it is."""

    step: Step
    reads: list[Read]
    shares: dict[Running, int]
    """Each request in it, with its number of tokens."""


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

    def schedule(self) -> Batch:
        """The next step. Nothing counts as done until `commit`, so a step that fails can be scheduled again."""
        # Admission splits nodes, so all the work is chosen before any of it is laid out.
        chosen = list(self._choose())
        builder, reads, shares = StepBuilder(), list[Read](), dict[Running, int]()
        for running, piece, count in chosen:
            first, unread = len(builder.tokens), len(piece.tokens) - len(piece.reads)
            if count > unread:
                builder.logit_rows += range(first + unread, first + count)
                reads += piece.reads[: count - unread]
            _add(builder, piece.node, piece.position, piece.tokens[:count])
            shares[running] = shares.get(running, 0) + count
        return Batch(builder.build(), reads, shares)

    def commit(self, batch: Batch, readings: list[Reading]) -> list[Completion]:
        """Count a step that ran, hand its readings to the decoders, and return the requests that ended."""
        ended, offset = [], 0
        for running, count in batch.shares.items():
            completion, pieces = running.generation.completion, running.pieces
            while count:
                piece = pieces.popleft()
                done = min(count, len(piece.tokens))
                read = max(0, done - len(piece.tokens) + len(piece.reads))
                if done < len(piece.tokens):
                    pieces.appendleft(Piece(piece.node, piece.position + done, piece.tokens[done:], piece.reads[read:]))
                if piece.position < running.prompt_length:
                    completion.computed_tokens += done
                else:
                    completion.decode_tokens += done
                running.readings += readings[offset : offset + read]
                offset, count = offset + read, count - done
            if not pieces:
                running.queue(running.generation.advance(running.readings))
                running.readings = []
            if not pieces:
                self._retire(running)
                ended.append(completion)
        return ended

    def _choose(self) -> Iterator[tuple[Running, Piece, int]]:
        """The pieces of the next step, each with how many of its tokens fit the budgets."""
        tokens_left, reads_left = self.max_tokens, self.max_reads
        for running in self._in_order():
            for piece in running.pieces:
                unread = len(piece.tokens) - len(piece.reads)
                count = min(len(piece.tokens), tokens_left, unread + reads_left)
                yield running, piece, count
                tokens_left -= count
                reads_left -= max(0, count - unread)
                if not tokens_left or not reads_left:
                    return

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


def _add(builder: StepBuilder, node: Node, position: int, tokens: Sequence[int]) -> None:
    """Add a piece, whose first tokens are in its node's ancestors if a later prompt has split the node."""
    if position >= node.start:
        builder.add(node, position, tokens)
        return
    for part in reversed(list(node.path())):
        if inside := tokens[max(0, part.start - position) : max(0, part.end - position)]:
            builder.add(part, max(position, part.start), inside)
