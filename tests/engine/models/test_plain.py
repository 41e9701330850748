"""Models and requests that cannot share run through transformers, with a warning and honest counts."""

import numpy as np
import pytest
import torch

from prefixflow.engine import Engine, Request, Sampling
from prefixflow.engine.decoding.text import TextDecoder
from tests.engine.oracle import (
    TOLERANCE,
    Recorder,
    assert_feeds_match_transformers,
    assert_matches_transformers,
    drain,
    forward_counter,
    own_logprobs,
)
from tests.tiny import build_model

CANNOT_SHARE = {
    "mamba": {"state_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "bloom": {},
}
PROMPTS = [[*range(10), 20], [*range(10), 30, 31], [7]]
SWITCH = 16


def longrope_model():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 4.0, 5.0], "factor": 4.0}
    return build_model(
        "phi3", max_position_embeddings=64, original_max_position_embeddings=SWITCH, rope_parameters=rope
    )


def dynamic_rope_model():
    return build_model(max_position_embeddings=SWITCH, rope_parameters={"rope_type": "dynamic", "factor": 4.0})


@pytest.mark.parametrize("architecture", CANNOT_SHARE)
def test_a_model_that_cannot_share_is_still_right_and_claims_no_reuse(architecture, caplog):
    model = build_model(architecture, **CANNOT_SHARE[architecture])
    engine = Engine(model, kv_memory=2**20)
    assert engine.attention == "transformers"
    assert f"{type(model).__name__} cannot share prefixes" in caplog.text
    assert_matches_transformers(engine, model, PROMPTS)
    with forward_counter(model) as counts:
        completions = engine.generate(PROMPTS, Sampling(max_tokens=3))
    assert [(done.computed_tokens, done.cached_tokens) for done in completions] == [(11, 0), (12, 0), (1, 0)]
    assert sum(counts) == 24 + sum(done.decode_tokens for done in completions) == 30


@pytest.mark.parametrize("architecture", ["mamba", "jamba"])
def test_forced_tokens_and_broken_promises_get_the_logits_of_their_own_path(architecture):
    model = build_model(architecture, **CANNOT_SHARE[architecture])
    assert_feeds_match_transformers(Engine(model, kv_memory=2**20), model, seed=4)


def test_a_model_that_mixes_tokens_outside_attention_is_found_out(llama, caplog):
    llama.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: output.cumsum(1))
    assert Engine(llama, kv_memory=2**20).attention == "transformers"
    assert "differ from its own" in caplog.text


def test_longrope_shares_below_its_switch_and_is_right_across_it(caplog):
    model = longrope_model()
    engine = Engine(model, kv_memory=2**20)
    assert engine.attention == "native"
    prompts = [list(range(length)) for length in (8, 12, 14, SWITCH, 30)]
    recorders = [Recorder(4, 96) for _ in prompts]
    with forward_counter(model) as counts:
        completions = drain(engine, (Request(id, np.int32(prompt), recorders[id]) for id, prompt in enumerate(prompts)))

    assert [done.cached_tokens for done in completions] == [0, 8, 0, 0, 0]
    assert sum(counts) == sum(done.computed_tokens + done.decode_tokens for done in completions)
    assert caplog.text.count("rotary scaling depends on the length") == 1
    for prompt, recorder, done in zip(prompts, recorders, completions, strict=True):
        expected = torch.cat([own_logprobs(model, prompt + done.tokens[:count]) for count in range(4)])
        torch.testing.assert_close(torch.tensor(recorder.logprobs), expected, atol=TOLERANCE, rtol=0)


def test_dynamic_rope_widens_the_window_by_its_factor():
    completions = Engine(dynamic_rope_model(), kv_memory=2**20).generate([[1] * 63, [1] * 64], Sampling(max_tokens=1))
    assert [done.error and done.error.code for done in completions] == [None, "too_long"]


def test_dynamic_rope_equals_generate_whatever_ran_before():
    engine = Engine(dynamic_rope_model(), kv_memory=2**20)
    assert engine.attention == "native"
    for length in (50, 20, SWITCH, 14, 8):
        prompt, recorder = list(range(length)), Recorder(6, 96)
        (done,) = drain(engine, [Request(0, np.int32(prompt), recorder)])
        output = dynamic_rope_model().generate(
            torch.tensor([prompt]), max_new_tokens=6, output_logits=True, return_dict_in_generate=True
        )
        expected = torch.cat(output.logits).log_softmax(-1)
        torch.testing.assert_close(torch.tensor(recorder.logprobs), expected, atol=TOLERANCE, rtol=0)
        assert (done.computed_tokens, done.decode_tokens) == (length, 5)


def test_an_answer_leaves_the_tree_only_if_it_passes_the_switch(monkeypatch):
    expected = Engine(dynamic_rope_model(), kv_memory=2**20).generate([[1, 2, 3]], Sampling(max_tokens=40))[0].tokens
    for module in ("engine", "running"):
        monkeypatch.setattr(f"prefixflow.engine.{module}.FIRST_ROOM", 2)
    engine, sampling = Engine(dynamic_rope_model(), kv_memory=2**20), Sampling(max_tokens=40)
    decoders = [TextDecoder(sampling, ()), TextDecoder(sampling, (), lambda answer: len(answer) == 4)]
    long, short = drain(engine, [Request(id, np.int32([1, 2, 3]), decoder) for id, decoder in enumerate(decoders)])
    assert (long.tokens, short.tokens) == (expected, expected[:4])
    assert (short.cached_tokens, short.uses) == (2, [(long.span, 2)])
    assert engine.decode_tokens == long.decode_tokens + short.decode_tokens > 39 + 3
    assert engine.forward_tokens == engine.decode_tokens + long.computed_tokens + short.computed_tokens


def test_running_out_of_memory_fails_only_that_request():
    model = build_model("bloom")
    engine = Engine(model, kv_memory=2**20)

    def allocate(_, inputs):
        if inputs[0].numel() > 11:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(allocate)
    completions = engine.generate(PROMPTS, Sampling(max_tokens=2))
    assert [done.error and done.error.code for done in completions] == [None, "out_of_memory", None]
