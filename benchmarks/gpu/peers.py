"""The contenders from transformers, with its default settings. All prompts of a workload have one length."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from benchmarks.errors import BenchmarkError
from benchmarks.gpu.estimate import Trace
from benchmarks.gpu.suite import Suite
from benchmarks.workload import Workload


def start_generate(model: PreTrainedModel, _: Suite) -> Callable[[Workload], Trace]:
    return partial(_generate, model)


def start_generate_batch(model: PreTrainedModel, _: Suite) -> Callable[[Workload], Trace]:
    return partial(_generate_batch, model)


class _Clock:
    """A streamer. `generate` hands it the prompts, and then each step's tokens once they are on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _generate(model: Any, workload: Workload) -> Trace:
    tokens, clock = torch.tensor([row.prompt for row in workload.rows], device=model.device), _Clock()
    model.generate(tokens, _greedy(workload), attention_mask=torch.ones_like(tokens), streamer=clock)
    return Trace(clock.times[-1] - clock.times[0], float(np.median(np.diff(clock.times[1:]))), "one batch")


def _generate_batch(model: Any, workload: Workload) -> Trace:
    """Timed by the requests' own records, which leave out the set-up that each call begins with."""
    prompts, limit = [row.prompt for row in workload.rows], workload.rows[0].max_tokens
    # On a CPU its default would take most of the host's memory.
    sizes = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64) if model.device.type == "cpu" else None
    outputs = list(model.generate_batch(prompts, _greedy(workload), sizes, record_timestamps=True).values())
    # It logs a failure and returns what it has.
    if sum(len(output.generated_tokens) == limit for output in outputs) < len(prompts):
        cause = next((output.error for output in outputs if output.error), "see its log")
        raise BenchmarkError(f"generate_batch did not answer every row: {cause}")
    times = np.array([output.timestamps for output in outputs])
    seconds = float(times.max() - min(output.created_time for output in outputs))
    return Trace(seconds, float(np.median(np.diff(times))), "continuous batching")


def _greedy(workload: Workload) -> GenerationConfig:
    return GenerationConfig(max_new_tokens=workload.rows[0].max_tokens, do_sample=False, pad_token_id=0)
