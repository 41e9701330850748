import random

import pytest

from prefixflow.engine.slots import Extent, SlotAllocator, cut


def slots_of(extents):
    return [slot for start, length in extents for slot in range(start, start + length)]


def test_cut_parts_the_slots_in_order_and_leaves_no_empty_extent():
    rng = random.Random(0)
    for _ in range(50):
        extents = [Extent(rng.randint(0, 99), rng.randint(1, 9)) for _ in range(rng.randint(0, 5))]
        for count in range(51):
            head, tail = cut(extents, count)
            assert (slots_of(head), slots_of(tail)) == (slots_of(extents)[:count], slots_of(extents)[count:])
            assert all(extent.length for extent in head + tail)


@pytest.mark.parametrize("capacity", range(1, 65, 3))
def test_no_slot_is_handed_out_twice_and_freed_slots_join_again(capacity):
    rng, allocator, held = random.Random(capacity), SlotAllocator(capacity), []
    for _ in range(200):
        if allocator.available and rng.random() < 0.6:
            count = rng.randint(1, min(allocator.available, 12))
            held.append(allocator.allocate(count))
            assert len(slots_of(held[-1])) == count
        elif held:
            allocator.release(held.pop(rng.randrange(len(held))))
        used = [slot for extents in held for slot in slots_of(extents)]
        assert len(used) == len(set(used) & set(range(capacity))) == capacity - allocator.available
    for extents in held:
        allocator.release(extents)
    assert allocator.allocate(capacity) == [Extent(0, capacity)]


def test_the_lowest_gap_that_fits_is_used_and_gaps_combine_when_none_does():
    allocator = SlotAllocator(12)
    first, _, second, _, third = (allocator.allocate(count) for count in (2, 1, 4, 1, 4))
    allocator.release(first + second + third)
    assert allocator.allocate(3) == [Extent(3, 3)]
    assert allocator.allocate(6) == [Extent(8, 4), Extent(0, 2)]
