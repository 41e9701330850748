import random
from itertools import pairwise

import pytest
import torch

from prefixflow.engine.attention import portable
from prefixflow.engine.attention.backend import Scoring
from prefixflow.engine.attention.portable import PortableAttention
from prefixflow.engine.attention.reference import ReferenceAttention
from prefixflow.engine.kv import LayerKV, LayerShape
from prefixflow.engine.slots import Extent, cut
from prefixflow.engine.step import StepBuilder
from prefixflow.engine.tree import Node
from tests.engine.oracle import DEVICES

CAPACITY = 4096
SINKS = torch.tensor([-1.0, 0.5, 2.0, 4.0])
LAYERS = {
    "grouped heads": (LayerShape(2, 8, 8), Scoring(0.4)),
    "one KV head": (LayerShape(1, 8, 8), Scoring(0.4)),
    "a KV head each": (LayerShape(4, 8, 8), Scoring(0.4)),
    "window of one": (LayerShape(2, 8, 8), Scoring(0.4, window=1)),
    "window": (LayerShape(2, 8, 8), Scoring(0.4, window=37)),
    "soft cap": (LayerShape(2, 8, 8), Scoring(0.4, softcap=1.5)),
    "sinks": (LayerShape(2, 8, 8), Scoring(0.4, sinks=SINKS)),
    "narrow values": (LayerShape(2, 8, 4), Scoring(0.4)),
    "everything": (LayerShape(2, 8, 4), Scoring(0.4, window=9, softcap=1.5, sinks=SINKS)),
}
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 0.05, torch.float16: 0.01}


def random_step(rng):
    """Queries at the ends of the nodes of a random tree, which lies scattered over the pool. Also its slots."""
    edges = [0, *sorted(rng.sample(range(1, CAPACITY), rng.choice([5, 40, 600]))), CAPACITY]
    free = [Extent(start, end - start) for start, end in pairwise(edges)]
    rng.shuffle(free)
    nodes, filled, builder = [], [], StepBuilder()
    for _ in range(rng.randint(1, 10)):
        parent, length = rng.choice([None, *nodes, *nodes[-1:] * 3]), rng.choice([1, 2, 7, 30, 70, 150])
        extents, free = cut(free, length + rng.choice([0, 5]))
        nodes.append(Node(parent, parent.end if parent else 0, length, extents))
        filled += [start + offset for start, count in cut(extents, length)[0] for offset in range(count)]
    for node in rng.sample(nodes, rng.randint(1, len(nodes))):
        count = rng.choice([1, 1, min(node.length, 11), node.length])
        builder.add(node, node.end - count, [0] * count)
    return builder.build(), filled


def random_layer(step, filled, shape, dtype, device):
    """Queries, and a pool in which every slot outside the tree is NaN."""
    generator = torch.Generator().manual_seed(0)

    def normal(*size):
        return torch.randn(size, generator=generator).to(device, dtype)

    kv = LayerKV(shape, CAPACITY, dtype, torch.device(device))
    kv.keys.fill_(torch.nan)
    kv.values.fill_(torch.nan)
    kv.write(torch.tensor(filled, device=device), *(normal(shape.kv_heads, len(filled), size) for size in shape[1:]))
    return normal(len(step.tokens), 4, shape.key_size), kv


def assert_equals_reference(seed, layers, dtype, device):
    step, filled = random_step(random.Random(seed))
    attend = PortableAttention(step)
    for shape, scoring in layers:
        queries, kv = random_layer(step, filled, shape, dtype, device)
        sinks = None if scoring.sinks is None else scoring.sinks.to(device)
        on_device = Scoring(scoring.scale, scoring.window, scoring.softcap, sinks)
        expected = ReferenceAttention(step)(queries, kv, on_device)
        torch.testing.assert_close(attend(queries, kv, on_device), expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_equals_the_reference_on_random_trees(layer, dtype, device):
    for trial in range(8 if dtype == torch.float32 else 2):
        assert_equals_reference(f"{layer} {dtype} {trial}", [LAYERS[layer]], dtype, device)


def test_one_step_serves_layers_of_different_kinds():
    assert_equals_reference(0, LAYERS.values(), torch.float32, "cpu")


def test_blocks_too_large_for_one_call_are_tiled(monkeypatch):
    monkeypatch.setattr(portable, "_MAX_PAIRS", 200)
    for seed in range(5):
        assert_equals_reference(seed, [LAYERS["grouped heads"], LAYERS["window"]], torch.float32, "cpu")
