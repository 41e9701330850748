"""The Triton back end: three launches a layer, however many nodes the tree has."""

from collections.abc import Callable, Mapping
from functools import cache

import torch
import triton
from torch import Tensor

from prefixflow.engine.attention.backend import Attend, LayerKind, Scoring
from prefixflow.engine.attention.portable import PortableAttention
from prefixflow.engine.attention.tile_shapes import Kernel, padded
from prefixflow.engine.attention.tiles import TilePlan, Tiling
from prefixflow.engine.kernels import OPTIONS
from prefixflow.engine.kernels.attention import attend_tiles, merge_parts
from prefixflow.engine.kv import LayerKV, LayerShape
from prefixflow.engine.step import Step
from prefixflow.engine.transfer import upload

_MERGED_HEADS = 8

Kernels = Mapping[LayerKind, Kernel]
"""The launches that start-up chose. A kind of layer that is not in it gets the default."""


class TiledAttention:
    def __init__(
        self, positions: Tensor, plan_for: Callable[[Tiling], TilePlan[Tensor]], kernels: Kernels | None = None
    ) -> None:
        self._positions = positions
        self._plan_for = plan_for
        self._kernels = kernels or {}

    @classmethod
    def of_step(cls, step: Step, device: torch.device, kernels: Kernels | None = None) -> Attend:
        @cache
        def plan_for(tiling: Tiling) -> TilePlan[Tensor]:
            return TilePlan(*(upload(array, device) for array in tiling.plan(step)))

        return cls(upload(step.positions, device), plan_for, kernels)

    def __call__(self, queries: Tensor, kv: LayerKV, scoring: Scoring) -> Tensor:
        tokens, heads, size = queries.shape
        kv_heads, capacity, value_size = kv.values.shape
        if value_size != size:
            raise NotImplementedError("the kernel needs keys and values of one size")
        kind = LayerKind.of(heads, LayerShape(kv_heads, size, size), scoring)
        kernel = self._kernels.get(kind) or Kernel.choose(heads, kv_heads, size, kv.keys.dtype, queries.device)
        plan = self._plan_for(kernel.tiling)
        outputs = queries.new_empty(queries.shape)
        queries = (queries if queries.stride(2) == 1 else queries.contiguous()).to(kv.keys.dtype)
        partial_outputs = queries.new_empty(len(plan.parts), heads, size, dtype=torch.float32)
        partial_lse = queries.new_empty(len(plan.parts), heads, dtype=torch.float32)
        layout = {"HEADS": heads, "SIZE": size, "PADDED_SIZE": padded(size)}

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
                    HAS_CHUNKS=scoring.is_chunked,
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


def tiled_or_portable(step: Step, device: torch.device, kernels: Kernels) -> Attend:
    """The kernel for the kinds of layer in `kernels`, and the portable back end for the others."""
    tiled, portable = TiledAttention.of_step(step, device, kernels), PortableAttention(step)

    def attend(queries: Tensor, kv: LayerKV, scoring: Scoring) -> Tensor:
        has_kernel = LayerKind.of(queries.shape[1], kv.shape, scoring) in kernels
        return (tiled if has_kernel else portable)(queries, kv, scoring)

    return attend
