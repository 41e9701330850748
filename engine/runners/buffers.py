"""A step padded into one buffer of fixed size, which is all that changes between two replays of a graph."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from prefixflow.engine.attention.tiles import ITEM_FIELDS, TilePlan, Tiling
from prefixflow.engine.step import Indices, Step

_NARROW_ITEMS, _WIDE_DEPTH, _PARTS = 3, 4, 8
"""Room for each token. Spare items cost a program that exits at once; a step that needs more takes a larger bucket."""


class StepLayout:
    """Where each array lies in the buffer of a bucket of `tokens`."""

    def __init__(self, tokens: int, tiling: Tiling) -> None:
        self.tokens = tokens
        self._wide = _WIDE_DEPTH * -(-tokens // tiling.wide) + tokens // (2 * tiling.narrow) + 2 * tiling.enough
        self._narrow = _NARROW_ITEMS * tokens + 2 * tiling.enough
        self._parts = _PARTS * tokens + 2 * tiling.enough * min(tokens, tiling.wide)
        self._sizes = [*[tokens] * 3, self._wide * ITEM_FIELDS, self._narrow * ITEM_FIELDS, tokens + 1, self._parts]
        # Each starts on 16 bytes, or Triton would compile its kernels again for the other alignment.
        self._bounds = [0, *accumulate(size + size % 2 for size in self._sizes)]
        self.size = self._bounds[-1]

    def holds(self, plan: TilePlan[Indices]) -> bool:
        return (
            len(plan.offsets) <= self.tokens + 1
            and len(plan.wide) <= self._wide
            and len(plan.narrow) <= self._narrow
            and len(plan.parts) <= self._parts
        )

    def views(self, buffer: Any) -> tuple[Any, Any, Any, TilePlan[Any]]:
        """Tokens, positions, slots and the plan, as views of an array or a tensor."""
        tokens, positions, slots, wide, narrow, offsets, parts = (
            buffer[start : start + size] for (start, _), size in zip(pairwise(self._bounds), self._sizes, strict=True)
        )
        plan = TilePlan(wide.reshape(-1, ITEM_FIELDS), narrow.reshape(-1, ITEM_FIELDS), offsets, parts)
        return tokens, positions, slots, plan

    def padding(self, spare_slot: int) -> Indices:
        """A step of nothing: its tokens attend to no key, and write to a slot that no request has."""
        buffer = np.zeros(self.size, np.int64)
        self.views(buffer)[2][:] = spare_slot
        return buffer

    def pack(self, step: Step, plan: TilePlan[Indices], spare_slot: int) -> Indices:
        buffer = self.padding(spare_slot)
        *inputs, padded = self.views(buffer)
        padded.offsets[:] = plan.offsets[-1]
        for target, source in zip((*inputs, *padded), (step.tokens, step.positions, step.slots, *plan), strict=True):
            target[: len(source)] = source
        return buffer
