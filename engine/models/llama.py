"""The Llama family's layers and their order. `fused.py` and `native.py` each supply the arithmetic, as a `Stream`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from prefixflow.engine.attention.backend import LayerKind, Scoring
from prefixflow.engine.kv import KVPool, LayerKV, LayerShape
from prefixflow.engine.models.config import sliding_window
from prefixflow.engine.native.layers import Ending
from prefixflow.engine.ops import Rotation

Norm = TypeVar("Norm")
Linear = TypeVar("Linear")
Norm_contra = TypeVar("Norm_contra", contravariant=True)
Linear_contra = TypeVar("Linear_contra", contravariant=True)


class Stream(Protocol[Norm_contra, Linear_contra]):
    """One step's residual stream. A result lasts until the same method is called again."""

    def normalized(self, norm: Norm_contra) -> Tensor: ...

    def queries(
        self, heads: Linear_contra, rows: Tensor, norms: tuple[Norm_contra, Norm_contra] | None, kv: LayerKV
    ) -> Tensor:
        """Project `rows` to all heads, normalize and rotate the queries and keys, and store the keys and values."""

    def attend(self, queries: Tensor, kv: LayerKV, scoring: Scoring) -> Tensor: ...

    def gated(self, gate_and_up: Linear_contra, rows: Tensor) -> Tensor:
        """SwiGLU."""

    def add(self, linear: Linear_contra, rows: Tensor) -> None:
        """Add the product to the stream."""


@dataclass(frozen=True, slots=True)
class Layer(Generic[Norm, Linear]):
    attention_norm: Norm
    heads: Linear
    head_norms: tuple[Norm, Norm] | None
    scoring: Scoring
    mix: Linear
    mlp_norm: Norm
    gate_and_up: Linear
    down: Linear


class Llama(Generic[Norm, Linear]):
    """A model that `can_fuse`, up to its output layer. `norm` and `linear` put its weights in a stream's form."""

    def __init__(
        self,
        model: PreTrainedModel,
        norm: Callable[[Any], Norm],
        linear: Callable[[Sequence[nn.Linear], Ending], Linear],
    ) -> None:
        def read(layer: Any, window: int | None) -> Layer[Norm, Linear]:
            attention, mlp = layer.self_attn, layer.mlp
            return Layer(
                attention_norm=norm(layer.input_layernorm),
                heads=linear([attention.q_proj, attention.k_proj, attention.v_proj], Ending.STORE),
                head_norms=(norm(attention.q_norm), norm(attention.k_norm)) if hasattr(attention, "q_norm") else None,
                scoring=Scoring(attention.scaling, window),
                mix=linear([attention.o_proj], Ending.ADD),
                mlp_norm=norm(layer.post_attention_layernorm),
                gate_and_up=linear([mlp.gate_proj, mlp.up_proj], Ending.GATE),
                down=linear([mlp.down_proj], Ending.ADD),
            )

        stock: Any = model.model
        config = model.config
        self.query_heads: int = config.num_attention_heads
        self.head_size: int = stock.layers[0].self_attn.head_dim
        self.mlp_width: int = config.intermediate_size
        self.embed: nn.Module = stock.embed_tokens
        self.layers = [read(layer, sliding_window(config, index)) for index, layer in enumerate(stock.layers)]
        shape = LayerShape(config.num_key_value_heads, self.head_size, self.head_size)
        self.kinds = [LayerKind.of(self.query_heads, shape, layer.scoring) for layer in self.layers]
        self._rotary, self._norm = stock.rotary_emb, norm(stock.norm)

    def rotation(self, positions: Tensor) -> Rotation:
        """In float32: a key of several hundred, times a cosine in 16 bits, is off by one."""
        like = positions.new_empty(0, dtype=torch.float32)
        return Rotation(*(part[0].contiguous() for part in self._rotary(like, positions[None])))

    def run(self, stream: Stream[Norm, Linear], pool: KVPool) -> Tensor:
        """The last hidden states [tokens, width]."""
        for layer, kv in zip(self.layers, pool, strict=True):
            queries = stream.queries(layer.heads, stream.normalized(layer.attention_norm), layer.head_norms, kv)
            stream.add(layer.mix, stream.attend(queries, kv, layer.scoring))
            stream.add(layer.down, stream.gated(layer.gate_and_up, stream.normalized(layer.mlp_norm)))
        return stream.normalized(self._norm)
