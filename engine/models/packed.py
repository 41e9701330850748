"""A stock float32 model on the CPU's own kernels: a twin in which the layers that they cover are replaced."""

import copy
import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, silu
from transformers import PreTrainedModel

from prefixflow.engine.native.layers import Affine, Ending, PackedLinear, floats


def packed_twin(model: PreTrainedModel) -> PreTrainedModel:
    """`model` stays as it is. The twin shares its other tensors, so weights that were packed are freed with it."""

    @cache
    def twin(module: nn.Module) -> Any:
        if replacement := _replacement(module):
            return replacement
        copied = copy.copy(module)
        copied._modules = {name: None if child is None else twin(child) for name, child in module._modules.items()}
        return copied

    packed: PreTrainedModel = twin(model)
    twin.cache_clear()
    return packed


def _replacement(module: Any) -> nn.Module | None:
    is_hooked = "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks
    if is_hooked or not all(map(_is_plain, module.parameters(recurse=False))):
        return None
    if type(module) is nn.Linear:
        return _Linear(module)
    # transformers' experts interface describes each stack of experts with these flags.
    if hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False):
        return _Experts(module)
    return None


def _is_plain(weight: Tensor) -> bool:
    """False for a quantized or offloaded one."""
    return type(weight) is nn.Parameter and weight.dtype == torch.float32 and weight.is_cpu


class _Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        self._product, self._weight = PackedLinear([layer]), weakref.ref(layer.weight)

    @property
    def weight(self) -> Tensor | None:
        """Some models read it themselves. They do so in the check at start-up too, and it is kept from then on."""
        self._kept = self._weight()
        return self._kept

    def forward(self, rows: Tensor) -> Tensor:
        flat = rows.reshape(-1, rows.shape[-1]).float().contiguous()
        self._product(flat, out := floats(len(flat), self._product.width))
        return out[:, : self.out_features].contiguous().view(*rows.shape[:-1], self.out_features)


class _Experts(nn.Module):
    """Tokens are sorted by expert, so each expert that has any is one product up and one down."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.num_experts = experts.num_experts
        up = "gate_up_proj" if experts.has_gate else "up_proj"
        ups, downs = _stack(experts, up), _stack(experts, "down_proj")
        rest = copy.copy(experts)
        rest._parameters = {name: each for name, each in experts._parameters.items() if name not in (up, "down_proj")}
        activate, self._up_width = rest._apply_gate if experts.has_gate else rest.act_fn, len(ups[0].weight)
        is_swiglu = experts.has_gate and _is_swiglu(activate, self._up_width)
        self._activate = None if is_swiglu else activate
        self._ups = [PackedLinear(each.halves(), Ending.GATE) if is_swiglu else PackedLinear([each]) for each in ups]
        self._downs = [PackedLinear([each]) for each in downs]
        self._width = len(downs[0].weight)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen = top_k_index.flatten()
        order, counts = chosen.argsort(stable=True), chosen.bincount(minlength=self.num_experts).tolist()
        inner = _grouped(self._ups, hidden_states.index_select(0, order // top_k_index.shape[1]), counts)
        if self._activate:
            inner = self._activate(inner[:, : self._up_width])
        outputs, places = _grouped(self._downs, inner, counts), order.argsort().view(top_k_index.shape)
        mixed = embedding_bag(places, outputs, mode="sum", per_sample_weights=top_k_weights.float())
        return mixed[:, : self._width].contiguous()


def _stack(experts: Any, name: str) -> list[Affine]:
    weights = getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)
    biases = getattr(experts, f"{name}_bias") if experts.has_bias else [None] * len(weights)
    return list(map(Affine, weights, biases))


def _is_swiglu(activate: Any, width: int) -> bool:
    """By its results, on numbers of every size, since some families clamp theirs or interleave the halves."""
    both = _noise(8, width) * torch.logspace(-1, 6, 8, dtype=torch.float32)[:, None]
    gates, values = both.chunk(2, dim=-1)
    return torch.allclose(activate(both.clone()), silu(gates) * values)


def _noise(*shape: int) -> Tensor:
    return floats(*shape).normal_(generator=torch.Generator().manual_seed(0))


def _grouped(products: list[PackedLinear], rows: Tensor, counts: list[int]) -> Tensor:
    """Each product on its run of the rows."""
    out = floats(len(rows), products[0].width)
    for product, own, target in zip(products, rows.float().contiguous().split(counts), out.split(counts), strict=True):
        if own.numel():
            product(own, target)
    return out
