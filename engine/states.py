"""What recurrent layers remember, as the scheduler sees it: by name only, with no tensor in sight."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(slots=True, eq=False, weakref_slot=True)
class State:
    """The layers' memory after some token. One step fills it, and none changes it, so any number of rows can fork."""

    is_saved: bool = False
    """It stands at a branch point, and outlives the row that fills it."""
    layers: dict[int, Any] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Trail:
    """The layers' inputs along one path of a label search. They are a thousandth of a state, and lead to it again."""

    length: int
    layers: dict[int, Any] = field(default_factory=dict)


class Segment(NamedTuple):
    """A run of a step's tokens that follow one another."""

    tokens: int
    source: State | None = None
    """None at the start of a prompt."""
    target: State | Trail | None = None
    before: Trail | None = None
    """What lies between the source and these tokens."""


def cut_at_saves(
    state: State | None, position: int, count: int, saves: Sequence[tuple[int, State]]
) -> Iterator[Segment]:
    """A row's next `count` tokens. `saves` has the branch points that the row passes, with their states."""
    end = position + count
    for point, saved in saves:
        if position < point <= end:
            yield Segment(point - position, state, saved)
            position, state = point, saved
    if position < end:
        yield Segment(end - position, state, State())
