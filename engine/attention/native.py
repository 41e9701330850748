"""The back end for float32 and bfloat16 on a CPU: `native/attend.c`."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from prefixflow.engine.attention.backend import Scoring
from prefixflow.engine.kv import LayerKV
from prefixflow.engine.native.layers import floats
from prefixflow.engine.native.library import kernels
from prefixflow.engine.step import Indices, Step

_NO_WINDOW = 2**31 - 1


class _Attention(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("queries", "keys", "values", "sinks", "out")),
        *((name, ctypes.c_void_p) for name in ("rows", "positions", "blocks")),
        *((name, ctypes.c_int64) for name in ("row_count", "block_count", "query_stride", "heads", "kv_heads")),
        *((name, ctypes.c_int64) for name in ("key_size", "value_size", "capacity", "window", "is_chunked")),
        ("is_bfloat16", ctypes.c_int64),
        *((name, ctypes.c_float) for name in ("scale", "softcap")),
    )


class NativeAttention:
    def __init__(self, step: Step) -> None:
        blocks = step.blocks
        self._blocks = np.column_stack(
            [blocks.first_query, blocks.end_query, blocks.slot, blocks.length, blocks.position]
        )
        self._positions = np.ascontiguousarray(step.positions)
        self._every_row = np.arange(len(step.positions))

    def __call__(self, queries: Tensor, kv: LayerKV, scoring: Scoring) -> Tensor:
        out = floats(*queries.shape[:2], kv.values.shape[2])
        self.into(out, queries.float().contiguous(), queries.shape[1], kv, scoring)
        return out.to(queries.dtype)

    def into(
        self, out: Tensor, queries: Tensor, heads: int, kv: LayerKV, scoring: Scoring, rows: Indices | None = None
    ) -> None:
        """Each token's row of `queries` begins with its heads. `out` gets the ascending `rows`, or else all."""
        rows = self._every_row if rows is None else rows
        sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
        kv_heads, capacity, key_size = kv.keys.shape
        call = _Attention(
            *(None if tensor is None else tensor.data_ptr() for tensor in (queries, kv.keys, kv.values, sinks, out)),
            *(array.ctypes.data for array in (rows, self._positions, self._blocks)),
            *(len(rows), len(self._blocks), queries.stride(0), heads, kv_heads),
            *(key_size, kv.values.shape[2], capacity, min(scoring.window or _NO_WINDOW, _NO_WINDOW)),
            *(scoring.is_chunked, kv.keys.dtype == torch.bfloat16, scoring.scale, scoring.softcap or 0),
        )
        kernels().attend(ctypes.byref(call), torch.get_num_threads())
