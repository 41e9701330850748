"""Products of 16-bit numbers that stay in float32. Scores and logits go into exponentials, which magnify rounding."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import linear

_WIDENED_NUMBERS = 1 << 22
"""How much of a weight is in float32 at a time."""


def float32_bmm(left: Tensor, right: Tensor) -> Tensor:
    """[batch, n, k] by [batch, k, m], both of one dtype."""
    if _has_float32_output(left.device, left.dtype):
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def float32_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `linear`, with no float32 copy of the whole weight."""
    if weight.dtype == torch.float32:
        return linear(rows, weight, bias)
    flat = rows.flatten(0, -2)
    if not len(flat):
        product = flat.new_empty(0, len(weight), dtype=torch.float32)
    elif rows.dtype == weight.dtype and _has_float32_output(weight.device, weight.dtype):
        product = torch.mm(flat, weight.T, out_dtype=torch.float32)
    else:
        flat, count = flat.float(), max(1, _WIDENED_NUMBERS // weight.shape[1])
        product = flat.new_empty(len(flat), len(weight))
        for part, target in zip(weight.split(count), product.split(count, dim=1), strict=True):
            target.copy_(flat @ part.detach().float().T)
    return (product if bias is None else product.add_(bias)).view(*rows.shape[:-1], len(weight))


@cache
def _has_float32_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device's 16-bit product can hand over its float32 sums. It depends on the card and on the build."""
    if device.type != "cuda" or dtype == torch.float32:
        return False
    ones = torch.ones(2, 8, 8, dtype=dtype, device=device)
    try:
        torch.mm(ones[0], ones[1], out_dtype=torch.float32)
        torch.bmm(ones, ones, out_dtype=torch.float32)
    except RuntimeError:
        return False
    return True
