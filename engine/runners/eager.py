"""Runs a step as it is, launch by launch."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from prefixflow.engine.attention.backend import Backend
from prefixflow.engine.kv import KVPool
from prefixflow.engine.models.model import Inputs, Model
from prefixflow.engine.step import Step
from prefixflow.engine.transfer import upload


class Runner(Protocol):
    def __call__(self, step: Step, picks: Tensor | None = None) -> Tensor:
        """Float32 logits [logit rows, vocabulary]. `picks` are the last step's, if the host has not seen them."""


def with_picks(tokens: Tensor, picks: Tensor | None) -> Tensor:
    """Fill in the tokens that were not known when the step was laid out: `~i` stands for pick `i`."""
    if picks is None:
        return tokens
    # A failed pick is -1. Its request ends with an error, and what runs in its place is never read.
    return tokens.where(tokens >= 0, picks[(~tokens).clamp(min=0)].clamp(min=0))


@dataclass
class EagerRunner:
    model: Model
    pool: KVPool
    backend: Backend
    steps: int = 0

    def __call__(self, step: Step, picks: Tensor | None = None) -> Tensor:
        device = self.pool[0].keys.device
        tokens, positions, slots, logit_rows = (
            upload(array, device) for array in (step.tokens, step.positions, step.slots, step.logit_rows)
        )
        inputs = Inputs(with_picks(tokens, picks), positions, slots, step.segments)
        logits = self.model.forward(inputs, logit_rows, self.pool, self.backend(step))
        self.steps += 1
        return logits
