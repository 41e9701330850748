"""Picks tokens in plain PyTorch, on any device, without waiting for it. `native/pick.c` is the twin for a CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from prefixflow.engine.decoding.choices import GROUP, Choices
from prefixflow.engine.transfer import upload

_LOW_32_BITS = 0xFFFFFFFF
_DIGIT_BITS = 10
"""A weight from 0 to 1 has 30 bits, so three such digits."""

_Table = NDArray[Any]


def pick(logits: Tensor, choices: Choices) -> tuple[Tensor, Tensor]:
    table = choices.table
    normalizers = logits.logsumexp(-1) if table["is_scored"].any() else logits.new_zeros(len(logits))
    _change(logits, table, table["history"] >= 0, lambda rows, own: _penalize(rows, own, choices.histories))
    _change(logits, table, table["mask"] >= 0, lambda rows, own: _restrict(rows, choices.masks[own["mask"]]))
    best, tokens = _best(logits)
    if len(sampled := np.flatnonzero(table["temperature"])):
        rows, own = upload(sampled, logits.device), table[sampled]
        tokens[rows] = _draw(_filtered_weights(logits[rows].sub_(best[rows, None]), own), own["draw"])
    return tokens.where(best.isfinite(), -1), normalizers.where(normalizers.isfinite(), torch.nan)


def _change(
    logits: Tensor, table: _Table, wanted: NDArray[np.bool_], change: Callable[[Tensor, _Table], Tensor]
) -> None:
    """`change` works in place, on the wanted rows."""
    if wanted.all():
        change(logits, table)
    elif wanted.any():
        rows = upload(np.flatnonzero(wanted), logits.device)
        logits[rows] = change(logits[rows], table[wanted])


def _columns(table: _Table, device: torch.device, *names: str) -> Tensor:
    """[names, rows, 1]"""
    return upload(np.array([table[name] for name in names], np.float32), device)[:, :, None]


def _best(logits: Tensor) -> tuple[Tensor, Tensor]:
    if not logits.is_cpu:
        return logits.max(-1)
    tokens = torch.tensor([row.argmax() for row in logits.numpy()])  # numpy's is vectorized, and torch's is not.
    return logits.gather(1, tokens[:, None])[:, 0], tokens


def _penalize(logits: Tensor, table: _Table, histories: Tensor) -> Tensor:
    repetition, presence, frequency = _columns(table, logits.device, "repetition", "presence", "frequency")
    seen = histories[upload(table["history"].astype(np.int64), logits.device)]
    if (table["repetition"] != 1).any():
        logits *= torch.where(logits > 0, 1 / repetition, repetition).masked_fill_(seen == 0, 1)
    if table["presence"].any() or table["frequency"].any():
        logits.addcmul_(seen >> 1, frequency, value=-1).addcmul_(seen > 1, presence, value=-1)
    return logits


def _restrict(logits: Tensor, masks: NDArray[np.int32]) -> Tensor:
    """An output layer may be wider than the tokenizer, and so than the masks."""
    bits = 1 << torch.arange(32, dtype=torch.int32, device=logits.device)
    is_barred = ((upload(masks, logits.device)[:, :, None] & bits) == 0).flatten(1)[:, : logits.shape[1]]
    logits[:, : is_barred.shape[1]].masked_fill_(is_barred, -torch.inf)
    logits[:, is_barred.shape[1] :] = -torch.inf
    return logits


def _filtered_weights(logits: Tensor, table: _Table) -> Tensor:
    """Apply temperature, top-k, top-p and min-p to `logits`, whose best is 0 in each row. The best weighs 1."""
    temperature, top_k, top_p, floor = _columns(table, logits.device, "temperature", "top_k", "top_p", "min_p")
    if widest := int(table["top_k"].max()):
        kth = logits.topk(widest).values.gather(1, (top_k.long() - 1).clamp(min=0))
        logits.masked_fill_(logits < kth.where(top_k > 0, -torch.inf), -torch.inf)
    weights = logits.div_(temperature).exp_()
    if (table["top_p"] < 1).any():
        floor = floor.maximum(_nucleus_floor(weights, top_p).where(top_p < 1, 0))
    return weights.masked_fill_(weights < floor, 0)


def _nucleus_floor(weights: Tensor, top_p: Tensor) -> Tensor:
    """The least weight [rows, 1] among the heaviest tokens that make up `top_p` of a row.

    Nothing is sorted: positive floats are in the order of their bits, so a histogram finds it a digit at a time.
    """
    # A card adds to one bin at a time, and top-k or a mask leaves nearly all weights 0. Those may go to any bins.
    spread = torch.arange(weights.shape[1], dtype=torch.int32, device=weights.device) % 2**_DIGIT_BITS
    bits = weights.view(torch.int32).where(weights > 0, spread * (1 + 2**_DIGIT_BITS + 4**_DIGIT_BITS))
    wanted = top_p * weights.sum(-1, keepdim=True)
    floor = torch.zeros_like(wanted, dtype=torch.int32)
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        digits = (bits >> shift).bitwise_and_(2**_DIGIT_BITS - 1).long()
        histogram = weights.new_zeros(len(weights), 2**_DIGIT_BITS + 1).scatter_add_(1, digits, weights)
        from_digit_up = histogram.flip(1).cumsum(1).flip(1)
        digit = ((from_digit_up >= wanted).sum(1, keepdim=True) - 1).clamp(0, 2**_DIGIT_BITS - 1)
        floor |= digit.int() << shift
        if shift:
            wanted, weights = wanted - from_digit_up.gather(1, digit + 1), weights.where(digits == digit, 0)
    return floor.view(torch.float32)


def _draw(weights: Tensor, draws: NDArray[np.uint64]) -> Tensor:
    """Sample by an exponential race, which is the Gumbel-max trick without its logarithms.

    Unlike a search in the cumulative distribution, this gives the same token when rounding moves the logits a little,
    unless the two best candidates are that close.
    """
    groups = pad(weights, (0, -weights.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    keys = upload(np.stack([draws >> 32, draws & _LOW_32_BITS], axis=1).astype(np.int64), weights.device)
    times = _waiting_times(keys, GROUP + groups.shape[1])
    group = (groups.sum(-1) / times[:, GROUP:]).argmax(-1)
    members = groups[torch.arange(len(groups), device=weights.device), group]
    tokens: Tensor = group * GROUP + (members / times[:, :GROUP]).argmax(-1)
    return tokens


def _waiting_times(keys: Tensor, count: int) -> Tensor:
    """Exponential noise [rows, count] as a hash of `keys` [rows, 2]: the same on every device and in every batch."""
    bits = _mix(_mix(keys[:, :1] ^ _mix(torch.arange(count, device=keys.device))) ^ keys[:, 1:])
    # Apple's GPUs have no float64, and float32 would round a number near 1 to 1.
    uniform, rest = ((part.float() + 0.5) / 2**32 for part in (bits, _LOW_32_BITS - bits))
    return -torch.where(uniform < 0.5, uniform.log(), (-rest).log1p())


def _mix(bits: Tensor) -> Tensor:
    """A 32-bit xorshift-multiply hash. The multiplier is below 2^31, so that no product overflows."""
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & _LOW_32_BITS
    return bits ^ (bits >> 16)
