"""The baseline of the targets: flash attention for each row, over the same shared KV."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.errors import BenchmarkError
from prefixflow.engine.attention.backend import Scoring
from prefixflow.engine.kv import LayerKV
from prefixflow.engine.step import Step, ranges
from prefixflow.engine.transfer import upload


class _Level(NamedTuple):
    """One node for each row."""

    starts: Tensor
    """[rows + 1]: the first slots. Rows below one node have the same. The last entry is not used."""
    lengths: Tensor
    longest: int


class RowFlash:
    """For a decode step. Shared keys are stored once, and each row reads them by itself.

    It makes one call for each level of the tree and merges the results, so that the pool is read in place.
    """

    def __init__(self, step: Step, group: int, device: torch.device) -> None:
        """`group` query heads share a KV head."""
        blocks, rows = step.blocks, len(step.tokens)
        counts = blocks.end_query - blocks.first_query
        owners = ranges(blocks.first_query, counts)
        if np.ptp(np.bincount(owners)):
            raise BenchmarkError("flash attention for each row needs the keys of all rows in equally many runs")
        by_level = np.arange(len(counts)).repeat(counts)[owners.argsort(kind="stable")].reshape(rows, -1).T
        self._levels = [
            _Level(upload(np.append(slots, 0), device, torch.int32), upload(n, device, torch.int32), int(n.max()))
            for slots, n in zip(blocks.slot[by_level], blocks.length[by_level], strict=True)
        ]
        self._group = group
        self._query_starts = upload(group * np.arange(rows + 1), device, torch.int32)

    def __call__(self, queries: Tensor, kv: LayerKV, scoring: Scoring) -> Tensor:
        # A KV head's query heads become the queries of one sequence, so that a row reads each key once.
        folded = queries.unflatten(1, (-1, self._group)).transpose(1, 2).flatten(0, 1).contiguous()
        flash = self._on_cpu if queries.is_cpu else self._on_card
        outputs, lse = flash(folded, kv, self._levels[0], scoring.scale)
        for level in self._levels[1:]:
            part, part_lse = flash(folded, kv, level, scoring.scale)
            outputs.lerp_(part, (part_lse - lse).sigmoid().T[..., None].to(part.dtype))
            lse = lse.logaddexp(part_lse)
        unfolded: Tensor = outputs.unflatten(0, (-1, self._group)).transpose(1, 2).flatten(1, 2)
        return unfolded

    def _on_card(self, queries: Tensor, kv: LayerKV, level: _Level, scale: float) -> tuple[Tensor, Tensor]:
        """`queries` [rows x group, KV heads, size] to outputs like them and log-sum-exps [KV heads, rows x group]."""
        outputs, lse, *_ = torch.ops.aten._flash_attention_forward(
            *(queries, kv.keys.transpose(0, 1), kv.values.transpose(0, 1)),
            *(self._query_starts, level.starts, self._group, level.longest),
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=scale,
            seqused_k=level.lengths,
        )
        return outputs, lse

    def _on_cpu(self, queries: Tensor, kv: LayerKV, level: _Level, scale: float) -> tuple[Tensor, Tensor]:
        """The same from the same tables, row by row."""
        outputs, lses = [], []
        rows = queries.tensor_split(self._query_starts[1:-1].tolist())
        for row, start, length in zip(rows, level.starts[:-1].tolist(), level.lengths.tolist(), strict=True):
            scores = row.transpose(0, 1) @ kv.keys[:, start : start + length].mT * scale
            outputs.append((scores.softmax(-1) @ kv.values[:, start : start + length]).transpose(0, 1))
            lses.append(scores.logsumexp(-1))
        return torch.cat(outputs), torch.cat(lses, dim=1)
