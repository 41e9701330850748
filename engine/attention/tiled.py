"""The Triton back end: three launches a layer, however many nodes the tree has."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
import triton
from torch import Tensor

from prefixflow.engine.attention.backend import Attend, Scoring
from prefixflow.engine.attention.tiles import TilePlan, Tiling
from prefixflow.engine.kernels import OPTIONS
from prefixflow.engine.kernels.attention import attend_tiles, merge_parts
from prefixflow.engine.kv import LayerKV
from prefixflow.engine.step import Step
from prefixflow.engine.transfer import upload

_MERGED_HEADS = 8
_WAVES = 2
_INTERPRETER_PROCESSORS = 4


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
        """Tiles are sized by the bytes of a key, to fit the 99 KB of shared memory of the smallest Ampere cards."""
        group, key_bytes = heads // kv_heads, _padded(size) * dtype.itemsize
        if dtype == torch.float32:  # No tensor cores, so registers are the limit.
            rows, keys, warps, stages = 32, 32 if key_bytes <= 256 else 16, 4, 1
        elif key_bytes <= 128:
            rows, keys, warps, stages = 128, 64, 4, 3
        elif key_bytes <= 256:
            rows, keys, warps, stages = 128, 64, 8, 2
        else:
            rows, keys, warps, stages = 64, 32, 8, 2
        wide, narrow = (
            TileShape(max(rows, _padded(group)), keys, warps, stages),
            TileShape(_padded(group), keys, 4, stages),
        )
        on_card = device.type == "cuda"
        processors = (
            torch.cuda.get_device_properties(device).multi_processor_count if on_card else _INTERPRETER_PROCESSORS
        )
        return cls(wide, narrow, Tiling(wide.rows // group, narrow.rows // group, -(-_WAVES * processors // kv_heads)))


class TiledAttention:
    def __init__(self, positions: Tensor, plan_for: Callable[[Tiling], TilePlan[Tensor]]) -> None:
        self._positions = positions
        self._plan_for = plan_for

    @classmethod
    def of_step(cls, step: Step, device: torch.device) -> Attend:
        @cache
        def plan_for(tiling: Tiling) -> TilePlan[Tensor]:
            return TilePlan(*(upload(array, device) for array in tiling.plan(step)))

        return cls(upload(step.positions, device), plan_for)

    def __call__(self, queries: Tensor, kv: LayerKV, scoring: Scoring) -> Tensor:
        tokens, heads, size = queries.shape
        kv_heads, capacity, value_size = kv.values.shape
        if value_size != size:
            raise NotImplementedError("the kernel needs keys and values of one size")
        kernel = Kernel.choose(heads, kv_heads, size, kv.keys.dtype, queries.device)
        plan = self._plan_for(kernel.tiling)
        outputs = queries.new_empty(queries.shape)
        queries = (queries if queries.stride(2) == 1 else queries.contiguous()).to(kv.keys.dtype)
        partial_outputs = queries.new_empty(len(plan.parts), heads, size, dtype=torch.float32)
        partial_lse = queries.new_empty(len(plan.parts), heads, dtype=torch.float32)
        layout = {"HEADS": heads, "SIZE": size, "PADDED_SIZE": _padded(size)}

        for items, shape in ((plan.wide, kernel.wide), (plan.narrow, kernel.narrow)):
            if len(items):
                attend_tiles[len(items), kv_heads](
                    *(queries, kv.keys, kv.values, self._positions, items, partial_outputs, partial_lse),
                    *(queries.stride(0), queries.stride(1), capacity),
                    *(float(scoring.scale), float(scoring.softcap or 0), scoring.window or 0),
                    **layout,
                    **OPTIONS,
                    GROUP=heads // kv_heads,
                    ROWS=shape.rows,
                    KEYS=shape.keys,
                    HAS_WINDOW=bool(scoring.window),
                    HAS_SOFTCAP=bool(scoring.softcap),
                    # The interpreter computes in numpy, which has no bfloat16.
                    WIDEN=queries.is_cpu and queries.dtype == torch.bfloat16,
                    num_warps=shape.warps,
                    num_stages=shape.stages,
                )
        sinks = partial_lse if scoring.sinks is None else scoring.sinks
        merge_parts[tokens, triton.cdiv(heads, _MERGED_HEADS)](
            *(partial_outputs, partial_lse, plan.offsets, plan.parts, sinks, outputs),
            **layout,
            **OPTIONS,
            HEAD_BLOCK=_MERGED_HEADS,
            HAS_SINKS=scoring.sinks is not None,
        )
        return outputs


def _padded(count: int) -> int:
    """A side of a tensor-core product is a power of two, and at least 16."""
    return max(16, 1 << (count - 1).bit_length())
