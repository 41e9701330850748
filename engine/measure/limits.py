"""A device's measured limits, and the least that a piece of work asks of them."""

import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch

_SIDES = {"cuda": (4096, 8192), "cpu": (512,)}
_COPIED_BYTES = {"cuda": 2**29, "cpu": 2**27}
"""More than any cache holds."""
_REPEATS = {"cuda": 10, "cpu": 3}


class Need(NamedTuple):
    flops: int
    bytes: int


class Limits(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def shares(self, need: Need, seconds: float) -> tuple[float, float]:
        """Of the arithmetic and of the bandwidth."""
        return need.flops / seconds / self.flops_per_second, need.bytes / seconds / self.bytes_per_second


def measure_limits(device: torch.device, dtype: torch.dtype) -> Limits:
    """The best large product and the best large copy, since a low limit would flatter every share of it.

    A CPU has faster kernels than PyTorch's default one, and `measure_ceiling` tries those.
    """
    random, rates = partial(torch.randn, device=device, dtype=dtype), []
    for side in _SIDES[device.type]:
        rows, weight = random(side, side), random(side, side)
        rates += [2 * side**3 / _best_seconds(partial(torch.mm, rows, w), device) for w in (weight, weight.T)]
    source = random(1024).repeat(_COPIED_BYTES[device.type] // dtype.itemsize // 1024)
    copy_seconds = _best_seconds(partial(torch.empty_like(source).copy_, source), device)
    return Limits(max(rates), 2 * source.nbytes / copy_seconds)


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """A card gets all repeats queued at once, so that its own events time the work and not the launches."""
    repeats = range(_REPEATS[device.type])
    if device.type == "cpu":
        times = []
        for _ in repeats:
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return min(times)
    stream = torch.cuda.current_stream(device)
    events = [stream.record_event(torch.cuda.Event(enable_timing=True))]
    for _ in repeats:
        work()
        events.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
    stream.synchronize()
    return min(float(start.elapsed_time(end)) for start, end in pairwise(events)) / 1000
