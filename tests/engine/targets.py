"""Where an oracle test runs: a device, a dtype, and on a card eagerly or in graphs."""

import copy
from dataclasses import dataclass

import pytest
import torch
from transformers import PreTrainedModel

from prefixflow.engine import Engine
from prefixflow.engine.models.fused import can_fuse
from prefixflow.engine.models.split import can_split
from tests.engine.oracle import TOLERANCE, own_logprobs

_TIMES_OWN_ROUNDING = 3


@dataclass(frozen=True)
class Target:
    device: str
    dtype: torch.dtype
    attention: str = "triton"
    graphs: bool = False

    def __str__(self) -> str:
        way = self.attention if self.device == "cpu" else "graphs" if self.graphs else "eager"
        return "-".join([self.device, str(self.dtype).removeprefix("torch."), way])

    @torch.no_grad()
    def place(self, reference: PreTrainedModel) -> "Subject":
        """`reference` stays in float32 on the CPU, and its weights are rounded to those of the copy that runs."""
        model = copy.deepcopy(reference).to(self.device)
        # As in a loaded model, rotary frequencies and other buffers stay in float32.
        for weight, exact in zip(model.parameters(), reference.parameters(), strict=True):
            weight.data = weight.data.to(self.dtype)
            exact.copy_(weight)
        if self.dtype == torch.float32:
            return Subject(self, model, reference, TOLERANCE)
        tokens = torch.randint(model.config.vocab_size, (200,), generator=torch.Generator().manual_seed(0)).tolist()
        own, exact = (own_logprobs(each, tokens, len(tokens)) for each in (model, reference))
        return Subject(self, model, reference, _TIMES_OWN_ROUNDING * float((own - exact).abs().max()))


@dataclass(frozen=True)
class Subject:
    target: Target
    model: PreTrainedModel
    reference: PreTrainedModel
    tolerance: float
    """For one log-probability. In 16 bits, a few times the worst that transformers' own rounding does to this model."""

    def engine(self, kv_memory: int = 2**20, **options) -> Engine:
        """On the target's own path: a fallback would pass every comparison, and test nothing of that path."""
        engine = Engine(self.model, kv_memory=kv_memory, attention=self.target.attention, **options)
        if self.target.device == "cpu":
            assert engine.attention == self.target.attention
            return engine
        assert engine.forward == ("graphs" if can_fuse(self.model) or can_split(self.model) else "stock")
        if not self.target.graphs:
            engine.step = _without_graphs(engine.step)
        return engine


def _without_graphs(step):
    def eagerly():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("prefixflow.engine.runners.buffers.StepLayout.holds", lambda *_: False)
            return step()

    return eagerly


_DTYPES = torch.float32, torch.bfloat16
TARGETS = [
    *(Target("cpu", dtype, "native") for dtype in _DTYPES),
    Target("cpu", torch.bfloat16, "portable"),
    *(
        pytest.param(Target("cuda", dtype, graphs=way), marks=pytest.mark.gpu)
        for dtype in _DTYPES
        for way in (False, True)
    ),
]
