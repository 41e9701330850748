"""One contender on one workload."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from transformers import PreTrainedModel

from benchmarks.gpu.engines import start_engine, start_row_flash
from benchmarks.gpu.estimate import Estimate, Trace, estimate
from benchmarks.gpu.peers import start_generate, start_generate_batch
from benchmarks.gpu.suite import Case, Suite
from benchmarks.workload import Workload
from prefixflow.engine.measure.arithmetic import count_flops, layer_weights, needed_work
from prefixflow.engine.measure.limits import Need
from prefixflow.engine.measure.llamas import Llama

OURS, BASELINE = "prefixflow", "flash per row"


@dataclass(frozen=True, slots=True)
class Contender:
    start: Callable[[PreTrainedModel, Suite], Callable[[Workload], Trace]]
    all_rows: bool = False
    shares_prefixes: bool = True


CONTENDERS = {
    OURS: Contender(start_engine, all_rows=True),
    BASELINE: Contender(start_row_flash, all_rows=True),
    "portable": Contender(partial(start_engine, attention="portable"), all_rows=True),
    "cache off": Contender(partial(start_engine, share=False), shares_prefixes=False),
    "generate": Contender(start_generate, shares_prefixes=False),
    "generate_batch": Contender(start_generate_batch),
}


def time_contender(name: str, case: Case) -> Estimate:
    suite, contender = case.suite, CONTENDERS[name]
    whole = case.workload(suite.new_tokens)
    sample = whole if name == OURS else case.workload(suite.sample_new_tokens)
    if not contender.all_rows:
        sample = sample.take(sample.sample(suite.sample_prompt_tokens))
    trace = _started(name, suite, case.model)(sample)
    return estimate(trace, sample, whole, shares_prefixes=contender.shares_prefixes)


def count_need(case: Case) -> Need:
    """The arithmetic with nothing computed twice, and the weights and the tree's KV read once for each new token."""
    suite, llama, steps = case.suite, case.model, case.suite.new_tokens
    prompts, model = [row.prompt for row in case.workload(steps).rows], llama.build("meta", suite.dtype)
    work = needed_work(prompts, [[0] * steps] * len(prompts))
    weights = layer_weights(model) + llama.vocabulary * llama.width
    slots = steps * work.tree_tokens + len(prompts) * sum(range(steps))
    numbers = steps * weights + slots * 2 * llama.layers * llama.kv_heads * llama.head_size
    return Need(count_flops(model, work), numbers * suite.dtype.itemsize)


def release() -> None:
    """Give the last contender's memory back to the card."""
    _started.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()


@lru_cache(maxsize=1)
def _started(name: str, suite: Suite, model: Llama) -> Callable[[Workload], Trace]:
    """Kept for all workloads, which have no prefix in common with each other or with the warm-up."""
    release()
    run = CONTENDERS[name].start(model.build(suite.device, suite.dtype), suite)
    run(Case(suite, model, suite.warm_up).workload(3))
    return run
