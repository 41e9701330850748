"""A stock model in two parts, as a CUDA graph needs it: its layers inside, and its output layer outside."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from prefixflow.engine.attention.backend import Attend
from prefixflow.engine.kv import KVPool
from prefixflow.engine.models.adapter import has_adapter_layers
from prefixflow.engine.models.config import rotary_switch
from prefixflow.engine.models.head import float32_head
from prefixflow.engine.models.model import Inputs, Model

_DENSE = {"GemmaForCausalLM", "Gemma2ForCausalLM", "Gemma3ForCausalLM"}
_MIXTURES = {"GptOssForCausalLM", "MixtralForCausalLM", "Qwen2MoeForCausalLM", "Qwen3MoeForCausalLM"}
"""A test shows that the layers of these families read no result on the host, which would break a capture."""


def can_split(model: PreTrainedModel) -> bool:
    """False for another family, and for quantized, adapted or offloaded layers, or rotary scaling by length."""
    kind = type(model)
    return (
        (kind.__name__ in _DENSE or (kind.__name__ in _MIXTURES and _groups_on_the_device(model)))
        and kind.__module__.startswith("transformers.")
        and rotary_switch(model.config) is None
        and "forward" not in vars(model.base_model)
        and not has_adapter_layers(model)
        and not getattr(model.config, "quantization_config", None)
    )


def _groups_on_the_device(model: PreTrainedModel) -> bool:
    """On other cards PyTorch's grouped product waits for the host, and the alternative copies an expert per token."""
    if model.config._experts_implementation not in ("auto", "grouped_mm"):
        return False
    if model.device.type != "cuda":  # Nothing is captured there.
        return True
    return model.dtype == torch.bfloat16 and torch.cuda.get_device_capability(model.device)[0] in (9, 10)


class SplitModel:
    """For a `source` that `can_split`, which `stock` runs."""

    def __init__(self, source: PreTrainedModel, stock: Model) -> None:
        self._source, self._stock, self.kinds = source, stock, stock.kinds
        self._output: Any = None
        """The class of the decoder's output. Known once `hidden` has run."""

    def hidden(self, inputs: Inputs, pool: KVPool, attend: Attend) -> Tensor:
        outputs: list[Any] = []
        with self._source.base_model.register_forward_hook(lambda _, __, output: outputs.append(output)):
            self._stock.forward(inputs, inputs.tokens[:0], pool, attend)
        self._output = type(outputs[0])
        hidden: Tensor = outputs[0].last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """The model runs with its decoder's result given, so that its own soft cap or scale applies."""
        decoder = vars(self._source.base_model)
        decoder["forward"] = lambda *_, **__: self._output(last_hidden_state=hidden[None])
        try:
            with float32_head(self._source):
                logits: Tensor = self._source(logits_to_keep=rows).logits[0].float()
        finally:
            del decoder["forward"]
        return logits
