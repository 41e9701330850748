import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from prefixflow.engine import Engine, Request, Sampling
from prefixflow.engine.decoding.text import TextDecoder
from tests.engine.oracle import drain, generated, kv_memory_for
from tests.engine.workloads import random_prompts

PROMPT = [3, 1, 4, 1, 5, 9]


def test_a_sampled_answer_depends_on_its_seed_and_prompt_alone(llama):
    prompts = random_prompts(random.Random(0), 8, vocabulary=96, longest_run=10)
    settings = [Sampling(max_tokens=6, temperature=1.0, top_p=0.9, presence_penalty=0.5, seed=n) for n in range(8)]
    solo = Engine(llama, kv_memory=2**20, share=False)
    alone = [solo.generate([prompt], sampling)[0].tokens for prompt, sampling in zip(prompts, settings, strict=True)]

    together = Engine(llama, kv_memory=2**20).generate(prompts, settings)
    cramped = Engine(llama, kv_memory=kv_memory_for(llama, max(map(len, prompts)) + 5), step_tokens=3)
    backward = cramped.generate(prompts[::-1], settings[::-1])
    reseeded = solo.generate(prompts, [replace(sampling, seed=99) for sampling in settings])

    assert [done.tokens for done in together] == [done.tokens for done in backward[::-1]] == alone
    assert all(done.tokens != tokens for done, tokens in zip(reseeded, alone, strict=True))


def test_one_seed_draws_afresh_for_each_prompt_and_each_token(llama):
    with torch.no_grad():
        llama.lm_head.weight.zero_()
    first, second = Engine(llama, kv_memory=2**20).generate([[1], [2]], Sampling(max_tokens=8, temperature=1.0))
    assert first.tokens != second.tokens
    assert len(set(first.tokens)) > 4


def test_the_repetition_penalty_equals_transformers(llama):
    prompt, engine = list(range(40)), Engine(llama, kv_memory=2**20)
    settings = [Sampling(max_tokens=20), Sampling(max_tokens=20, repetition_penalty=1.8)]
    plain, penalized = engine.generate([prompt, prompt], settings)
    assert plain.tokens != penalized.tokens == generated(llama, prompt, 20, repetition_penalty=1.8)


@pytest.mark.parametrize("order", [1, -1])
def test_any_of_the_models_end_tokens_ends_the_answer(llama, order):
    answer = generated(llama, PROMPT, 8)
    llama.generation_config.eos_token_id = [answer[2], answer[6]][::order]
    (done,) = Engine(llama, kv_memory=2**20).generate([PROMPT], Sampling(max_tokens=8))
    assert (done.tokens, done.finish_reason, done.decode_tokens) == (answer[:3], "stop", 2)


@pytest.mark.parametrize(("max_tokens", "reason"), [(2, "length"), (3, "stop")])
def test_an_end_token_in_the_last_place_is_still_a_stop(llama, max_tokens, reason):
    llama.generation_config.eos_token_id = generated(llama, PROMPT, 3)[-1]
    (done,) = Engine(llama, kv_memory=2**20).generate([PROMPT], Sampling(max_tokens=max_tokens))
    assert (len(done.tokens), done.finish_reason) == (max_tokens, reason)


def test_a_stop_check_can_span_tokens(llama):
    answer = generated(llama, PROMPT, 8)
    decoder = TextDecoder(Sampling(max_tokens=8), (), should_stop=lambda tokens: tokens[-2:] == answer[3:5])
    (done,) = drain(Engine(llama, kv_memory=2**20), [Request(0, np.int32(PROMPT), decoder)])
    assert (done.tokens, done.finish_reason) == (answer[:5], "stop")
