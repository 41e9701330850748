"""The shapes in which the attention kernel can be launched on a card."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import torch

from prefixflow.engine.attention.tiles import Tiling

_WAVES = 2
_LARGE_CARDS = {80, 90, 100, 103}
"""Capabilities with 163 KB of shared memory or more. The others from 80 on have 99 KB, and a T4 has 64 KB."""


class Card(NamedTuple):
    capability: int
    """As in sm_80."""
    processors: int

    @classmethod
    def of(cls, device: torch.device) -> Self:
        """Triton's interpreter counts as a very small Ampere card."""
        if device.type != "cuda":
            return cls(86, 4)
        properties = torch.cuda.get_device_properties(device)
        return cls(10 * properties.major + properties.minor, properties.multi_processor_count)


@dataclass(frozen=True, slots=True)
class TileShape:
    rows: int
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True, slots=True)
class Kernel:
    """How the kernel is launched for one layout of heads."""

    wide: TileShape
    narrow: TileShape
    tiling: Tiling

    @classmethod
    @cache
    def choose(cls, heads: int, kv_heads: int, size: int, dtype: torch.dtype, device: torch.device) -> Self:
        """What runs where nothing was timed."""
        return cls.candidates(heads, kv_heads, size, dtype, Card.of(device))[0]

    @classmethod
    def candidates(cls, heads: int, kv_heads: int, size: int, dtype: torch.dtype, card: Card) -> list[Self]:
        """The safest first. They differ only in how far they load ahead, so that timing them changes no result."""
        group, key_bytes = heads // kv_heads, padded(size) * dtype.itemsize
        # Triton uses no tensor cores before Ampere. Without them, registers are the limit.
        has_tensor_cores = dtype != torch.float32 and card.capability >= 80
        if not has_tensor_cores:
            rows, keys, warps, stages = 32, 32 if size <= 64 else 16, 4, 1
            rows = 16 if card.capability < 80 and size > 128 else rows
        elif key_bytes <= 128:
            rows, keys, warps, stages = 128, 64, 4, 3
        elif key_bytes <= 256:
            rows, keys, warps, stages = 128, 64, 8, 2
        else:
            rows, keys, warps, stages = 64, 32, 8, 2
        wide = TileShape(max(rows, padded(group)), keys, warps, stages)
        narrow = TileShape(padded(group), keys, 4, stages)
        tiling = Tiling(wide.rows // group, narrow.rows // group, -(-_WAVES * card.processors // kv_heads))
        depths = [stages, stages + 1] if has_tensor_cores and card.capability in _LARGE_CARDS else [stages]
        return [cls(replace(wide, stages=depth), narrow, tiling) for depth in depths]


def padded(count: int) -> int:
    """A side of a tensor-core product is a power of two, and at least 16."""
    return max(16, 1 << (count - 1).bit_length())
