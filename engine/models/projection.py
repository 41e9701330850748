"""Linear layers with one input, merged into one matrix product."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from prefixflow.engine.memory import free_bytes
from prefixflow.engine.precision import float32_linear

_TYPICAL_ROWS = 256


def can_pack(model: nn.Module) -> bool:
    """Whether oneDNN can have its own copy of the weights, laid out for its kernels.

    PyTorch's default product repacks the weights on every call, which dominates at the few rows of a decode step.
    """
    weight = next(model.parameters())
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available() and can_copy(model)


def can_copy(model: nn.Module) -> bool:
    """Whether there is memory for the weights a second time, until the stock model is let go."""
    weights = list(model.parameters())
    return free_bytes(weights[0].device) > 1.5 * sum(weight.nbytes for weight in weights)


class Projection:
    def __init__(self, layers: Sequence[nn.Linear], pack: bool) -> None:
        weight = layers[0].weight.data if len(layers) == 1 else torch.cat([layer.weight for layer in layers])
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self._is_packed = pack
        if pack:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
            return
        self._weight = weight
        # The stock layers become views of the merged weight, so that it takes no more memory and they still work.
        for layer, part in zip(layers, weight.split([layer.out_features for layer in layers]), strict=True):
            layer.weight.data = part

    def __call__(self, rows: Tensor) -> Tensor:
        if not self._is_packed:
            return linear(rows, self._weight, self._bias)
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, self._weight, self._bias, "none", [], "")
        return product

    def in_float32(self, rows: Tensor) -> Tensor:
        return self(rows) if self._is_packed else float32_linear(rows, self._weight, self._bias)
