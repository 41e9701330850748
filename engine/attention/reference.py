"""The slow and obvious back end, which tests hold the others to: one query at a time, in float64."""

import torch
from torch import Tensor

from prefixflow.engine.attention.backend import Scoring
from prefixflow.engine.kv import LayerKV
from prefixflow.engine.step import Step


class ReferenceAttention:
    def __init__(self, step: Step) -> None:
        self._step = step

    def __call__(self, queries: Tensor, kv: LayerKV, scoring: Scoring) -> Tensor:
        group = queries.shape[1] // len(kv.keys)
        place = "cpu" if queries.is_mps else queries.device  # Apple's GPUs have no float64.
        outputs = []
        for row, query in enumerate(queries.to(place).double()):
            slots = self._visible_slots(row, scoring)
            keys = kv.keys[:, slots].to(place).double().repeat_interleave(group, dim=0)
            values = kv.values[:, slots].to(place).double().repeat_interleave(group, dim=0)
            scores = torch.einsum("hd,hkd->hk", query, keys) * scoring.scale
            if scoring.softcap:
                scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
            if scoring.sinks is not None:
                scores = torch.cat([scores, scoring.sinks.to(place).double()[:, None]], dim=1)
            outputs.append(torch.einsum("hk,hkd->hd", scores.softmax(-1)[:, : len(slots)], values))
        return torch.stack(outputs).to(queries.dtype).to(queries.device)

    def _visible_slots(self, row: int, scoring: Scoring) -> list[int]:
        blocks, newest = self._step.blocks, self._step.positions[row]
        window = scoring.window or newest + 1
        oldest = newest // window * window if scoring.is_chunked else newest - window + 1
        return [
            int(blocks.slot[block]) + offset
            for block in range(len(blocks.slot))
            if blocks.first_query[block] <= row < blocks.end_query[block]
            for offset in range(blocks.length[block])
            if oldest <= blocks.position[block] + offset <= newest
        ]
