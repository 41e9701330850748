"""Checks each kernel alone, on random numbers in a model's own shapes.

A whole model hides a small fault under its rounding, and would not say which kernel has it.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from prefixflow.engine.attention.backend import Backend, LayerKind, Scoring
from prefixflow.engine.attention.portable import PortableAttention
from prefixflow.engine.kv import LayerKV
from prefixflow.engine.models.llama import Llama
from prefixflow.engine.models.projection import Projection
from prefixflow.engine.ops import Norm, Ops, TorchOps
from prefixflow.engine.slots import Extent
from prefixflow.engine.step import Step, StepBuilder
from prefixflow.engine.tree import Node

TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.002, torch.bfloat16: 0.015}
"""For the relative error of the worst token. docs/gpu.md has what rounding measures on real weights."""
OPERATIONS = ("add_norm", "rotate_and_store", "gate")

_LONG_NODE = 400
"""Enough keys to be split."""
_WINDOW, _SOFTCAP = 150, 2.0
"""A model's own are too large to show in a small step. Their values are arguments, so the same code runs."""


class Row(NamedTuple):
    """A request in a made-up step. It runs the last `queries` of its own `keys`."""

    keys: int
    queries: int
    is_below_prefix: bool = True


def made_up_step(prefix: int, rows: Sequence[Row]) -> Step:
    shared, builder, slot = Node(None, 0, prefix, [Extent(0, prefix)]), StepBuilder(), prefix
    for keys, queries, is_below_prefix in rows:
        parent, start = (shared, prefix) if is_below_prefix else (None, 0)
        builder.add(Node(parent, start, keys, [Extent(slot, keys)]), start + keys - queries, [0] * queries)
        slot += keys
    return builder.build()


def made_up_layer(
    step: Step, kind: LayerKind, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, LayerKV, Scoring]:
    """What a back end is called with."""
    normal, slots = _normal(dtype, device), int(step.slots.max()) + 1
    kv = LayerKV(kind.shape, 0, dtype, device)
    kv.keys, kv.values = (normal(kind.shape.kv_heads, slots, size) for size in kind.shape[1:])
    scoring = Scoring(
        scale=kind.shape.key_size**-0.5,
        window=_WINDOW if kind.has_window else None,
        softcap=_SOFTCAP if kind.has_softcap else None,
        sinks=normal(kind.heads) + math.log(_WINDOW) if kind.has_sinks else None,
        is_chunked=kind.has_chunks,
    )
    return normal(len(step.tokens), kind.heads, kind.shape.key_size), kv, scoring


def backend_error(backend: Backend, kind: LayerKind, dtype: torch.dtype, device: torch.device) -> float:
    """Against float32, on a prefill and a decoding row below a long prefix, a long row alone, and a new prompt."""
    step = made_up_step(_LONG_NODE, [Row(70, 18), Row(9, 1), Row(_LONG_NODE, 1, False), Row(2, 2, False)])
    layer = made_up_layer(step, kind, dtype, device)
    return worst_error(backend(step)(*layer), attend_in_float32(step, *layer))


def attend_in_float32(step: Step, queries: Tensor, kv: LayerKV, scoring: Scoring) -> Tensor:
    widened = copy.copy(kv)
    widened.keys, widened.values = kv.keys.float(), kv.values.float()
    return PortableAttention(step)(queries.float(), widened, scoring)


def check_backend(backend: Backend, kind: LayerKind, dtype: torch.dtype, device: torch.device) -> None:
    """Raises `ArithmeticError` if it is wrong."""
    if not backend_error(backend, kind, dtype, device) <= TOLERANCE[dtype]:
        raise ArithmeticError("its results differ from the portable back end's")


def operation_error(ops: Ops, name: str, llama: Llama[Norm, Projection]) -> float:
    """Against its plain twin, with the first layer's weights."""
    pairs = zip(_results(ops, name, llama), _results(TorchOps(), name, llama), strict=True)
    return float(torch.tensor([worst_error(*pair) for pair in pairs]).max())


def check_operation(ops: Ops, name: str, llama: Llama[Norm, Projection]) -> None:
    """Raises `ArithmeticError` if it is wrong."""
    if not operation_error(ops, name, llama) <= TOLERANCE[llama.layers[0].mlp_norm.weight.dtype]:
        raise ArithmeticError("its results differ from the portable back end's")


def worst_error(actual: Tensor, expected: Tensor) -> float:
    """The largest relative error of a row. NaN if any is."""
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())


def _results(ops: Ops, name: str, llama: Llama[Norm, Projection]) -> list[Tensor]:
    """All that an operation returns or writes."""
    layer, shape, tokens = llama.layers[0], llama.kinds[0].shape, 3
    weight = layer.mlp_norm.weight
    normal = _normal(weight.dtype, weight.device)
    if name == "gate":
        return [ops.gate(normal(tokens, 2 * llama.mlp_width))]
    if name == "add_norm":
        hidden, update = normal(2, tokens, len(weight))
        return [ops.add_norm(hidden, None, layer.mlp_norm), ops.add_norm(hidden, update, layer.mlp_norm), hidden]
    kv = LayerKV(shape, 0, weight.dtype, weight.device)
    kv.keys, kv.values = (normal(shape.kv_heads, 5, size) for size in shape[1:])
    heads = normal(tokens, llama.query_heads + 2 * shape.kv_heads, llama.head_size)
    slots = torch.tensor([4, 0, 2], device=weight.device)
    return [ops.rotate_and_store(heads, llama.rotation(50 * slots), layer.head_norms, slots, kv), kv.keys, kv.values]


def _normal(dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor]:
    """A source of the same random numbers each time."""
    generator = torch.Generator("cpu").manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)
