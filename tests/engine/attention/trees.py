"""Random steps on random trees, with numbers to attend to."""

from itertools import pairwise

import torch

from prefixflow.engine.kv import LayerKV
from prefixflow.engine.slots import Extent, cut
from prefixflow.engine.step import StepBuilder
from prefixflow.engine.tree import Node

CAPACITY = 4096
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


def random_layer(step, filled, shape, dtype, device, heads=4):
    """Queries, and a pool in which every slot outside the tree is NaN."""
    generator = torch.Generator().manual_seed(0)

    def normal(*size):
        return torch.randn(size, generator=generator).to(device, dtype)

    kv = LayerKV(shape, CAPACITY, dtype, torch.device(device))
    kv.keys.fill_(torch.nan)
    kv.values.fill_(torch.nan)
    kv.write(torch.tensor(filled, device=device), *(normal(shape.kv_heads, len(filled), size) for size in shape[1:]))
    return normal(len(step.tokens), heads, shape.key_size), kv
