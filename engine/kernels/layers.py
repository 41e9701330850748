"""The fused forward's work between matrix products, one launch each. `models/ops.py` has the plain twins."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefixflow.engine.kernels import OPTIONS
from prefixflow.engine.kernels.rounding import rounded
from prefixflow.engine.kv import LayerKV
from prefixflow.engine.ops import Norm, Rotation

_GATE_BLOCK = 1024


class TritonOps:
    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        normed, width = torch.empty_like(hidden), hidden.shape[1]
        block = triton.next_power_of_2(width)
        _add_norm[(len(hidden),)](
            hidden,
            hidden if update is None else update,
            norm.weight,
            normed,
            norm.epsilon,
            WIDTH=width,
            BLOCK=block,
            HAS_UPDATE=update is not None,
            num_warps=8 if block > 2048 else 4,
            **OPTIONS,
        )
        return normed

    def rotate_and_store(
        self, heads: Tensor, rotation: Rotation, norms: tuple[Norm, Norm] | None, slots: Tensor, kv: LayerKV
    ) -> Tensor:
        kv_heads, capacity, size = kv.keys.shape
        query_heads = heads.shape[1] - 2 * kv_heads
        query_norm, key_norm = norms or (Norm(heads, 0.0), Norm(heads, 0.0))
        _rotate_and_store[(len(heads),)](
            heads,
            rotation.cos,
            rotation.sin,
            query_norm.weight,
            key_norm.weight,
            slots,
            kv.keys,
            kv.values,
            capacity,
            query_norm.epsilon,
            HEADS=query_heads,
            KV_HEADS=kv_heads,
            HALF=size // 2,
            PADDED_HEADS=triton.next_power_of_2(query_heads),
            PADDED_KV_HEADS=triton.next_power_of_2(kv_heads),
            PADDED_HALF=triton.next_power_of_2(size // 2),
            HAS_NORMS=norms is not None,
            **OPTIONS,
        )
        return heads[:, :query_heads]

    def gate(self, both: Tensor) -> Tensor:
        width = both.shape[1] // 2
        gated = both.new_empty(len(both), width)
        _gate[len(both), triton.cdiv(width, _GATE_BLOCK)](both, gated, WIDTH=width, BLOCK=_GATE_BLOCK, **OPTIONS)
        return gated


@triton.jit
def _add_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    epsilon: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HAS_UPDATE: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    places, present = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(hidden + places, mask=present, other=0.0).to(tl.float32)
    if HAS_UPDATE:
        row += tl.load(update + places, mask=present, other=0.0).to(tl.float32)
        tl.store(hidden + places, rounded(row, hidden.dtype.element_ty), mask=present)
    row *= tl.rsqrt(tl.sum(row * row, 0) / WIDTH + epsilon)
    row *= tl.load(weight + columns, mask=present, other=0.0).to(tl.float32)
    tl.store(normed + places, rounded(row, normed.dtype.element_ty), mask=present)


@triton.jit(do_not_specialize=["capacity"])
def _rotate_and_store(
    heads: tl.tensor,  # [tokens, HEADS + 2 KV_HEADS, 2 HALF]
    cos: tl.tensor,  # [tokens, 2 HALF]
    sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,  # [KV_HEADS, capacity, 2 HALF]
    values: tl.tensor,
    capacity: int,
    epsilon: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    HAS_NORMS: tl.constexpr,
) -> None:
    """One program for each token. Its queries are rotated in place; its keys and values go to the pool."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HALF)[None, :]
    cosine = tl.load(cos + token * 2 * HALF + dims, mask=dims < HALF, other=0.0).to(tl.float32)
    sine = tl.load(sin + token * 2 * HALF + dims, mask=dims < HALF, other=0.0).to(tl.float32)
    row = heads + token * (HEADS + 2 * KV_HEADS) * 2 * HALF

    head = tl.arange(0, PADDED_HEADS)[:, None]
    queries, is_query = row + head * 2 * HALF + dims, (head < HEADS) & (dims < HALF)
    _rotate(queries, queries, is_query, cosine, sine, query_norm, dims, epsilon, HALF, HAS_NORMS)

    kv_head = tl.arange(0, PADDED_KV_HEADS)[:, None]
    new_keys, is_key = row + (HEADS + kv_head) * 2 * HALF + dims, (kv_head < KV_HEADS) & (dims < HALF)
    stored = (kv_head.to(tl.int64) * capacity + tl.load(slots + token)) * 2 * HALF + dims
    _rotate(new_keys, keys + stored, is_key, cosine, sine, key_norm, dims, epsilon, HALF, HAS_NORMS)
    new_values = new_keys + KV_HEADS * 2 * HALF
    tl.store(values + stored, tl.load(new_values, mask=is_key), mask=is_key)
    tl.store(values + stored + HALF, tl.load(new_values + HALF, mask=is_key), mask=is_key)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    present: tl.tensor,
    cosine: tl.tensor,
    sine: tl.tensor,
    norm: tl.tensor,
    dims: tl.tensor,
    epsilon: float,
    HALF: tl.constexpr,
    HAS_NORM: tl.constexpr,
) -> None:
    """`source` and `target` point at the first halves of some heads."""
    first = tl.load(source, mask=present, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, mask=present, other=0.0).to(tl.float32)
    if HAS_NORM:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first *= scale * tl.load(norm + dims, mask=dims < HALF, other=0.0).to(tl.float32)
        second *= scale * tl.load(norm + HALF + dims, mask=dims < HALF, other=0.0).to(tl.float32)
    # Several threads may hold one element, and none may write it in place before the others have read it.
    tl.debug_barrier()
    tl.store(target, rounded(first * cosine - second * sine, target.dtype.element_ty), mask=present)
    tl.store(target + HALF, rounded(second * cosine + first * sine, target.dtype.element_ty), mask=present)


@triton.jit
def _gate(both: tl.tensor, gated: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    present = columns < WIDTH
    gate = tl.load(both + token * 2 * WIDTH + columns, mask=present, other=0.0).to(tl.float32)
    up = tl.load(both + token * 2 * WIDTH + WIDTH + columns, mask=present, other=0.0).to(tl.float32)
    product = rounded(gate * tl.sigmoid(gate) * up, gated.dtype.element_ty)
    tl.store(gated + token * WIDTH + columns, product, mask=present)
