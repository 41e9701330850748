"""The fastest that this machine multiplies matrices, which bounds every contender."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from prefixflow.engine.native.layers import PackedLinear, floats

SIZES = ((512, 1024, 1024), (2048, 1024, 1024), (2048, 2048, 2048))
"""Rows, inputs and outputs of each product."""
SECONDS_EACH = 0.5


class Ceiling(NamedTuple):
    flops_per_second: float
    kernel: str


@torch.inference_mode()
def measure_ceiling(dtype: torch.dtype = torch.float32) -> Ceiling:
    """The best single product over all sizes and kernels: a low ceiling would flatter every share of it."""
    return max(
        Ceiling(2 * rows * inputs * outputs / _best_seconds(product), f"{kernel}, {rows} x {inputs} x {outputs}")
        for rows, inputs, outputs in SIZES
        for kernel, product in _products(torch.randn(rows, inputs).to(dtype), torch.randn(outputs, inputs).to(dtype))
    )


def _products(rows: torch.Tensor, weight: torch.Tensor) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each way to multiply `rows` [rows, inputs] by `weight` [outputs, inputs]."""
    result = rows.new_empty(len(rows), len(weight))
    yield "torch's default", lambda: torch.mm(rows, weight.T, out=result)
    with suppress(OSError):  # No compiler.
        layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
        layer.weight.data = weight.bfloat16().to(weight.dtype)
        own = PackedLinear([layer])
        yield "prefixflow's own", partial(own, rows.float(), floats(len(rows), own.width))
    if torch.backends.mkldnn.is_available() and weight.dtype == torch.float32:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(rows))
        yield (
            "oneDNN with packed weights",
            lambda: torch.ops.mkldnn._linear_pointwise(rows, packed, None, "none", [], ""),
        )


def _best_seconds(product: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS_EACH:
        start = time.perf_counter()
        product()
        times.append(time.perf_counter() - start)
    return min(times)
