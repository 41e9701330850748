"""Tree attention in two kernels: one attends tile by tile, and one merges each query's partial results.

Scores and log-sum-exps are kept in base 2, which the hardware's exponential uses.
"""

import triton
import triton.language as tl

from prefixflow.engine.kernels.rounding import rounded

_LOG2_E = tl.constexpr(1.4426950408889634)
_NOTHING = tl.constexpr(-1e30)
"""The log-sum-exp of no keys. It is finite, so that differences of two are never NaN."""
_ITEM_FIELDS = tl.constexpr(6)


@triton.jit(do_not_specialize=["kv_head_stride", "window"])
def attend_tiles(
    queries: tl.tensor,  # [tokens, HEADS, SIZE]
    keys: tl.tensor,  # [KV heads, slots, SIZE]
    values: tl.tensor,
    positions: tl.tensor,  # [tokens]
    items: tl.tensor,  # [items, 6], as `TilePlan` has them
    partial_outputs: tl.tensor,  # [parts, HEADS, SIZE], float32
    partial_lse: tl.tensor,  # [parts, HEADS], float32
    token_stride: int,
    head_stride: int,
    kv_head_stride: int,
    scale: float,
    softcap: float,
    window: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HAS_WINDOW: tl.constexpr,
    HAS_CHUNKS: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """One program for each item and KV head. A tile's rows are its queries, each with that head's GROUP query heads."""
    item = items + tl.program_id(0) * _ITEM_FIELDS
    count = tl.load(item + 1).to(tl.int32)
    if count == 0:
        return
    first_query, slot, first_part = tl.load(item), tl.load(item + 2), tl.load(item + 5)
    length, key_position = tl.load(item + 3).to(tl.int32), tl.load(item + 4).to(tl.int32)
    kv_head = tl.program_id(1).to(tl.int64)

    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED_SIZE)
    is_real = rows < count * GROUP
    # Spare rows repeat the last query, so that they widen neither bound below.
    query = tl.minimum(rows // GROUP, count - 1)
    head = kv_head * GROUP + rows % GROUP
    query_rows = queries + (first_query + query) * token_stride + head * head_stride
    tile = tl.load(query_rows[:, None] + dims[None, :], mask=dims[None, :] < SIZE, other=0.0)
    if WIDEN:
        tile = tile.to(tl.float32)

    newest = tl.load(positions + first_query + query).to(tl.int32) - key_position
    oldest = newest - window + 1
    if HAS_CHUNKS:
        oldest = newest - (newest + key_position) % window
    end = tl.minimum(length, tl.max(newest, 0) + 1)
    if HAS_WINDOW:
        first_masked = tl.maximum(0, tl.min(oldest, 0))
    else:
        first_masked = tl.maximum(0, tl.minimum(length, tl.min(newest, 0) + 1)) // KEYS * KEYS

    # 64-bit offsets: a pool can hold more than 2^31 elements.
    offset = (kv_head * kv_head_stride + slot) * SIZE
    output = tl.zeros([ROWS, PADDED_SIZE], tl.float32)
    peak = tl.full([ROWS], _NOTHING, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if not HAS_WINDOW:
        for start in range(0, first_masked, KEYS):
            output, peak, total = _accumulate(
                output, peak, total, tile, keys + offset, values + offset, start, end, newest, scale, softcap, oldest,
                SIZE, PADDED_SIZE, KEYS, False, HAS_WINDOW, HAS_SOFTCAP, WIDEN,
            )  # fmt: skip
    for start in range(first_masked, end, KEYS):
        output, peak, total = _accumulate(
            output, peak, total, tile, keys + offset, values + offset, start, end, newest, scale, softcap, oldest,
            SIZE, PADDED_SIZE, KEYS, True, HAS_WINDOW, HAS_SOFTCAP, WIDEN,
        )  # fmt: skip

    part = (first_part + query) * HEADS + head
    total = tl.where(total > 0, total, 1.0)
    tl.store(partial_lse + part, peak + tl.log2(total), mask=is_real)
    stored = is_real[:, None] & (dims[None, :] < SIZE)
    tl.store(partial_outputs + part[:, None] * SIZE + dims[None, :], output / total[:, None], mask=stored)


@triton.jit
def _accumulate(
    output: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    tile: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    newest: tl.tensor,
    scale: float,
    softcap: float,
    oldest: tl.tensor,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    HAS_WINDOW: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr,
    WIDEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax, over the KEYS keys from `start`. `newest` is the last key that each row sees."""
    columns, dims = start + tl.arange(0, KEYS), tl.arange(0, PADDED_SIZE)
    places = columns[:, None] * SIZE + dims[None, :]
    if MASKED or SIZE != PADDED_SIZE:
        present = (columns[:, None] < end) & (dims[None, :] < SIZE)
        key_tile = tl.load(keys + places, mask=present, other=0.0)
        value_tile = tl.load(values + places, mask=present, other=0.0)
    else:
        key_tile = tl.load(keys + places)
        value_tile = tl.load(values + places)
    if WIDEN:
        key_tile, value_tile = key_tile.to(tl.float32), value_tile.to(tl.float32)

    # "ieee" keeps float32 from being rounded to tf32. It changes nothing for 16-bit operands.
    scores = tl.dot(tile, tl.trans(key_tile), input_precision="ieee")
    if HAS_SOFTCAP:
        scores = (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1) * (softcap * _LOG2_E)  # tanh
    else:
        scores *= scale * _LOG2_E
    if MASKED:
        sees = (columns[None, :] <= newest[:, None]) & (columns[None, :] < end)
        if HAS_WINDOW:
            sees &= columns[None, :] >= oldest[:, None]
        scores = tl.where(sees, scores, float("-inf"))

    new_peak = tl.maximum(peak, tl.max(scores, 1))
    fade, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
    shares = rounded(weights, values.dtype.element_ty).to(value_tile.dtype)
    output = tl.dot(shares, value_tile, output * fade[:, None], input_precision="ieee")
    return output, new_peak, total * fade + tl.sum(weights, 1)


@triton.jit
def merge_parts(
    partial_outputs: tl.tensor,
    partial_lse: tl.tensor,
    offsets: tl.tensor,  # [tokens + 1], into `parts`
    parts: tl.tensor,
    sinks: tl.tensor,  # [HEADS]
    outputs: tl.tensor,  # [tokens, HEADS, SIZE]
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HAS_SINKS: tl.constexpr,
) -> None:
    """One program for each token and block of heads. A token with no parts, which is padding, gets zeros."""
    token = tl.program_id(0).to(tl.int64)
    heads, dims = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), tl.arange(0, PADDED_SIZE)
    is_head = heads < HEADS
    present = is_head[:, None] & (dims[None, :] < SIZE)

    output = tl.zeros([HEAD_BLOCK, PADDED_SIZE], tl.float32)
    total = tl.full([HEAD_BLOCK], 1.0, tl.float32)
    if HAS_SINKS:
        peak = tl.load(sinks + heads, mask=is_head, other=0.0).to(tl.float32) * _LOG2_E
    else:
        peak = tl.full([HEAD_BLOCK], _NOTHING, tl.float32)
    for index in range(tl.load(offsets + token).to(tl.int32), tl.load(offsets + token + 1).to(tl.int32)):
        part = tl.load(parts + index) * HEADS + heads
        lse = tl.load(partial_lse + part, mask=is_head, other=_NOTHING)
        partial = tl.load(partial_outputs + part[:, None] * SIZE + dims[None, :], mask=present, other=0.0)
        new_peak = tl.maximum(peak, lse)
        fade, weight = tl.exp2(peak - new_peak), tl.exp2(lse - new_peak)
        output = output * fade[:, None] + partial * weight[:, None]
        peak, total = new_peak, total * fade + weight
    places = (token * HEADS + heads[:, None]) * SIZE + dims[None, :]
    tl.store(outputs + places, rounded(output / total[:, None], outputs.dtype.element_ty), mask=present)
