"""The prefix tree: the tokens that the KV pool holds, exact to the token and of any depth."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefixflow.engine.slots import Extent, SlotAllocator, cut
from prefixflow.engine.states import State

Tokens = NDArray[np.int32]


class Fence(NamedTuple):
    """From `position` on, a prompt shares only with those that have the same fence."""

    position: int
    owner: str


def tree_order(tokens: Tokens, fence: Fence | None = None) -> bytes:
    """A sort key that puts prompts in the depth-first order of their tree."""
    return fenced(tokens.astype(">i4").tobytes(), fence)


def fenced(order: bytes, fence: Fence | None) -> bytes:
    """A prompt's sort key with its fence in it, as if that were a few tokens that no vocabulary has."""
    if fence is None or (at := 4 * fence.position) >= len(order):
        return order
    return order[:at] + b"\xff" * 4 + hashlib.sha256(fence.owner.encode()).digest()[:16] + order[at:]


def shareable_length(first: Tokens, first_fence: Fence | None, second: Tokens, second_fence: Fence | None) -> int:
    fences = () if first_fence == second_fence else filter(None, (first_fence, second_fence))
    return min([common_length(first, second), *(fence.position for fence in fences)])


def branch_points(shared: Sequence[int], later: Sequence[int] = ()) -> list[list[int]]:
    """For prompts in tree order, the lengths at which later ones part from each, rising.

    `shared` has what each shares with the one before. `later` has the same for any prompts that follow them all.
    """
    points: list[list[int]] = []
    ahead: list[int] = []
    for length in reversed([*shared, *later]):
        points.append(ahead)
        ahead = [point for point in ahead if point < length] + [length] * (length > 0)
    return points[len(later) :][::-1]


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
    """Prompt tokens that it holds, or will once the queued work has run."""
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
    state: State | None = None
    """That of the model's recurrent layers after its last token, if it ends at a branch point."""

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
        self.splits = self.states = 0
        self._stand_ins: dict[tuple[str, int], int] = {}

    def path_of(self, prompt: Tokens, fence: Fence | None) -> Tokens:
        """The prompt as the tree knows it: the token at its fence is replaced by one that only its owner has."""
        if fence is None or fence.position >= len(prompt):
            return prompt
        path, key = prompt.copy(), (fence.owner, prompt.item(fence.position))
        path[fence.position] = self._stand_ins.setdefault(key, ~len(self._stand_ins))
        return path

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

    def match_saved(self, tokens: Tokens) -> Node:
        """The deepest node with a state that `tokens` pass in full. The caller holds it."""
        node = self.root
        while node.end < len(tokens) and (child := node.children.get(tokens.item(node.end))) and child.state:
            if tokens[child.start : child.end].tobytes() != child.prompt.tobytes():
                break
            node = child
        return self.hold(node)

    def save(self, leaf: Node, position: int) -> State:
        """End a node of the leaf's at `position`. Returns its state, for the leaf's row to fill."""
        self.states += 1
        self._split(leaf, position - leaf.start).state = state = State(is_saved=True)
        return state

    def grow(self, parent: Node, prompt: Tokens, room: int, span: int) -> Node:
        """A new leaf for the rest of a prompt, with `room` more slots for its answer. The caller holds it."""
        extents = self.slots.allocate(len(prompt) + room)
        leaf = Node(self.hold(parent), parent.end, len(prompt), extents, prompt, span, is_leaf=True)
        # A repeated prompt runs its last token again, for the logits. The newer leaf takes the older one's place,
        # because it is the one that is kept for the next prompt.
        parent.children[prompt.item(0)] = leaf
        return self.hold(leaf)

    def free_room(self, leaf: Node) -> None:
        """Its answer is over, and its prompt stays."""
        leaf.extents, room = cut(leaf.extents, leaf.length)
        self.slots.release(room)

    def hold(self, node: Node) -> Node:
        node.holds += 1
        return node

    def release(self, node: Node) -> None:
        node.holds -= 1
        while node.holds == 0 and (parent := node.parent):
            self.slots.release(node.extents)
            self.states, node.state = self.states - bool(node.state), None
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


class Bookmark:
    """Keeps one path in the tree."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree, self.node = tree, tree.hold(tree.root)

    def move(self, node: Node) -> None:
        """Takes over a hold on `node`."""
        self._tree.release(self.node)
        self.node = node

    def drop(self) -> None:
        self.move(self._tree.hold(self._tree.root))
