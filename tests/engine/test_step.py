from dataclasses import astuple

from prefixflow.engine.slots import Extent
from prefixflow.engine.step import StepBuilder
from prefixflow.engine.tree import Node


def blocks_of(step):
    """Each block as (first query, end query, slot, length, position)."""
    return sorted(zip(*astuple(step.blocks), strict=True))


def test_a_shared_node_is_one_block_for_all_queries_below_it():
    system = Node(None, 0, 10, [Extent(0, 10)])
    document = Node(system, 10, 5, [Extent(10, 5)])
    builder = StepBuilder()
    builder.add(Node(document, 15, 2, [Extent(20, 4)]), 15, [7, 8])
    builder.add(Node(document, 15, 3, [Extent(30, 4)]), 17, [9])
    builder.add(Node(system, 10, 1, [Extent(40, 4)]), 10, [6])
    assert blocks_of(builder.build()) == [
        (0, 2, 20, 2, 15),
        (0, 3, 10, 5, 10),
        (0, 4, 0, 10, 0),
        (2, 3, 30, 3, 15),
        (3, 4, 40, 1, 10),
    ]


def test_tokens_are_written_across_a_nodes_extents_and_its_unused_room_is_not_read():
    builder = StepBuilder()
    builder.add(Node(None, 0, 5, [Extent(8, 3), Extent(0, 4), Extent(20, 2)]), 2, [4, 5, 6])
    step = builder.build()
    assert (step.slots.tolist(), step.positions.tolist()) == ([10, 0, 1], [2, 3, 4])
    assert blocks_of(step) == [(0, 3, 0, 2, 3), (0, 3, 8, 3, 0)]
