"""The card's measured limits, and the least that a piece of work asks of them."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from triton.testing import do_bench

from benchmarks.gpu.suite import Suite

_SIDES = {"cuda": (4096, 8192), "cpu": (64,)}
_COPIED_NUMBERS = {"cuda": 2**29, "cpu": 2**16}


class Need(NamedTuple):
    flops: int
    bytes: int


class Card(NamedTuple):
    name: str
    flops_per_second: float
    bytes_per_second: float

    def shares(self, need: Need, seconds: float) -> tuple[float, float]:
        """Of its arithmetic and of its bandwidth."""
        return need.flops / seconds / self.flops_per_second, need.bytes / seconds / self.bytes_per_second


def median_seconds(work: Callable[[], object], device: str) -> float:
    """On a card, by its own events and with its cache cleared before each run. On a CPU, one run."""
    if device == "cuda":
        return float(do_bench(work, return_mode="median")) / 1000
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_card(suite: Suite) -> Card:
    """The best large product, since a low ceiling would flatter every share of it, and a large copy."""
    device, rates = suite.device, []
    random = partial(torch.randn, device=device, dtype=suite.dtype)
    for side in _SIDES[device]:
        rows, weight = random(side, side), random(side, side)
        rates += [2 * side**3 / median_seconds(partial(torch.mm, rows, w), device) for w in (weight, weight.T)]
    source = random(_COPIED_NUMBERS[device])
    copy_seconds = median_seconds(partial(torch.empty_like(source).copy_, source), device)
    name = torch.cuda.get_device_name() if device == "cuda" else "a CPU, as a check: no figure is a speed"
    return Card(name, max(rates), 2 * source.nbytes / copy_seconds)
