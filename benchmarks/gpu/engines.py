"""The contenders that run on prefixflow's engine."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from transformers import PreTrainedModel

from benchmarks.errors import BenchmarkError
from benchmarks.gpu.estimate import Trace
from benchmarks.gpu.row_flash import RowFlash
from benchmarks.gpu.suite import Suite
from benchmarks.workload import Workload
from prefixflow.engine import Engine, Sampling
from prefixflow.engine.attention.backend import Attend
from prefixflow.engine.runners.eager import EagerRunner
from prefixflow.engine.runners.graphs import GraphRunner
from prefixflow.engine.runners.probe import Probe
from prefixflow.engine.step import Step


def start_engine(
    model: PreTrainedModel, suite: Suite, *, attention: str | None = None, share: bool = True
) -> Callable[[Workload], Trace]:
    engine = Engine(model, kv_memory=suite.kv_memory, attention=attention or suite.attention, share=share)
    return partial(_run, engine, f"{engine.attention}, {engine.forward}")


def start_row_flash(model: PreTrainedModel, suite: Suite) -> Callable[[Workload], Trace]:
    """The same engine with other attention in its decode steps. Steps with prefill keep the tree kernel."""
    # The engine takes no back end from outside, so its runner is exchanged here.
    engine = Engine(model, kv_memory=suite.kv_memory, attention=suite.attention)
    assert engine._loop is not None
    own = engine._loop.runner
    tree = own._eager if isinstance(own, GraphRunner) else own
    assert isinstance(tree, EagerRunner)
    group = model.config.num_attention_heads // model.config.num_key_value_heads

    def backend(step: Step) -> Attend:
        return RowFlash(step, group, model.device) if len(step.logit_rows) == len(step.tokens) else tree.backend(step)

    runner, probe = replace(tree, backend=backend), Probe(model.config.vocab_size, model.dtype, suffix=1)
    probe.check(runner, probe.logits(tree), "the tree kernel's")
    engine._loop.runner = runner
    return partial(_run, engine, "no graphs")


def _run(engine: Engine, ran: str, workload: Workload) -> Trace:
    # Made before the clock starts: the engine takes arrays, and a long prefix is slow to convert for each row.
    requests = [
        engine.request(id, row.prompt, Sampling(max_tokens=row.max_tokens)) for id, row in enumerate(workload.rows)
    ]
    start, steps = time.perf_counter(), []
    engine.submit(requests)
    while engine.busy:
        before, tokens = time.perf_counter(), engine.forward_tokens
        for completion in engine.step():
            if completion.error:
                raise BenchmarkError(f"row {completion.id}: {completion.error}")
        if 0 < engine.forward_tokens - tokens <= len(requests):
            steps.append((engine.forward_tokens - tokens, time.perf_counter() - before))
    seconds = time.perf_counter() - start
    # Steps with prefill have more tokens than there are rows, and the last steps have fewer rows.
    fullest = max(tokens for tokens, _ in steps)
    return Trace(seconds, statistics.median_low(taken for tokens, taken in steps if tokens == fullest), ran)
