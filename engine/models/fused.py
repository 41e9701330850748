"""The Llama family on any device, with merged projections and nothing in it that a CUDA graph cannot hold."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from prefixflow.engine.attention.backend import Attend, Scoring
from prefixflow.engine.kv import KVPool, LayerKV
from prefixflow.engine.models.adapter import has_adapter_layers
from prefixflow.engine.models.config import rotary_switch
from prefixflow.engine.models.llama import Llama
from prefixflow.engine.models.model import Inputs
from prefixflow.engine.models.projection import Projection, can_pack
from prefixflow.engine.ops import Norm, Ops, Rotation, TorchOps

_FAMILY = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}


def can_fuse(model: PreTrainedModel) -> bool:
    """False for another family, and for quantized or adapted layers, or rotary scaling that depends on length."""
    kind = type(model)
    return (
        kind.__name__ in _FAMILY
        and kind.__module__.startswith("transformers.")
        and model.config.hidden_act == "silu"
        and rotary_switch(model.config) is None
        and not has_adapter_layers(model)
        and not getattr(model, "is_quantized", False)  # compressed-tensors rounds the inputs of plain layers.
        and all(type(layer) is nn.Linear for name, layer in model.named_modules() if name.endswith(("_proj", "_head")))
    )


class FusedModel:
    def __init__(self, model: PreTrainedModel) -> None:
        stock: Any = model
        pack = can_pack(model)
        self.ops: Ops = TorchOps()
        self.llama = Llama(model, _norm, lambda layers, _: Projection(layers, pack))
        self.kinds = self.llama.kinds
        self._head = Projection([stock.lm_head], pack)

    def forward(self, inputs: Inputs, logit_rows: Tensor, pool: KVPool, attend: Attend) -> Tensor:
        return self.logits(self.hidden(inputs, pool, attend), logit_rows)

    def hidden(self, inputs: Inputs, pool: KVPool, attend: Attend) -> Tensor:
        """The last hidden states [tokens, width]."""
        llama = self.llama
        stream = _Stream(self.ops, attend, llama.rotation(inputs.positions), inputs.slots, llama.embed(inputs.tokens))
        return llama.run(stream, pool)

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return self._head.in_float32(hidden[rows]) if len(rows) else hidden.new_empty(0, 0, dtype=torch.float32)


@dataclass(slots=True)
class _Stream:
    ops: Ops
    attention: Attend
    rotation: Rotation
    slots: Tensor
    hidden: Tensor
    update: Tensor | None = None
    """Waits for the next norm, which adds it in the same launch."""

    def normalized(self, norm: Norm) -> Tensor:
        update, self.update = self.update, None
        return self.ops.add_norm(self.hidden, update, norm)

    def queries(self, heads: Projection, rows: Tensor, norms: tuple[Norm, Norm] | None, kv: LayerKV) -> Tensor:
        projected = heads(rows).unflatten(1, (-1, kv.keys.shape[2]))
        return self.ops.rotate_and_store(projected, self.rotation, norms, self.slots, kv)

    def attend(self, queries: Tensor, kv: LayerKV, scoring: Scoring) -> Tensor:
        return self.attention(queries, kv, scoring).flatten(1)

    def gated(self, gate_and_up: Projection, rows: Tensor) -> Tensor:
        return self.ops.gate(gate_and_up(rows))

    def add(self, linear: Projection, rows: Tensor) -> None:
        self.update = linear(rows)


def _norm(module: Any) -> Norm:
    return Norm(module.weight.data, module.variance_epsilon)
