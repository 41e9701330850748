"""Chooses how to launch the attention kernel for a kind of layer, by checking and timing it on the card."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from triton.runtime import OutOfResources

from prefixflow.engine.attention.backend import Backend, LayerKind
from prefixflow.engine.attention.portable import PortableAttention
from prefixflow.engine.attention.tile_shapes import Card, Kernel
from prefixflow.engine.attention.tiled import TiledAttention
from prefixflow.engine.runners.kernel_checks import Row, check_backend, made_up_layer, made_up_step

logger = logging.getLogger(__name__)

_TIMED_DEVICES = {"cuda"}
_TIMED_PREFIX, _TIMED_ROWS = 4096, [Row(32, 32)] * 32 + [Row(48, 1)] * 256
_TIMED_WINDOW = 2048
_PORTABLE_LEAD = 1.25
"""How much faster the portable back end must be to win. It plans more on the host, and no graph can hold it."""
_ALWAYS_SPLIT = 1 << 20


def tune(kind: LayerKind, dtype: torch.dtype, device: torch.device, may_yield: bool) -> Kernel | None:
    """The fastest launch. None if it `may_yield` and the portable back end is faster. Raises if it cannot be used."""
    kernel, *others = Kernel.candidates(kind.heads, kind.shape.kv_heads, kind.shape.key_size, dtype, Card.of(device))
    if device.type in _TIMED_DEVICES:
        seconds = _stopwatch(kind, dtype, device)
        times = {kernel: seconds(_launching(kind, kernel, device))}
        for other in others:
            with suppress(OutOfResources):
                times[other] = seconds(_launching(kind, other, device))
        kernel, portable = min(times, key=times.__getitem__), math.inf
        if may_yield:
            with suppress(torch.OutOfMemoryError):
                portable = seconds(PortableAttention)
        if (lead := times[kernel] / portable) > _PORTABLE_LEAD:
            logger.warning("On this card the portable back end is %.1f times as fast for layers with %s.", lead, kind)
            return None
    check_backend(checked_backend(kind, kernel, device), kind, dtype, device)
    return kernel


def checked_backend(kind: LayerKind, kernel: Kernel, device: torch.device) -> Backend:
    """The kernel as it is checked: it splits long nodes on a card of any size."""
    return _launching(kind, replace(kernel, tiling=replace(kernel.tiling, enough=_ALWAYS_SPLIT)), device)


def _launching(kind: LayerKind, kernel: Kernel, device: torch.device) -> Backend:
    return partial(TiledAttention.of_step, device=device, kernels={kind: kernel})


def _stopwatch(kind: LayerKind, dtype: torch.dtype, device: torch.device) -> Callable[[Backend], float]:
    """Times a back end on one layer of a step with prefill and decoding rows below a long prefix."""
    step = made_up_step(_TIMED_PREFIX, _TIMED_ROWS)
    queries, kv, scoring = made_up_layer(step, kind, dtype, device)
    layer = queries, kv, replace(scoring, window=_TIMED_WINDOW if kind.has_window else None)

    def seconds(backend: Backend) -> float:
        attend, times = backend(step), []
        for _ in range(3):  # The first also compiles and plans.
            start = time.perf_counter()
            for _ in range(4):
                outputs = attend(*layer)
            outputs[0, 0, 0].item()  # Waits for the device.
            times.append(time.perf_counter() - start)
        return min(times)

    return seconds
