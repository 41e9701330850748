"""The host's time for one decode step of 1,024 rows, with no model: `python -m benchmarks.step_preparation`."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from benchmarks.shapes import make_workload
from prefixflow.engine import Request, Sampling
from prefixflow.engine.attention.tiles import Tiling
from prefixflow.engine.decoding.decoder import Reading
from prefixflow.engine.decoding.text import TextDecoder
from prefixflow.engine.measure.machine import describe_hardware
from prefixflow.engine.runners.buffers import StepLayout
from prefixflow.engine.runners.graphs import BUCKETS
from prefixflow.engine.scheduler import Batch, Scheduler
from prefixflow.engine.tree import tree_order

ROWS = 1024
SHAPES = {"One prefix": "1000x1,32x6144", "Two levels": "1000x1,500x192,32x32"}
TILING = Tiling(wide=32, narrow=4, enough=33)
"""What an H100 gets for the 8B shape."""
TARGET_MS = 2.0

_PREPARATION, _REST = ("schedule", "plan", "pack"), ("commit", "deliver")
_VOCABULARY, _END_TOKEN, _CAPACITY, _STEP_TOKENS = 128_256, 0, 400_000, 8192
_MAX_TOKENS, _END_CHANCE = 256, 1 / 128
_SETTLING_STEPS = 32


class Stopwatch:
    def __init__(self) -> None:
        self.milliseconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.milliseconds[phase] += 1000 * (time.perf_counter() - start)


def time_steps(shape: str, rows: int) -> list[dict[str, float]]:
    """Each phase's milliseconds in each step, from when the batch is full until no request waits.

    The calls come in the order of an engine that runs ahead. Answers end at random, and new rows take their places.
    """
    scheduler, draws = _scheduler(shape, rows), np.random.default_rng(0)
    layouts = [StepLayout(size, TILING) for size in BUCKETS]
    batch, steps = _launch(scheduler, layouts, Stopwatch()), []
    while scheduler.waiting:
        watch = Stopwatch()
        following = _launch(scheduler, layouts, watch)
        if len(scheduler.running) == rows:
            steps.append(watch.milliseconds)
        ends = draws.random(len(batch.reads)) < _END_CHANCE
        readings = [Reading(token) for token in np.where(ends, _END_TOKEN, _VOCABULARY - 1).tolist()]
        with watch.timing("deliver"):
            scheduler.deliver(batch, readings, np.empty(0))
        batch = following
    return steps[_SETTLING_STEPS:]


def _scheduler(shape: str, rows: int) -> Scheduler:
    scheduler = Scheduler(_CAPACITY, itertools.count(), share=True, max_tokens=_STEP_TOKENS, max_reads=rows)
    prompts = [np.asarray(row.prompt, np.int32) for row in make_workload(shape, _MAX_TOKENS, _VOCABULARY).rows]
    decoder = TextDecoder(Sampling(max_tokens=_MAX_TOKENS), frozenset([_END_TOKEN]))
    scheduler.waiting += (Request(id, prompt, decoder) for id, prompt in enumerate(sorted(prompts, key=tree_order)))
    return scheduler


def _launch(scheduler: Scheduler, layouts: list[StepLayout], watch: Stopwatch) -> Batch:
    with watch.timing("schedule"):
        batch = scheduler.schedule()
    assert batch is not None
    with watch.timing("plan"):
        plan = TILING.plan(batch.step)
    with watch.timing("pack"):
        # A step that no bucket holds runs eagerly, and is not packed.
        if layout := next((layout for layout in layouts if layout.holds(plan)), None):
            layout.pack(batch.step, plan, _CAPACITY)
    with watch.timing("commit"):
        scheduler.commit(batch)
    return batch


def _line(title: str, phases: tuple[str, ...], steps: list[dict[str, float]]) -> tuple[float, str]:
    table = np.array([[step[phase] for phase in phases] for step in steps])
    median, slow = np.percentile(table.sum(axis=1), [50, 95])
    parts = ", ".join(f"{phase} {ms:.2f}" for phase, ms in zip(phases, np.median(table, axis=0), strict=True))
    return float(median), f"  {title:<12}{median:5.2f} ms ({parts}); 95th percentile {slow:.2f}"


def main() -> None:
    print(describe_hardware())
    print(f"Medians for {ROWS:,} running rows. Sampling, launches and transfers need a device, and are left out.")
    for name, shape in SHAPES.items():
        steps = time_steps(shape, ROWS)
        median, preparation = _line("preparation", _PREPARATION, steps)
        print(f"\n{name} ({shape}), {len(steps):,} steps", preparation, _line("the rest", _REST, steps)[1], sep="\n")
        print(f"  Preparation in under {TARGET_MS:g} ms: {'met' if median < TARGET_MS else 'missed'}")


if __name__ == "__main__":
    main()
