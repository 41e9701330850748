"""Whole models on the kernels: in the padded step that a graph replays, and stock."""

import random
from dataclasses import replace

import pytest
import torch

from prefixflow.engine import Engine, Sampling
from prefixflow.engine.runners import buffers
from prefixflow.engine.runners.eager import EagerRunner
from tests.engine.devices import HAS_CARD, KERNEL_DEVICES
from tests.engine.oracle import (
    assert_feeds_match_transformers,
    assert_matches_transformers,
    forward_counter,
    generated,
)
from tests.engine.workloads import random_prompts
from tests.tiny import build_model

pytest.importorskip("triton")

from prefixflow.engine.runners import graphs, tuning

PROMPTS = [[*range(9), 20], [*range(9), 30, 31], [7]]
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture
def eager_steps(monkeypatch):
    """The number of tokens in each step that ran outside the fixed buffers."""
    sizes, run = [], EagerRunner.__call__

    def record(runner, step, picks=None):
        sizes.append(len(step.tokens))
        return run(runner, step, picks)

    monkeypatch.setattr(EagerRunner, "__call__", record)
    return sizes


@pytest.mark.usefixtures("short_probe")
@pytest.mark.parametrize("device", KERNEL_DEVICES)
def test_the_padded_step_gives_transformers_tokens(device, eager_steps):
    model = build_model("qwen3", use_sliding_window=True, **WINDOWS).to(device)
    expected = [generated(model, prompt, 3) for prompt in PROMPTS]
    engine = Engine(model, kv_memory=2**20, attention="triton")
    assert (engine.attention, engine.forward) == ("triton", {"cpu": "fused", "cuda": "graphs"}[device])
    eager_steps.clear()
    with forward_counter(model) as counts:
        assert [done.tokens for done in engine.generate(PROMPTS, Sampling(max_tokens=3))] == expected
    assert engine.forward_tokens == 13 + 3 + 3
    assert counts == {"cpu": [16, 4, 4], "cuda": [13, 3, 3]}[device]
    assert not eager_steps
    assert (engine.graph_steps, engine.eager_steps) == (3, 0)


@pytest.mark.usefixtures("short_probe")
@pytest.mark.parametrize("device", KERNEL_DEVICES)
def test_a_step_that_no_bucket_holds_runs_eagerly(device, eager_steps, monkeypatch):
    monkeypatch.setattr(graphs, "BUCKETS", (4,))
    model = build_model(num_hidden_layers=1).to(device)
    engine = Engine(model, kv_memory=2**20, attention="triton")
    eager_steps.clear()
    assert_matches_transformers(engine, model, PROMPTS, max_tokens=2)
    assert eager_steps == [13]

    monkeypatch.setattr(buffers.StepLayout, "holds", lambda layout, plan: False)
    assert engine.generate([[7]], Sampling(max_tokens=2))[0].tokens == generated(model, [7], 2)
    assert eager_steps == [13, 1, 1]
    assert (engine.graph_steps, engine.eager_steps) == (1, 3)


@pytest.mark.usefixtures("short_probe")
@pytest.mark.parametrize("device", KERNEL_DEVICES)
def test_each_layer_runs_on_its_own_tiling(device, monkeypatch):
    tune = tuning.tune

    def smaller_without_a_window(kind, *arguments, **options):
        kernel = tune(kind, *arguments, **options)
        smaller = replace(kernel, wide=kernel.narrow, tiling=replace(kernel.tiling, wide=kernel.tiling.narrow))
        return kernel if kind.has_window else smaller

    monkeypatch.setattr(tuning, "tune", smaller_without_a_window)
    model = build_model("qwen3", use_sliding_window=True, **WINDOWS).to(device)
    engine = Engine(model, kv_memory=2**20, attention="triton")
    assert_matches_transformers(engine, model, PROMPTS, max_tokens=1)
    assert (engine.graph_steps, engine.eager_steps) == (1, 0)


@pytest.mark.usefixtures("short_probe")
@pytest.mark.parametrize("device", KERNEL_DEVICES)
def test_a_stock_model_decodes_through_the_kernel_in_the_padded_step(device):
    caps = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}
    model = build_model("gemma2", query_pre_attn_scalar=5, **caps, **WINDOWS).to(device)
    engine = Engine(model, kv_memory=2**20, attention="triton")
    assert (engine.attention, engine.forward) == ("triton", {"cpu": "stock", "cuda": "graphs"}[device])
    assert_matches_transformers(engine, model, PROMPTS, max_tokens=3)
    assert (engine.graph_steps, engine.eager_steps) == (3, 0)


@pytest.mark.skipif(HAS_CARD, reason="a card holds experts in a graph only in bfloat16")
@pytest.mark.usefixtures("short_probe")
def test_padding_visits_experts_and_changes_no_answer():
    model = build_model("qwen3_moe", num_hidden_layers=1, num_experts=4, num_experts_per_tok=2)
    engine = Engine(model, kv_memory=2**20, attention="triton")
    assert_matches_transformers(engine, model, PROMPTS, max_tokens=2)
    assert (engine.graph_steps, engine.eager_steps) == (2, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("step_tokens", [5, 100, 8192])
def test_captured_graphs_equal_transformers_on_random_trees(llama, step_tokens):
    engine = Engine(llama.cuda(), kv_memory=2**24, step_tokens=step_tokens)
    assert (engine.attention, engine.forward) == ("triton", "graphs")
    for seed in range(5):
        assert_matches_transformers(
            engine, llama, random_prompts(random.Random(seed), 60, vocabulary=96, longest_run=30)
        )
        assert_feeds_match_transformers(engine, llama, seed)


@pytest.mark.gpu
def test_the_measured_pool_takes_most_of_the_card_and_leaves_room_for_full_steps(llama):
    free = torch.cuda.mem_get_info()[0]
    engine = Engine(llama.cuda())
    assert torch.cuda.mem_get_info()[0] < free / 2
    prompts = [[row // 96, row % 96] * 10 for row in range(2000)]
    completions = engine.generate(prompts, Sampling(max_tokens=4, temperature=1.0, top_p=0.9))
    assert [len(done.tokens) for done in completions] == [4] * 2000
    assert engine.discarded_tokens == 0
    del engine
    torch.cuda.empty_cache()
