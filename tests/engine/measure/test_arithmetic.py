import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from prefixflow.engine.measure.arithmetic import count_flops, needed_work

SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}


def tiny_model(kind: str, **settings: object) -> PreTrainedModel:
    config = AutoConfig.for_model(kind, **SIZES, **settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()


@pytest.mark.parametrize("seed", range(20))
def test_needed_work_equals_a_brute_force_count(seed: int) -> None:
    draws = random.Random(seed)
    prompts = [draws.choices(range(2), k=draws.randint(1, 5)) for _ in range(12)]
    answers = [[9] * (1 + sum(prompt)) for prompt in prompts]
    tree = {tuple(prompt[:end]) for prompt in prompts for end in range(1, len(prompt) + 1)}
    read = {(*p, *a[:end]) for p, a in zip(prompts, answers, strict=True) for end in range(len(a))}

    work = needed_work(prompts, answers)

    assert work.tree_tokens == len(tree)
    assert work.logit_rows == len(read)
    assert sorted(work.positions) == sorted(len(path) - 1 for path in tree | read)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", GROUPED | {"tie_word_embeddings": True}),
        ("mistral", GROUPED | {"sliding_window": 3}),
        ("mixtral", GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
        ("gemma3_text", GROUPED | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3_moe", GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
        ("gpt2", {}),
    ],
)
@torch.no_grad()
def test_flops_equal_torchs_own_count_of_one_token_at_a_time(kind: str, settings: dict[str, object]) -> None:
    model = tiny_model(kind, **settings)
    prompt, answer = [1, 2, 3, 4, 5], [6, 7, 8]
    steps = len(prompt) + len(answer) - 1
    with FlopCounterMode(display=False) as counter:
        model.generate(torch.tensor([[1]]), min_new_tokens=steps, max_new_tokens=steps, eos_token_id=0, pad_token_id=0)
    counts = counter.get_flop_counts()
    rotary = sum(sum(counts[module].values()) for module in counts if module.endswith("rotary_emb"))
    unread_logits = 2 * SIZES["vocab_size"] * SIZES["hidden_size"] * (len(prompt) - 1)

    assert count_flops(model, needed_work([prompt], [answer])) == counter.get_total_flops() - rotary - unread_logits


def test_a_recurrent_layer_has_a_convolution_and_no_pairs() -> None:
    model = tiny_model("lfm2", num_key_value_heads=2, layer_types=["conv", "full_attention"])
    weights = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim > 1)

    assert count_flops(model, needed_work([[1, 2, 3]], [[4]])) == 2 * weights * 3 + 2 * 40 * 16 + 4 * 16 * (1 + 2 + 3)
