"""A model's layers as the kernels take them. All matrices are float32, [rows, width], with contiguous rows."""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from prefixflow.engine.native.library import kernels

_Numbers = np.ndarray[Any, np.dtype[np.float32]]


class Ending(IntEnum):
    """What a product does with its results. The structures and numbers here are those of the C files."""

    STORE = 0
    ADD = 1
    GATE = 2
    """SwiGLU of two layers' results."""
    GELU_GATE = 3
    """GeGLU, with GELU in its tanh form."""


class Layout(IntEnum):
    """How a product's numbers are stored. `vectors.h` describes each."""

    WHOLE = 0
    HALVED = 1
    PAIRED = 2


def floats(*shape: int) -> Tensor:
    """Memory for the kernels to write in, whatever the program has made torch's default dtype and device."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


class Affine(NamedTuple):
    """A linear layer that is no module, such as one of a stack of experts."""

    weight: Tensor
    """[outputs, inputs]"""
    bias: Tensor | None

    def halves(self) -> list["Affine"]:
        return list(map(Affine, self.weight.chunk(2), (None, None) if self.bias is None else self.bias.chunk(2)))


class PackedLinear(ctypes.Structure):
    """Linear layers with one input, as one product.

    Weights that are all bfloat16 numbers are kept in 16 bits and widened as they are read, which changes no result.
    If their dtype is bfloat16 and the processor has units for it, the inputs are rounded to it too.
    """

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("panels", "bias")),
        *((name, ctypes.c_int64) for name in ("words", "panel_count", "layout", "ending")),
    )

    def __init__(self, layers: Sequence[nn.Linear | Affine], ending: Ending = Ending.STORE) -> None:
        native, threads, self._inputs = kernels(), torch.get_num_threads(), layers[0].weight.shape[1]
        layout, weights = _as_words([layer.weight for layer in layers])
        words = weights[0].shape[1]
        order = _order([len(weight) for weight in weights], ending)
        biases = [np.zeros(len(each.weight)) if each.bias is None else _numbers(each.bias) for each in layers]
        self._bias = np.concatenate(biases, dtype=np.float32)[order]
        self._panels = floats(len(order) * words // (2 if layout == Layout.HALVED else 1))
        self.width = len(order) // (2 if ending >= Ending.GATE else 1)
        """What a row of results must have room for. Beyond the layers' own outputs it gets junk."""
        panel_count = len(order) // native.panel_width()
        super().__init__(self._panels.data_ptr(), self._bias.ctypes.data, words, panel_count, layout, ending)
        rows = np.concatenate([weight.ctypes.data + 4 * words * np.arange(len(weight)) for weight in weights])[order]
        native.pack(ctypes.byref(self), rows.ctypes.data, threads)

    def __call__(self, rows: Tensor, out: Tensor) -> None:
        if rows.shape[1] < self._inputs or out.shape[1] < self.width:
            raise ValueError("its layers differ in width")
        if self.layout == Layout.PAIRED:
            rows = _paired(rows[:, : self._inputs])
        ends = rows.data_ptr(), rows.stride(0), out.data_ptr(), out.stride(0)
        kernels().project(ctypes.byref(self), *ends, rows.shape[0], torch.get_num_threads())


class RmsNorm(ctypes.Structure):
    _fields_ = (("weight", ctypes.c_void_p), ("width", ctypes.c_int64), ("epsilon", ctypes.c_float))

    def __init__(self, weight: Tensor, epsilon: float) -> None:
        self._weight = _numbers(weight).copy()
        super().__init__(self._weight.ctypes.data, len(self._weight), epsilon)

    def __call__(self, rows: Tensor, out: Tensor) -> None:
        """Both have one shape."""
        ends = rows.data_ptr(), out.data_ptr(), rows.stride(0)
        kernels().normalize(ctypes.byref(self), *ends, rows.shape[0], torch.get_num_threads())


def _as_words(weights: list[Tensor]) -> tuple[Layout, list[_Numbers]]:
    native = kernels()
    if native.can_pair() and all(each.dtype == torch.bfloat16 and each.shape[1] % 2 == 0 for each in weights):
        return Layout.PAIRED, [_paired(weight.data).numpy() for weight in weights]
    numbers = list(map(_numbers, weights))
    is_halved = all(native.can_halve(each.ctypes.data, each.size, torch.get_num_threads()) for each in numbers)
    return Layout.HALVED if is_halved else Layout.WHOLE, numbers


def _paired(rows: Tensor) -> Tensor:
    return rows.bfloat16().contiguous().flatten().view(torch.float32).view(len(rows), rows.shape[1] // 2)


def _numbers(weight: Tensor) -> _Numbers:
    """Raises for an offloaded or quantized weight, whose own address would be null."""
    return weight.data.float().contiguous().numpy()


def _order(sizes: list[int], ending: Ending) -> np.ndarray[Any, np.dtype[np.int64]]:
    """For each place in the panels, which of the layers' outputs it has. The last one fills what is left."""
    lanes, panel = kernels().lanes(), kernels().panel_width()
    if ending < Ending.GATE:
        return np.pad(np.arange(sum(sizes)), (0, -sum(sizes) % panel), "edge")
    gates = np.pad(np.arange(sizes[0]), (0, -sizes[0] % (panel // 2)), "edge").reshape(-1, lanes)
    return np.stack([gates, gates + sizes[0]], axis=1).ravel()
