"""Stock transformers models, and the fused forward of the Llama family, give their own logits on the tree."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefixflow.engine import Engine, Sampling
from prefixflow.engine.models import fused
from prefixflow.engine.step import StepBuilder
from tests.engine.devices import DEVICES
from tests.engine.oracle import (
    assert_feeds_match_transformers,
    assert_matches_transformers,
    drain,
    kv_memory_for,
)
from tests.engine.workloads import least_computed, random_prompts
from tests.families import FAMILIES
from tests.tiny import build_model
from tests.trials import trials

MIXED_LAYERS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **MIXED_LAYERS},
    "qwen3": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 5}
    | MIXED_LAYERS,
    "gemma3_text": {"query_pre_attn_scalar": 5, **MIXED_LAYERS},
    "phi3": {"sliding_window": 20},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "phimoe": {"num_local_experts": 4, "sliding_window": 6},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **MIXED_LAYERS},
    **{name: FAMILIES[name] for name in ("llama4_text", "gemma4_text", "ministral3", "deepseek_v3")},
}
FUSED = ["llama", "qwen2", "qwen3", "mistral"]
FORWARDS = [(name, "stock") for name in ARCHITECTURES] + [(name, "fused") for name in FUSED]


def check_random_tree(model, seed, fuse, forward, attention="portable"):
    rng = random.Random(seed)
    prompts = random_prompts(rng, rng.randint(5, 10), vocabulary=96, longest_run=rng.choice([5, 40]))
    slots = max(map(len, prompts)) + 3 + rng.choice([0, 25, 2000])
    memory, step_tokens = kv_memory_for(model, slots), rng.choice([3, 16, 64, 512])
    engine = Engine(model, kv_memory=memory, step_tokens=step_tokens, attention=attention, fuse=fuse)
    assert (engine.attention, engine.forward) == (attention, forward)
    completions = assert_matches_transformers(engine, model, prompts)
    assert sum(completion.computed_tokens for completion in completions) == least_computed(prompts)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("architecture", "forward"), FORWARDS)
def test_logits_and_greedy_tokens_equal_transformers_on_random_trees(architecture, forward, device):
    model = build_model(architecture, **ARCHITECTURES[architecture]).to(device)
    fuse = forward == "fused" or architecture not in FUSED
    for trial in range(trials(2, 4)):
        attention = "native" if device == "cpu" and trial % 2 else "portable"
        check_random_tree(model, f"{architecture} {trial}", fuse, forward, attention)


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("attention", ["portable", "native"])
def test_fusing_keeps_biases_and_tied_weights_and_leaves_the_model_as_it_was(pack, attention, monkeypatch):
    monkeypatch.setattr("prefixflow.engine.runners.startup.can_copy", lambda model: pack)
    monkeypatch.setattr(fused, "can_pack", lambda model: pack and torch.backends.mkldnn.is_available())
    model = build_model(attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    check_random_tree(model, 0, True, "fused", attention)
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)


def drop_an_ancestor(step):
    """Hide the first node from the queries that stand below it."""
    blocks = step.blocks
    lost = (blocks.position == 0) & (blocks.length <= step.positions[blocks.first_query])
    return replace(step, blocks=replace(blocks, end_query=np.where(lost, blocks.first_query, blocks.end_query)))


def shift_positions(step):
    """Backwards, since a query that moved on into a new chunk would see no key at all."""
    return replace(step, positions=step.positions - (step.positions >= 12))


@pytest.mark.parametrize("fault", [drop_an_ancestor, shift_positions])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_comparison_notices_a_broken_step(architecture, fault, monkeypatch):
    model = build_model(architecture, **ARCHITECTURES[architecture])
    engine = Engine(model, kv_memory=2**20)
    prompts = [[*range(12), 20, 21], [*range(12), 30]]
    assert_matches_transformers(engine, model, prompts)
    build = StepBuilder.build
    monkeypatch.setattr(StepBuilder, "build", lambda builder: fault(build(builder)))
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_transformers(engine, model, prompts)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_suffixes_of_any_length_need_no_padding(architecture):
    model = build_model(architecture, pad_token_id=0, eos_token_id=0)
    prefix = [5, 0, 0, *range(10, 40)]
    prompts = [[*prefix, 0], [*prefix, *range(1, 7), 0], [*prefix, *range(40, 73)]]
    completions = assert_matches_transformers(Engine(model, kv_memory=2**20), model, prompts)
    assert [completion.cached_tokens for completion in completions] == [0, 33, 33]


@pytest.mark.parametrize(
    ("prompts", "cached"),
    [
        pytest.param([[1, 2, 3]] * 3, [0, 2, 2], id="identical"),
        pytest.param([[1, 2, 3, 4], [1, 2]], [2, 0], id="one inside another"),
        pytest.param([[1, 2, 3]], [0], id="alone"),
        pytest.param([[1], [1], [1, 2]], [0, 0, 1], id="one token"),
        pytest.param([[1, 2], [2, 2], [3, 2]], [0, 0, 0], id="nothing shared"),
        pytest.param([[1, 2, 3, 4], [1, 2, 3, 5], [1, 2, 6], [1, 7]], [0, 3, 2, 1], id="ever less shared"),
    ],
)
def test_trees_of_awkward_shapes(llama, prompts, cached):
    completions = assert_matches_transformers(Engine(llama, kv_memory=2**20), llama, prompts)
    assert [completion.cached_tokens for completion in completions] == cached


@pytest.mark.parametrize("step_tokens", [4, 512])
def test_forced_tokens_and_broken_promises_get_the_logits_of_their_own_path(llama, step_tokens):
    assert_feeds_match_transformers(Engine(llama, kv_memory=2**20, step_tokens=step_tokens), llama, step_tokens)


def test_a_window_in_the_config_of_a_model_without_one_is_ignored():
    model = build_model("llama", sliding_window=10)
    engine = Engine(model, kv_memory=2**20)
    assert engine.attention == "native"
    assert_matches_transformers(engine, model, [list(range(30))])


def test_layers_that_share_keys_and_values_hold_them_once():
    model = build_model("gemma4_text", **FAMILIES["gemma4_text"])
    assert kv_memory_for(model, 1) == 4 * 2 * 2 * (8 + 16)


def test_logits_are_made_only_where_they_are_read(llama):
    engine, rows = Engine(llama, kv_memory=2**20, step_tokens=100, fuse=False), []
    llama.lm_head.register_forward_hook(lambda _, inputs, logits: rows.append(logits.shape[1]))
    drain(engine, [engine.request(0, [1] * 250, Sampling(max_tokens=1))])
    assert rows == [0, 0, 1]


@pytest.mark.parametrize("device", DEVICES)
def test_a_trained_model_equals_transformers(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").to(device)
    texts = ["The capital of France is", "The capital of Spain is", "The capital city is large", "One, two, three,"]
    prompts = tokenizer(texts).input_ids
    engine = Engine(model, kv_memory=kv_memory_for(model, 24), step_tokens=8)
    assert (engine.attention, engine.forward) == {"cpu": ("native", "fused"), "cuda": ("triton", "graphs")}[device]
    completions = assert_matches_transformers(engine, model, prompts, max_tokens=3)
    assert "Paris" in tokenizer.decode(completions[0].tokens)
