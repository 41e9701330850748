"""Which slots of the KV pool are free. A slot holds one token's keys and values in every layer."""

from bisect import bisect
from typing import NamedTuple


class Extent(NamedTuple):
    """A run of neighboring slots."""

    start: int
    length: int


def cut(extents: list[Extent], count: int) -> tuple[list[Extent], list[Extent]]:
    """Part `extents` into their first `count` slots and the rest."""
    for index, (start, length) in enumerate(extents):
        if count == 0:
            return extents[:index], extents[index:]
        if count < length:
            head, tail = Extent(start, count), Extent(start + count, length - count)
            return [*extents[:index], head], [tail, *extents[index + 1 :]]
        count -= length
    return extents, []


class SlotAllocator:
    """Hands out low slots first, so that the pool's untouched end never becomes resident memory."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.available = capacity
        self._free = [Extent(0, capacity)]

    def allocate(self, count: int) -> list[Extent]:
        """Take `count` of the available slots: in one piece if a gap is large enough, else from the largest gaps."""
        self.available -= count
        for index, gap in enumerate(self._free):
            if gap.length == count:
                return [self._free.pop(index)]
            if gap.length > count:
                self._free[index] = Extent(gap.start + count, gap.length - count)
                return [Extent(gap.start, count)] if count else []
        taken, rest = cut(sorted(self._free, key=lambda gap: -gap.length), count)
        self._free = sorted(rest)
        return taken

    def release(self, extents: list[Extent]) -> None:
        free = self._free
        for start, length in extents:
            self.available += length
            first = last = bisect(free, (start, 0))
            end = start + length
            if first > 0 and sum(free[first - 1]) == start:
                first -= 1
                start = free[first].start
            if last < len(free) and free[last].start == end:
                end += free[last].length
                last += 1
            free[first:last] = [Extent(start, end - start)]
