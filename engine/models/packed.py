"""A stock model on the CPU's own kernels: a twin in which the layers that they cover are replaced."""

import copy
import inspect
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, silu
from transformers import PreTrainedModel

from prefixflow.engine.models.head import logit_layers
from prefixflow.engine.native.layers import Affine, Ending, PackedLinear, RmsNorm, floats

_GATED_LAYERS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_SAME = 1e-5
"""The relative error of a row that float32's rounding explains."""


def packed_twin(model: PreTrainedModel) -> PreTrainedModel:
    """`model` stays as it is. The twin shares its other tensors, so weights that were packed are freed with it."""
    heads = logit_layers(model)

    @cache
    def twin(module: nn.Module) -> Any:
        if replacement := _replacement(module, module in heads):
            return replacement
        copied = copy.copy(module)
        copied._modules = {name: None if child is None else twin(child) for name, child in module._modules.items()}
        return copied

    packed: PreTrainedModel = twin(model)
    twin.cache_clear()
    return packed


def _replacement(module: Any, gives_logits: bool) -> nn.Module | None:
    if any(map(_is_hooked, module.modules())) or not all(map(_is_plain, module.parameters())):
        return None
    if type(module) is nn.Linear:
        return _Linear(module, gives_logits)
    # transformers' experts interface describes each stack of experts with these flags.
    if hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False):
        return _Experts(module)
    is_exact = all(weight.dtype == torch.float32 for weight in module.parameters())  # Else rounding hides what it does.
    if is_exact and len(inspect.signature(module.forward).parameters) == 1:
        return _as_norm(module) or _as_gated(module)
    return None


def _as_norm(module: Any) -> nn.Module | None:
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if type(module).__name__.endswith("RMSNorm") and epsilon and [each.ndim for each in module.parameters()] == [1]:
        for scale in (module.weight, module.weight + 1):  # Gemma stores the difference from 1.
            if _agree(norm := _Norm(module.weight, scale, epsilon), module, len(scale)):
                return norm
    return None


def _as_gated(module: Any) -> nn.Module | None:
    for names in _GATED_LAYERS:
        layers: list[Any] = [getattr(module, name, None) for name in names]
        if all(type(layer) is nn.Linear for layer in layers):
            for ending in (Ending.GATE, Ending.GELU_GATE):
                if _agree(gated := _Gated(layers, ending), module, layers[0].in_features):
                    return gated
    return None


def _agree(first: Callable[[Tensor], Tensor], second: Callable[[Tensor], Tensor], width: int) -> bool:
    """Layers are known by their results, on rows of every size, since families clamp or scale theirs in many ways."""
    noise = floats(1, 10, width).normal_(generator=torch.Generator().manual_seed(0))
    rows = noise * torch.logspace(-4, 5, 10, dtype=torch.float32, device="cpu")[:, None]
    got, expected = first(rows.clone()), second(rows)
    return got.shape == expected.shape and bool(((got - expected).norm(dim=-1) <= _SAME * expected.norm(dim=-1)).all())


def _is_hooked(module: nn.Module) -> bool:
    return bool("forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks)


def _is_plain(weight: Tensor) -> bool:
    """False for a quantized or offloaded one."""
    return type(weight) is nn.Parameter and weight.dtype in (torch.float32, torch.bfloat16) and weight.is_cpu


class _Linear(nn.Module):
    def __init__(self, layer: nn.Linear, gives_logits: bool) -> None:
        super().__init__()
        self._gives_logits = gives_logits
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        self._product, self._weight = PackedLinear([layer]), weakref.ref(layer.weight)

    @property
    def weight(self) -> Tensor | None:
        """Some models read it themselves. They do so in the check at start-up too, and it is kept from then on."""
        self._kept = self._weight()
        return self._kept

    def forward(self, rows: Tensor) -> Tensor:
        product = _through([self._product], rows, self.out_features)
        return product if self._gives_logits else product.to(rows.dtype)


class _Gated(nn.Module):
    """A whole feed-forward block, whose activation ends the first product."""

    def __init__(self, layers: list[nn.Linear], ending: Ending) -> None:
        super().__init__()
        self._products = [PackedLinear(layers[:2], ending), PackedLinear(layers[2:])]
        self._width = layers[2].out_features

    def forward(self, rows: Tensor) -> Tensor:
        return _through(self._products, rows, self._width)


def _through(products: list[PackedLinear], rows: Tensor, width: int) -> Tensor:
    """`rows` [..., inputs] through each product in turn, to [..., width]."""
    flat = rows.reshape(-1, rows.shape[-1]).float().contiguous()
    for product in products:
        product(flat, out := floats(flat.shape[0], product.width))
        flat = out
    return flat[:, :width].contiguous().view(*rows.shape[:-1], width)


class _Norm(nn.Module):
    def __init__(self, weight: Tensor, scale: Tensor, epsilon: float) -> None:
        super().__init__()
        self.weight, self._norm = weight, RmsNorm(scale, epsilon)

    def forward(self, rows: Tensor) -> Tensor:
        flat = rows.float().contiguous().view(rows.shape[:-1].numel(), self._norm.width)
        self._norm(flat, out := floats(*flat.shape))
        return out.view(rows.shape).to(rows.dtype)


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
        is_swiglu = experts.has_gate and _agree(_swiglu, activate, self._up_width)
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
        return mixed[:, : self._width].contiguous().to(hidden_states.dtype)


def _stack(experts: Any, name: str) -> list[Affine]:
    weights = getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)
    biases = getattr(experts, f"{name}_bias") if experts.has_bias else [None] * len(weights)
    return list(map(Affine, weights, biases))


def _swiglu(both: Tensor) -> Tensor:
    gates, values = both.chunk(2, dim=-1)
    return silu(gates) * values


def _grouped(products: list[PackedLinear], rows: Tensor, counts: list[int]) -> Tensor:
    """Each product on its run of the rows."""
    out = floats(len(rows), products[0].width)
    for product, own, target in zip(products, rows.float().contiguous().split(counts), out.split(counts), strict=True):
        if own.numel():
            product(own, target)
    return out
