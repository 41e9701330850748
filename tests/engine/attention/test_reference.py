import torch
from torch.nn.functional import scaled_dot_product_attention

from prefixflow.engine.attention.backend import Scoring
from prefixflow.engine.attention.reference import ReferenceAttention
from prefixflow.engine.kv import LayerKV, LayerShape
from prefixflow.engine.slots import Extent
from prefixflow.engine.step import StepBuilder
from prefixflow.engine.tree import Node


def test_a_path_through_the_tree_attends_like_one_causal_sequence():
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = (torch.randn(heads, 9, 8, generator=generator) for heads in (4, 2, 2))
    parent = Node(None, 0, 5, [Extent(10, 3), Extent(0, 2)])
    builder = StepBuilder()
    builder.add(parent, 0, [0] * 5)
    builder.add(Node(parent, 5, 4, [Extent(4, 4)]), 5, [0] * 4)
    step = builder.build()
    kv = LayerKV(LayerShape(2, 8, 8), 16, torch.float32, torch.device("cpu"))
    kv.write(torch.from_numpy(step.slots), keys, values)

    outputs = ReferenceAttention(step)(queries.transpose(0, 1), kv, Scoring(0.3))

    expected = scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(outputs.transpose(0, 1), expected)
