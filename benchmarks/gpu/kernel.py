"""One layer's attention in one decode step: the tree kernel against flash attention for each row."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from triton.testing import do_bench

from benchmarks.errors import BenchmarkError
from benchmarks.gpu.row_flash import RowFlash
from benchmarks.gpu.suite import Case
from benchmarks.shapes import levels
from prefixflow.engine.attention.backend import Scoring
from prefixflow.engine.attention.tiled import TiledAttention
from prefixflow.engine.kv import LayerKV, LayerShape
from prefixflow.engine.measure.limits import Need
from prefixflow.engine.slots import Extent
from prefixflow.engine.step import Step, StepBuilder
from prefixflow.engine.tree import Node

_TOLERANCE = 0.03


class KernelTimes(NamedTuple):
    tree_seconds: float
    flash_seconds: float
    need: Need


def decode_step(shape: str, answered: int) -> tuple[Step, int]:
    """A step in which every row has `answered` tokens of its answer, and the slots that its tree fills."""
    *shared, (own, rows) = levels(shape)
    nodes, slots = [Node(None, 0, 0, [])], 0
    for length, fan_out in [*shared, (own + answered, rows)]:
        parents = [parent for parent in nodes for _ in range(fan_out)]
        nodes = [Node(p, p.end, length, [Extent(slots + i * length, length)]) for i, p in enumerate(parents)]
        slots += len(nodes) * length
    builder = StepBuilder()
    for leaf in nodes:
        builder.add(leaf, leaf.end - 1, [0])
    return builder.build(), slots


@torch.inference_mode()
def time_kernel(case: Case) -> KernelTimes:
    """Halfway through the answers. Planning is done once a step for all layers, and is left out for both."""
    suite, model, size = case.suite, case.model, case.model.head_size
    device, scoring = torch.device(suite.device), Scoring(size**-0.5)
    step, slots = decode_step(case.shape, suite.new_tokens // 2)
    kv = LayerKV(LayerShape(model.kv_heads, size, size), slots, suite.dtype, device)
    queries = torch.randn(len(step.tokens), model.heads, size, dtype=suite.dtype, device=device)
    moved = kv.keys.normal_().nbytes + kv.values.normal_().nbytes + 2 * queries.nbytes
    tree = partial(TiledAttention.of_step(step, device), queries, kv, scoring)
    flash = partial(RowFlash(step, model.heads // model.kv_heads, device), queries, kv, scoring)
    expected = flash().float()
    if not (error := float((tree() - expected).norm() / expected.norm())) < _TOLERANCE:
        raise BenchmarkError(f"the tree kernel and flash attention differ by {error:.1%}")
    need = Need(4 * model.width * int((step.positions + 1).sum()), moved)
    return KernelTimes(_median_seconds(tree, suite.device), _median_seconds(flash, suite.device), need)


def _median_seconds(work: Callable[[], object], device: str) -> float:
    """On a card, by its own events and with its cache cleared before each run. On a CPU, one run."""
    if device == "cuda":
        return float(do_bench(work, return_mode="median")) / 1000
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
