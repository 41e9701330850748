"""How each row of a step's logits is to be read, as one table for whichever code does the picking."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from prefixflow.engine.decoding.decoder import Masks

CHOICE = np.dtype(
    [
        *((name, np.float32) for name in ("temperature", "top_p", "min_p", "repetition", "presence", "frequency")),
        *((name, np.int32) for name in ("top_k", "history", "mask", "is_scored")),
        ("draw", np.uint64),
    ]
)
"""`history` and `mask` are rows of those tables, or -1. `native/pick.c` has the same structure."""
GREEDY_CHOICE = np.array([(0, 1, 0, 1, 0, 0, 0, -1, -1, 0, 0)], CHOICE)
GROUP = 256
"""A draw picks a group of so many neighboring tokens first, and then a token in it, so that it needs little noise."""


class Choices(NamedTuple):
    table: np.ndarray[tuple[int, ...], np.dtype[np.void]]
    """A `CHOICE` for each row."""
    histories: Tensor
    """[histories, vocabulary], int16: twice a token's count in the answer, plus 1 if the prompt has it."""
    masks: Masks


Picker = Callable[[Tensor, Choices], tuple[Tensor, Tensor]]
"""From logits [rows, vocabulary] in float32, which it may overwrite, to two results [rows].

The first is the pick, or -1 where the logits are not finite. The second, if the row is scored, is the log-sum-exp of
its logits as they came, or NaN where that is not finite.
"""
