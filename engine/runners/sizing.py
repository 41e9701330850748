"""How large the KV pool may be."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from prefixflow.engine.decoding.decoder import History, Read
from prefixflow.engine.decoding.sampler import Sampler
from prefixflow.engine.decoding.settings import Sampling
from prefixflow.engine.memory import free_bytes
from prefixflow.engine.runners.eager import Runner
from prefixflow.engine.slots import Extent
from prefixflow.engine.states import Segment
from prefixflow.engine.step import Step, StepBuilder
from prefixflow.engine.tree import Node

_HOST_SHARE = 0.5
_SPARE_SHARE = 0.04
"""Of a card's memory: for graphs, fragmentation and libraries that load later."""
_LEVELS, _NODE_TOKENS = 4, 64


def default_kv_bytes(device: torch.device, runner_for: Callable[[int], Runner], tokens: int, reads: int) -> int:
    """On a GPU, what a measured step of the largest size leaves. `runner_for` makes a runner with so many slots."""
    if device.type == "mps":
        return int(free_bytes(device) * _HOST_SHARE)
    if device.type != "cuda":
        return host_kv_bytes()
    working = _working_bytes(device, runner_for(tokens + _LEVELS * _NODE_TOKENS), tokens, reads)
    spare = _SPARE_SHARE * torch.cuda.get_device_properties(device).total_memory
    return max(0, int(free_bytes(device) - 1.5 * working - spare))


def host_kv_bytes() -> int:
    """Half of the free memory, of which only the slots in use become resident."""
    return int(free_bytes(torch.device("cpu")) * _HOST_SHARE)


def largest_step(tokens: int, reads: int) -> Step:
    """Short rows below a few shared levels, so that attention has as many partial results as it usually does."""
    builder, parent, segments = StepBuilder(), None, []
    for start in range(0, _LEVELS * _NODE_TOKENS, _NODE_TOKENS):
        parent = Node(parent, start, _NODE_TOKENS, [Extent(start, _NODE_TOKENS)])
    depth = _LEVELS * _NODE_TOKENS
    for first in range(0, tokens, _NODE_TOKENS):
        count = min(_NODE_TOKENS, tokens - first)
        builder.add(Node(parent, depth, count, [Extent(depth + first, count)]), depth, [0] * count)
        segments.append(Segment(count))
    builder.logit_rows += range(min(reads, tokens))
    return replace(builder.build(), segments=segments)


def _working_bytes(device: torch.device, runner: Runner, tokens: int, reads: int) -> int:
    """The peak above the weights and the pool, with the costliest way of sampling."""
    step = largest_step(tokens, reads)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    sampling = Sampling(temperature=1, top_p=0.5, repetition_penalty=2)
    costliest = [Read(sampling, history=History(np.zeros(1, np.int32), ())) for _ in step.logit_rows]
    Sampler().read(runner(step), costliest).wait()
    return torch.cuda.max_memory_allocated(device) - before
