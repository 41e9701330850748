"""The models and workloads that are timed."""

from dataclasses import dataclass

import torch

from benchmarks.shapes import make_workload
from benchmarks.workload import Workload
from prefixflow.engine.measure.llamas import LLAMA_1B, LLAMA_8B, Llama


@dataclass(frozen=True, slots=True)
class Suite:
    device: str
    dtype: torch.dtype
    models: tuple[Llama, ...]
    shapes: tuple[str, ...]
    """As `make_workload` takes them."""
    new_tokens: int
    sample_new_tokens: int
    """What a slow contender decodes."""
    sample_prompt_tokens: int
    """What a contender gets if it cannot take all rows at once."""
    labelled: str
    """The shape of the labelling run."""
    warm_up: str
    attention: str
    kv_memory: int | None = None


@dataclass(frozen=True, slots=True)
class Case:
    suite: Suite
    model: Llama
    shape: str

    def workload(self, new_tokens: int) -> Workload:
        return make_workload(self.shape, new_tokens, self.model.vocabulary)


SHORT_PREFIX, LONG_PREFIX = "1000x1,32x1024", "16000x1,32x1024"

FULL = Suite(
    device="cuda",
    dtype=torch.bfloat16,
    models=(LLAMA_8B, LLAMA_1B),
    shapes=(SHORT_PREFIX, LONG_PREFIX, "32x1024", "4000x1,32x1024", "1000x1,2000x32,32x32"),
    new_tokens=128,
    sample_new_tokens=16,
    sample_prompt_tokens=32_768,
    labelled="1000x1,32x4096",
    warm_up="300x1,32x64",
    attention="triton",  # It never falls back, so a figure cannot be another path's.
)

TINY = Suite(
    device="cpu",
    dtype=torch.float32,
    models=(Llama("tiny", 1, 32, 32, heads=2, kv_heads=1, vocabulary=256),),
    shapes=("6x1,3x2,2x2",),
    new_tokens=4,
    sample_new_tokens=3,
    sample_prompt_tokens=22,
    labelled="6x1,2x3",
    warm_up="2x1",
    attention="portable",  # The interpreter takes minutes over whole engines. It runs attention alone.
    kv_memory=2**16,
)
