"""Reads from a model's own masks how far each layer sees, which a short probe could not show."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FAR = 1 << 16


class CannotShareError(Exception):
    """The model keeps state, or attends in a way, that the tree does not cover. The message says which."""


class Reach(NamedTuple):
    window: int | None = None
    is_chunked: bool = False


def describe_mask(
    *, mask_function: Callable[..., Tensor], device: torch.device, local_size: int | None = None, **_: Any
) -> Tensor:
    """What transformers calls to build a mask. Gives one that hides nothing, and that `reach_of` can read."""
    query = 2 * (local_size or _FAR)
    keys = torch.arange(query + 2, device=device)
    sees = mask_function(keys[:1], keys[:1], keys[query, None], keys)
    oldest = {Reach(): 0}
    if local_size:
        oldest |= {Reach(local_size): query - local_size + 1, Reach(local_size, is_chunked=True): query}
    mask = torch.zeros(1, 1, 1, 1, device=device)
    vars(mask)["reach"] = next(
        (reach for reach, first in oldest.items() if sees.equal((first <= keys) & (keys <= query))), None
    )
    return mask


def reach_of(mask: Tensor | None) -> Reach:
    """A mask that the model made or changed by itself has no description."""
    reach: Reach | None = getattr(mask, "reach", None)
    if reach is None:
        raise CannotShareError("its attention mask is not causal, sliding or chunked")
    return reach
