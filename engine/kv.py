"""The KV pool's storage."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class LayerShape(NamedTuple):
    kv_heads: int
    key_size: int
    value_size: int


def slot_bytes(shapes: Sequence[LayerShape], dtype: torch.dtype) -> int:
    """The memory that one token takes, over all layers."""
    return sum(heads * (key_size + value_size) for heads, key_size, value_size in shapes) * dtype.itemsize


class LayerKV:
    """One layer's keys and values, each [KV heads, slots, size], so that a run of slots is contiguous for a head."""

    def __init__(self, shape: LayerShape, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = shape
        self.keys = torch.empty(shape.kv_heads, capacity, shape.key_size, dtype=dtype, device=device)
        self.values = torch.empty(shape.kv_heads, capacity, shape.value_size, dtype=dtype, device=device)

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Store `keys` and `values`, each [KV heads, tokens, size], in `slots` [tokens]."""
        self.keys.index_copy_(1, slots, keys.to(self.keys.dtype))
        self.values.index_copy_(1, slots, values.to(self.values.dtype))


KVPool = Sequence[LayerKV]


def make_pool(shapes: Sequence[LayerShape], capacity: int, dtype: torch.dtype, device: torch.device) -> KVPool:
    return [LayerKV(shape, capacity, dtype, device) for shape in shapes]
