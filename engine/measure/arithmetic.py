"""The arithmetic that a workload needs when nothing is computed twice.

It is 2 x the layers' weights x forward tokens, plus 2 x the output layer's weights x rows of logits, plus
4 x heads x head size x attended pairs of query and key in each layer that attends. Only the experts that a token visits
count, and only the keys in its window; a recurrent layer's scan does not. Every contender is credited with this same
amount, so recomputing a prefix earns nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import nn
from transformers import PreTrainedModel

from prefixflow.engine.models.config import sliding_window

_WITHOUT_ATTENTION = {"conv", "linear_attention", "mamba", "mlp", "moe"}


@dataclass(frozen=True, slots=True)
class Work:
    tree_tokens: int
    """Distinct tokens in the prompts' prefix tree."""
    positions: NDArray[np.int64]
    """The position of each token that goes through the model."""
    logit_rows: int


def needed_work(prompts: Sequence[list[int]], answers: Sequence[list[int]]) -> Work:
    """The tree's tokens, and each answer but for its last token, which is never fed back."""
    tree_tokens, logit_rows = 0, 0
    positions = []
    previous: list[int] = []
    for prompt, answer in sorted(zip(prompts, answers, strict=True)):
        if prompt == previous:  # The same prompt has the same greedy answer.
            continue
        shared = _common_length(previous, prompt)
        tree_tokens += len(prompt) - shared
        logit_rows += len(answer)
        positions.append(np.arange(shared, len(prompt) + len(answer) - 1))
        previous = prompt
    return Work(tree_tokens, np.concatenate(positions), logit_rows)


def count_flops(model: PreTrainedModel, work: Work) -> int:
    config = model.config.get_text_config()
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
    pairs = sum(
        int((work.positions + 1).clip(0, sliding_window(config, layer)).sum())
        for layer, kind in enumerate(kinds)
        if kind not in _WITHOUT_ATTENTION
    )
    return int(
        2 * layer_weights(model) * len(work.positions)
        + 2 * config.vocab_size * config.hidden_size * work.logit_rows
        + 4 * config.num_attention_heads * head_size * pairs
    )


def layer_weights(model: PreTrainedModel) -> int:
    """The weights that one token is multiplied by, before the output layer."""
    config, count = model.config.get_text_config(), 0
    for module in model.get_decoder().modules():
        if isinstance(module, nn.Embedding):
            continue
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim == 3 and not isinstance(module, nn.Conv1d):  # A stack of experts.
                count += weight[0].numel() * (getattr(config, "top_k_experts", None) or config.num_experts_per_tok)
            elif weight.ndim >= 2 and "bias" not in name:
                count += weight.numel()
    return count


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
