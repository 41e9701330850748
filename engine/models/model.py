"""How the engine sees a model."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from prefixflow.engine.attention.backend import Attend
from prefixflow.engine.kv import KVPool, LayerShape
from prefixflow.engine.step import Step


class Model(Protocol):
    @property
    def kv_shapes(self) -> Sequence[LayerShape]: ...

    def forward(self, step: Step, pool: KVPool, attend: Attend) -> Tensor:
        """Write the step's keys and values to the pool, and return logits [logit rows, vocabulary]."""


def on_device(step: Step, device: torch.device) -> tuple[Tensor, ...]:
    """The step's tokens, positions, slots and logit rows."""
    arrays = (step.tokens, step.positions, step.slots, step.logit_rows)
    return tuple(torch.from_numpy(array).to(device, non_blocking=True) for array in arrays)
