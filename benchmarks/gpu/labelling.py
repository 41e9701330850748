"""How much of a labelling run the card spends working, and not waiting for the host."""

import random
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch.profiler import DeviceType, ProfilerActivity, profile

from benchmarks.errors import BenchmarkError
from benchmarks.gpu.suite import Case
from prefixflow.engine import Engine, Request
from prefixflow.engine.decoding.labels import LabelSearch, LabelTrie

LABELS = 20
_TRACED = {"cuda": (ProfilerActivity.CUDA, DeviceType.CUDA), "cpu": (ProfilerActivity.CPU, DeviceType.CPU)}


class Labelling(NamedTuple):
    seconds: float
    busy_seconds: float
    rows: int
    label_tokens: int
    ran: str

    @property
    def busy_share(self) -> float:
        return self.busy_seconds / self.seconds


def time_labelling(case: Case) -> Labelling:
    """Both times are of one traced run, from submitting to the last answer. Tracing slows only the host."""
    suite, rng = case.suite, random.Random(0)
    engine = Engine(case.model.build(suite.device, suite.dtype), kv_memory=suite.kv_memory, attention=suite.attention)
    tokens = range(1, case.model.vocabulary)
    labels = [[first, *rng.choices(tokens, k=rng.randint(0, 3))] for first in rng.sample(tokens, LABELS)]
    search = LabelSearch(LabelTrie(labels, [0]))
    warm_up, requests = (
        [Request(id, np.asarray(row.prompt, np.int32), search) for id, row in enumerate(each.workload(1).rows)]
        for each in (replace(case, shape=suite.warm_up), case)
    )
    _label(engine, warm_up)
    activity, device_type = _TRACED[suite.device]
    with profile(activities=[activity]) as trace:
        start = time.perf_counter()
        label_tokens = _label(engine, requests)
        seconds = time.perf_counter() - start
    work = [event.time_range for event in trace.events() if event.device_type == device_type]
    if not work:
        raise BenchmarkError("the profiler saw no work on the device; this host may not allow tracing")
    busy_seconds = covered((span.start, span.end) for span in work) / 1e6
    return Labelling(seconds, busy_seconds, len(requests), label_tokens, f"{engine.attention}, {engine.forward}")


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The time in which at least one of the spans is open."""
    total, reached = 0.0, -np.inf
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _label(engine: Engine, requests: list[Request]) -> int:
    """The tokens that ran after the prompts."""
    engine.submit(requests)
    tokens = 0
    while engine.busy:
        for completion in engine.step():
            if completion.error:
                raise BenchmarkError(f"row {completion.id}: {completion.error}")
            tokens += completion.decode_tokens
    return tokens
