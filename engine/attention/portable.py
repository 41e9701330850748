"""Tree attention in plain PyTorch, for any device.

A large block is one attention call that reads its keys in place. Small blocks would drown in the cost of their calls,
so their keys are gathered and they share one masked call. Each query's partial results then merge exactly, through
their log-sum-exp. The query heads of a KV head are folded into the rows, so that keys are never repeated.
Scores and the softmax are float32, whatever the dtype of the keys.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from prefixflow.engine.attention.backend import Scoring
from prefixflow.engine.kv import LayerKV
from prefixflow.engine.precision import float32_bmm
from prefixflow.engine.step import Indices, Step, ranges
from prefixflow.engine.transfer import upload

_GATHER_TILE = 8
"""Queries that share one list of gathered keys."""
_MASKED_TILE = 128
"""Queries in a call that needs a mask. Short tiles skip most of what lies above the diagonal."""
_MAX_PAIRS = 1 << 22
"""Pairs of query and key in one call, which bounds its scores."""
_NO_WINDOW = 1 << 40
_HIDDEN = -1e30
FLASH_DEVICES = {"cpu"}
"""Where PyTorch has one call that takes a mask and gives the log-sum-exp."""


class PortableAttention:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._plans: dict[tuple[int | None, bool, int, int], _Plan] = {}

    def __call__(self, queries: Tensor, kv: LayerKV, scoring: Scoring) -> Tensor:
        tokens, heads, size = queries.shape
        kv_heads = len(kv.keys)
        kind = (scoring.window, scoring.is_chunked, heads, kv_heads)
        if kind not in self._plans:
            self._plans[kind] = _Plan(self._step, scoring, heads, kv.keys)
        plan = self._plans[kind]

        folded = queries.to(kv.keys.dtype).unflatten(1, (kv_heads, -1)).transpose(0, 1).reshape(kv_heads, 1, -1, size)
        keys, values = kv.keys[:, None], kv.values[:, None]
        parts = [
            _attend(folded[:, :, call.rows], keys[:, :, call.slots], values[:, :, call.slots], call.mask, scoring)
            for call in plan.calls
        ]
        if gather := plan.gather:
            output, lse = _attend(
                _tiles(folded[:, 0], gather.rows),
                _tiles(kv.keys, gather.slots),
                _tiles(kv.values, gather.slots),
                gather.mask,
                scoring,
            )
            parts.append((output.flatten(1, 2)[:, None], lse.flatten(1, 2)[:, None]))

        outputs = torch.cat([output for output, _ in parts], dim=2).flatten(0, 2)
        lse = torch.cat([lse for _, lse in parts], dim=2).flatten()[plan.parts] + plan.padding
        if scoring.sinks is not None:
            lse = torch.cat([lse, scoring.sinks.float().repeat(tokens)[:, None]], dim=1)
        weights = lse.softmax(-1)[:, : plan.parts.shape[1]]
        merged = embedding_bag(plan.parts, outputs.float(), per_sample_weights=weights, mode="sum")
        return merged.view(tokens, heads, -1).to(queries.dtype)


def _tiles(source: Tensor, rows: Tensor) -> Tensor:
    """`source` [KV heads, n, size] at `rows` [KV heads, tiles, width], which count through all the heads."""
    return source.flatten(0, 1).index_select(0, rows.flatten()).view(*rows.shape, -1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, how: Scoring) -> tuple[Tensor, Tensor]:
    """Outputs [..., rows, size] and log-sum-exps [..., rows] of `queries` [..., rows, size] on these keys alone."""
    if queries.device.type in FLASH_DEVICES and not how.softcap and keys.shape[-1] == values.shape[-1]:
        fused: tuple[Tensor, Tensor] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            queries, keys, values, attn_mask=mask, scale=how.scale
        )
        return fused
    scores = _product(queries, keys.mT).mul_(how.scale)
    if how.softcap:
        scores = scores.div_(how.softcap).tanh_().mul_(how.softcap)
    if mask is not None:
        scores += mask
    peak = scores.amax(-1, keepdim=True)
    weights = scores.sub_(peak).exp_()
    total = weights.sum(-1, keepdim=True)
    return _product(weights.to(values.dtype), values).div_(total), total.log().add_(peak)[..., 0]


def _product(left: Tensor, right: Tensor) -> Tensor:
    return float32_bmm(left.flatten(0, 1), right.flatten(0, 1)).view(*left.shape[:-1], -1)


@dataclass(frozen=True, slots=True)
class _Call:
    rows: slice
    slots: slice
    mask: Tensor | None


@dataclass(frozen=True, slots=True)
class _Gather:
    rows: Tensor
    slots: Tensor
    mask: Tensor


class _Plan:
    """A step's calls, for one window and one head layout."""

    def __init__(self, step: Step, scoring: Scoring, heads: int, keys: Tensor) -> None:
        self._step, self._keys = step, keys
        self._window, self._is_chunked = scoring.window or _NO_WINDOW, scoring.is_chunked
        self._group = heads // len(keys)
        self._owners: list[Indices] = []
        """The query of each partial result, or -1 for none."""
        self.calls: list[_Call] = []
        self.gather: _Gather | None = None

        blocks = step.blocks
        first_tile = blocks.first_query // _GATHER_TILE
        tiles = (blocks.end_query - 1) // _GATHER_TILE - first_tile + 1
        # A call costs about as much as gathering this many keys.
        small = blocks.length * tiles <= (64 if keys.is_cpu else 512)
        for block in np.flatnonzero(~small):
            self._add_calls(block)
        if small.any():
            self._add_gather(np.repeat(np.flatnonzero(small), tiles[small]), ranges(first_tile[small], tiles[small]))
        self.parts, self.padding = self._merge_table()

    def _add_calls(self, block: np.intp) -> None:
        blocks, positions = self._step.blocks, self._step.positions
        first, end = int(blocks.first_query[block]), int(blocks.end_query[block])
        start, stop = int(blocks.position[block]), int(blocks.position[block] + blocks.length[block])
        tile = max(1, _MAX_PAIRS // (stop - start))
        if not self._sees_all(positions[first:end], start, stop):
            tile = min(tile, _MASKED_TILE)
        for query in range(first, end, tile):
            at = positions[query : min(query + tile, end)]
            low, high = max(start, int(self._oldest(at).min())), min(stop, int(at.max()) + 1)
            if low >= high:
                continue
            mask = None if self._sees_all(at, low, high) else self._mask(self._sees(at, np.arange(low, high)))
            slot = int(blocks.slot[block]) + low - start
            rows = slice(query * self._group, (query + len(at)) * self._group)
            self.calls.append(_Call(rows, slice(slot, slot + high - low), mask))
            self._owners.append(np.arange(query, query + len(at)))

    def _add_gather(self, block: Indices, tile: Indices) -> None:
        """Plan the shared call, from each pair of a small block and a tile of queries that it touches."""
        blocks, positions = self._step.blocks, self._step.positions
        lengths = blocks.length[block]
        tiles, tile = np.unique(tile, return_inverse=True)
        key, present = _group_by(np.repeat(tile, lengths), len(tiles))
        owner, offset = np.repeat(block, lengths)[key], ranges(np.zeros_like(lengths), lengths)[key]

        queries = tiles[:, None] * _GATHER_TILE + np.arange(_GATHER_TILE)
        real = queries < len(positions)
        queries = np.where(real, queries, 0)
        covered = (blocks.first_query[owner][:, None] <= queries[..., None]) & (
            queries[..., None] < blocks.end_query[owner][:, None]
        )
        sees = covered & present[:, None] & self._sees(positions[queries], blocks.position[owner] + offset)
        rows = (queries[..., None] * self._group + np.arange(self._group)).reshape(len(tiles), -1)
        self.gather = _Gather(
            rows=self._tensor(self._for_each_head(rows, len(positions) * self._group)),
            slots=self._tensor(self._for_each_head(blocks.slot[owner] + offset, self._keys.shape[1])),
            mask=self._mask(sees)[None],
        )
        self._owners.append(np.where(real & sees.any(-1), queries, -1).ravel())

    def _merge_table(self) -> tuple[Tensor, Tensor]:
        """For each query and head, the rows of its partial results, and minus infinity where it has fewer."""
        owners, group = np.concatenate(self._owners), self._group
        used = np.flatnonzero(owners >= 0)
        index, present = _group_by(owners[used], len(self._step.tokens))
        rows = used[index][:, None] * group + np.arange(group)[:, None]
        parts = self._for_each_head(rows, len(owners) * group).swapaxes(0, 1).reshape(-1, index.shape[1])
        padding = np.where(present, 0, -np.inf).astype(np.float32).repeat(len(self._keys) * group, axis=0)
        return self._tensor(parts), self._tensor(padding)

    def _sees_all(self, positions: Indices, start: int, stop: int) -> bool:
        return bool(stop - 1 <= positions.min() and self._oldest(positions).max() <= start)

    def _sees(self, query_positions: Indices, key_positions: Indices) -> NDArray[np.bool_]:
        queries, keys = query_positions[..., :, None], key_positions[..., None, :]
        return (self._oldest(queries) <= keys) & (keys <= queries)

    def _oldest(self, positions: Indices) -> Indices:
        return positions - (positions % self._window if self._is_chunked else self._window - 1)

    def _mask(self, sees: NDArray[np.bool_]) -> Tensor:
        """An additive mask. It is finite, so that a row with no key gets no weight in the merge instead of NaN."""
        hidden = self._tensor(~sees.repeat(self._group, axis=-2))
        return hidden.float().mul_(_HIDDEN)

    def _for_each_head(self, rows: Indices, stride: int) -> Indices:
        return np.add.outer(np.arange(len(self._keys)) * stride, rows)

    def _tensor(self, array: NDArray[np.generic]) -> Tensor:
        return upload(array, self._keys.device)


def _group_by(groups: Indices, count: int) -> tuple[Indices, NDArray[np.bool_]]:
    """A table [count, widest] of the indices in each group, padded with its first, and which entries are real."""
    sizes = np.bincount(groups, minlength=count)
    columns = np.arange(sizes.max())
    present = columns < sizes[:, None]
    return np.argsort(groups, kind="stable")[(sizes.cumsum() - sizes)[:, None] + columns * present], present
