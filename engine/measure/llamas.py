"""The shapes of well-known Llama models, with random weights."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel


@dataclass(frozen=True, slots=True)
class Llama:
    name: str
    layers: int
    width: int
    mlp_width: int
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128_256

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def build(self, device: str | torch.device, dtype: torch.dtype, **changes: Any) -> PreTrainedModel:
        """Random weights, made on the device. With no end token, every answer runs to its limit."""
        settings: dict[str, Any] = {
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 32_768,
            "eos_token_id": None,
        }
        torch.manual_seed(0)
        with torch.device(device):
            model: PreTrainedModel = AutoModelForCausalLM.from_config(LlamaConfig(**settings | changes), dtype=dtype)
        model.eval()
        return model


LLAMA_8B, LLAMA_1B = Llama("8B", 32, 4096, 14_336), Llama("1B", 16, 2048, 8192)
LLAMA_135M = Llama("135M", 30, 576, 1536, heads=9, kv_heads=3, vocabulary=49_152)
