import itertools
import mmap
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from prefixflow.engine.attention.backend import Scoring
from prefixflow.engine.attention.reference import ReferenceAttention
from prefixflow.engine.kv import LayerShape
from prefixflow.engine.ops import Rotation
from prefixflow.engine.slots import Extent
from prefixflow.engine.step import StepBuilder
from prefixflow.engine.tree import Node
from tests.engine.attention.trees import TOLERANCE, random_layer, random_step
from tests.engine.devices import KERNEL_DEVICES

pytest.importorskip("triton")

from prefixflow.engine.attention import tiled
from prefixflow.engine.attention.tile_shapes import Kernel
from prefixflow.engine.attention.tiled import TiledAttention
from prefixflow.engine.kernels.layers import TritonOps

pytestmark = pytest.mark.parametrize("device", KERNEL_DEVICES)

# Query heads, KV heads and scoring.
LAYERS = {
    "grouped heads": (4, 2, {}),
    "a KV head each": (2, 2, {}),
    "groups of three": (6, 2, {}),
    "a group wider than a narrow tile": (17, 1, {}),
    "window of one": (2, 1, {"window": 1}),
    "window": (2, 1, {"window": 37}),
    "chunks": (2, 1, {"window": 37, "is_chunked": True}),
    "soft cap": (2, 1, {"softcap": 1.5}),
    "sinks": (4, 2, {"sinks": True}),
    "everything": (3, 1, {"window": 9, "softcap": 1.5, "sinks": True}),
}


def assert_equals_reference(step, filled, device, layer, size=16, dtype=torch.float32):
    heads, kv_heads, options = LAYERS[layer]
    sinks = torch.linspace(-1, 4, heads, dtype=dtype, device=device) if "sinks" in options else None
    scoring = replace(Scoring(size**-0.5, **options), sinks=sinks)
    queries, kv = random_layer(step, filled, LayerShape(kv_heads, size, size), dtype, device, heads)
    # Laid out by head, as a stock model passes them.
    queries = queries.transpose(0, 1).contiguous().transpose(0, 1)
    outputs = TiledAttention.of_step(step, queries.device)(queries, kv, scoring)
    torch.testing.assert_close(outputs, ReferenceAttention(step)(queries, kv, scoring), atol=TOLERANCE[dtype], rtol=0)


def rows_below_a_prefix(prefix_length, counts, own=40):
    """A step in which each row runs the last few of its own tokens. Also its slots."""
    prefix, builder = Node(None, 0, prefix_length, [Extent(0, prefix_length)]), StepBuilder()
    for row, count in enumerate(counts):
        node = Node(prefix, prefix_length, own, [Extent(prefix_length + row * own, own)])
        builder.add(node, node.end - count, [0] * count)
    return builder.build(), list(range(prefix_length + len(counts) * own))


@pytest.mark.parametrize("layer", LAYERS)
def test_equals_the_reference_on_random_trees(layer, device):
    rng = random.Random(layer)
    trees = (random_step(rng) for _ in itertools.count())
    # The interpreter is slow over each tile, so it gets one tree of modest size.
    modest = (tree for tree in trees if 10 <= len(tree[0].tokens) <= 30 and 6 <= len(tree[0].blocks.slot) <= 12)
    for step, filled in itertools.islice(modest, 1) if device == "cpu" else itertools.islice(trees, 20):
        assert_equals_reference(step, filled, device, layer)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("size", [64, 80, 96, 128, 256])
def test_each_head_size_and_dtype_equals_the_reference(size, dtype, device):
    layer = "everything" if size in (96, 256) else "groups of three"
    assert_equals_reference(*rows_below_a_prefix(70, [1, 5]), device, layer, size, dtype)


def test_a_prefill_of_several_tiles_equals_the_reference(device):
    step, filled = rows_below_a_prefix(3, [70], own=140)
    assert_equals_reference(step, filled, device, "everything", dtype=torch.float16)
    assert_equals_reference(step, filled, device, "soft cap", dtype=torch.float16)


@pytest.mark.parametrize("layer", ["soft cap", "window"])
@pytest.mark.parametrize("counts", [[1], [1, 1, 9]], ids=["narrow", "wide"])
def test_a_long_node_is_split_and_merged(counts, layer, device):
    step, filled = rows_below_a_prefix(900, counts, own=10)
    plan = Kernel.choose(*LAYERS[layer][:2], 16, torch.float32, torch.device(device)).tiling.plan(step)
    assert sum(position < 900 for position in [*plan.wide[:, 4], *plan.narrow[:, 4]]) > 2
    assert_equals_reference(step, filled, device, layer)


def test_the_launches_do_not_depend_on_the_tree(device, monkeypatch):
    launches = []
    for kernel in (tiled.attend_tiles, tiled.merge_parts):
        monkeypatch.setattr(kernel, "run", lambda *arguments, **options: launches.append(options["grid"]))
    for rows in (1, 10, 90):
        step, filled = rows_below_a_prefix(100, [20] + [1] * rows)
        queries, kv = random_layer(step, filled, LayerShape(2, 16, 16), torch.float16, device)
        TiledAttention.of_step(step, queries.device)(queries, kv, Scoring(0.25))
        assert len(launches) == 3
        launches.clear()


def untouched(count, device):
    """float16 numbers. On a CPU, only the pages that are written take memory."""
    if device == "cuda":
        return torch.empty(count, dtype=torch.float16, device=device)
    return torch.frombuffer(mmap.mmap(-1, 2 * count), dtype=torch.float16)


def test_a_pool_past_2_to_the_31_elements_is_written_and_read(device):
    size, count = 64, 12
    capacity = 2**30 // size + 100
    # Keys and values share one allocation, a few slots apart, to halve the address space that this takes.
    memory = untouched((2 * capacity + count) * size, device)
    keys, values = (memory[at : at + 2 * capacity * size].view(2, capacity, size) for at in (0, count * size))
    kv, builder = SimpleNamespace(keys=keys, values=values), StepBuilder()
    builder.add(Node(None, 0, count, [Extent(capacity - count, count)]), 0, [0] * count)
    step = builder.build()
    assert (capacity + step.slots[0]) * size > 2**31

    heads = torch.randn(count, 8, size, generator=torch.Generator().manual_seed(0)).to(device, torch.float16)
    unturned = Rotation(heads.new_ones(count, size), heads.new_zeros(count, size))
    queries = TritonOps().rotate_and_store(heads, unturned, None, torch.from_numpy(step.slots).to(device), kv)
    assert torch.equal(torch.cat([keys[:, -count:], values[:, -count:]]), heads[:, 4:].transpose(0, 1))
    outputs = TiledAttention.of_step(step, heads.device)(queries, kv, Scoring(0.125))
    torch.testing.assert_close(outputs, ReferenceAttention(step)(queries, kv, Scoring(0.125)), atol=0.01, rtol=0)
