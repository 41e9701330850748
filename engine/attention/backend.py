"""What a model asks of an attention back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from prefixflow.engine.kv import LayerKV
from prefixflow.engine.step import Step


@dataclass(frozen=True, slots=True)
class Scoring:
    """How one layer turns products of queries and keys into weights."""

    scale: float
    window: int | None = None
    """A query sees this many keys, its own included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads]: a logit that takes part in the softmax and has no value."""


class Attend(Protocol):
    def __call__(self, queries: Tensor, kv: LayerKV, scoring: Scoring) -> Tensor:
        """`queries` [tokens, heads, key size] to outputs [tokens, heads, value size]."""


Backend = Callable[[Step], Attend]
"""Plans a step once, for all layers."""
