"""How the engine sees a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from prefixflow.engine.attention.backend import Attend, LayerKind
from prefixflow.engine.kv import KVPool
from prefixflow.engine.states import Segment


class Inputs(NamedTuple):
    """A step on the device. Each tensor is [tokens]."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    segments: Sequence[Segment] = ()


class Model(Protocol):
    @property
    def kinds(self) -> Sequence[LayerKind]:
        """One for each layer of the pool."""

    def forward(self, inputs: Inputs, logit_rows: Tensor, pool: KVPool, attend: Attend) -> Tensor:
        """Write the step's keys and values to the pool, and return float32 logits [logit rows, vocabulary]."""


class GraphModel(Protocol):
    """A model whose layers a CUDA graph can hold."""

    @property
    def kinds(self) -> Sequence[LayerKind]: ...

    def hidden(self, inputs: Inputs, pool: KVPool, attend: Attend) -> Tensor:
        """Write the step's keys and values to the pool, and return the last hidden states [tokens, width]."""

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """In float32, [rows, vocabulary]."""
