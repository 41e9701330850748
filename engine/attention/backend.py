"""What a model asks of an attention back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from torch import Tensor

from prefixflow.engine.kv import LayerKV, LayerShape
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
    is_chunked: bool = False
    """The window does not slide: positions are cut into chunks of its size, and a query sees only its own."""


class LayerKind(NamedTuple):
    """All that decides which code a back end runs for a layer."""

    heads: int
    shape: LayerShape
    has_window: bool = False
    has_softcap: bool = False
    has_sinks: bool = False
    has_chunks: bool = False

    @classmethod
    def of(cls, heads: int, shape: LayerShape, scoring: Scoring) -> Self:
        has_sinks = scoring.sinks is not None
        return cls(heads, shape, bool(scoring.window), bool(scoring.softcap), has_sinks, scoring.is_chunked)

    def __str__(self) -> str:
        window = "chunks" if self.has_chunks else "a window"
        features = {window: self.has_window, "a soft cap": self.has_softcap, "sinks": self.has_sinks}
        return " and ".join([f"{self.heads} heads of size {self.shape.key_size}", *filter(features.get, features)])


class Attend(Protocol):
    def __call__(self, queries: Tensor, kv: LayerKV, scoring: Scoring) -> Tensor:
        """`queries` [tokens, heads, key size] to outputs [tokens, heads, value size]."""


Backend = Callable[[Step], Attend]
"""Plans a step once, for all layers."""
