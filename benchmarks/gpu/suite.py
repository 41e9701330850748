"""The models and workloads that are timed."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from benchmarks.shapes import make_workload
from benchmarks.workload import Workload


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

    def build(self, device: str, dtype: torch.dtype) -> PreTrainedModel:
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
            model: PreTrainedModel = AutoModelForCausalLM.from_config(LlamaConfig(**settings), dtype=dtype)
        model.eval()
        return model


@dataclass(frozen=True, slots=True)
class Suite:
    device: str
    dtype: torch.dtype
    models: tuple[Llama, ...]
    shapes: tuple[str, ...]
    """As `make_workload` takes them."""
    new_tokens: int
    sample_new_tokens: int
    """What a slow contender decodes."""
    sample_prompt_tokens: int
    """What a contender gets if it cannot take all rows at once."""
    warm_up: str
    attention: str
    kv_memory: int | None = None


@dataclass(frozen=True, slots=True)
class Case:
    suite: Suite
    model: Llama
    shape: str

    def workload(self, new_tokens: int) -> Workload:
        return make_workload(self.shape, new_tokens, self.model.vocabulary)


LLAMA_8B, LLAMA_1B = Llama("8B", 32, 4096, 14_336), Llama("1B", 16, 2048, 8192)
SHORT_PREFIX, LONG_PREFIX = "1000x1,32x1024", "16000x1,32x1024"

FULL = Suite(
    device="cuda",
    dtype=torch.bfloat16,
    models=(LLAMA_8B, LLAMA_1B),
    shapes=(SHORT_PREFIX, LONG_PREFIX, "32x1024", "4000x1,32x1024", "1000x1,2000x32,32x32"),
    new_tokens=128,
    sample_new_tokens=16,
    sample_prompt_tokens=32_768,
    warm_up="300x1,32x64",
    attention="triton",  # It never falls back, so a figure cannot be another path's.
)

TINY = Suite(
    device="cpu",
    dtype=torch.float32,
    models=(Llama("tiny", 1, 32, 32, heads=2, kv_heads=1, vocabulary=256),),
    shapes=("6x1,3x2,2x2",),
    new_tokens=4,
    sample_new_tokens=3,
    sample_prompt_tokens=22,
    warm_up="2x1",
    attention="portable",  # The interpreter takes minutes over whole engines. It runs attention alone.
    kv_memory=2**16,
)
