"""The prefix tree: the tokens that the KV pool holds, exact to the token and of any depth."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from prefixflow.engine.slots import Extent, SlotAllocator, cut

Tokens = NDArray[np.int32]


def tree_order(tokens: Tokens) -> bytes:
    """A sort key that puts prompts in the depth-first order of their tree."""
    return tokens.astype(">i4").tobytes()


def common_length(first: Tokens, second: Tokens) -> int:
    """How many tokens the two begin with in common."""
    length = min(len(first), len(second))
    if length == 0:
        return 0
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return index if differs[index] else length


@dataclass(slots=True, eq=False)
class Node:
    """A run of tokens that every path through it shares."""

    parent: "Node | None"
    start: int
    """The position of its first token."""
    length: int
    """Tokens that it holds, or will once the queued work has run."""
    extents: list[Extent]
    """Its slots. A leaf has more than `length`: the rest is room for the answer."""
    prompt: Tokens = field(default_factory=lambda: np.empty(0, np.int32))
    """The leading tokens that later prompts may share. Answers are never shared."""
    span: int = 0
    """Names the computation that filled it. Both halves of a split node keep it."""
    is_leaf: bool = False
    """It ends one request's prompt, so that request's answer may follow in it."""
    holds: int = 0
    """Its children, plus whoever holds it directly."""
    children: dict[int, "Node"] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.start + self.length

    def path(self) -> Iterator["Node"]:
        """This node and its ancestors, upward, without the empty root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


class PrefixTree:
    """Nodes with reference counts: a node's slots are freed when its last hold goes."""

    def __init__(self, capacity: int) -> None:
        self.slots = SlotAllocator(capacity)
        self.root = Node(None, start=0, length=0, extents=[])
        self.splits = 0

    def match(self, tokens: Tokens) -> Node:
        """The node that ends where `tokens` leave the tree, split from a longer one if need be. The caller holds it."""
        node, end = self.root, 0
        while end < len(tokens) and (child := node.children.get(tokens.item(end))):
            ahead = tokens[end : end + len(child.prompt)]
            # Comparing bytes is the cheap way to pass a node that matches in full, as most do.
            if child.is_leaf or ahead.tobytes() != child.prompt.tobytes():
                node = self._split(child, common_length(child.prompt, ahead))
                break
            node, end = child, end + len(ahead)
        return self.hold(node)

    def grow(self, parent: Node, prompt: Tokens, room: int, span: int) -> Node:
        """A new leaf for the rest of a prompt, with `room` more slots for its answer. The caller holds it."""
        extents = self.slots.allocate(len(prompt) + room)
        leaf = Node(self.hold(parent), parent.end, len(prompt), extents, prompt, span, is_leaf=True)
        # A repeated prompt runs its last token again, for the logits. The newer leaf takes the older one's place,
        # because it is the one that is kept for the next prompt.
        parent.children[prompt.item(0)] = leaf
        return self.hold(leaf)

    def hold(self, node: Node) -> Node:
        node.holds += 1
        return node

    def release(self, node: Node) -> None:
        node.holds -= 1
        while node.holds == 0 and (parent := node.parent):
            self.slots.release(node.extents)
            if len(node.prompt) and parent.children.get(first := int(node.prompt[0])) is node:
                del parent.children[first]
            node = parent
            node.holds -= 1

    def _split(self, node: Node, count: int) -> Node:
        """Move a node's first `count` tokens into a new parent. The node stays what its holders point at."""
        assert node.parent is not None
        self.splits += 1
        head, node.extents = cut(node.extents, count)
        upper = Node(node.parent, node.start, count, head, node.prompt[:count], node.span, holds=1)
        node.parent.children[int(node.prompt[0])] = upper
        node.parent, node.start, node.length, node.prompt = upper, upper.end, node.length - count, node.prompt[count:]
        if len(node.prompt):
            upper.children[int(node.prompt[0])] = node
        return upper
