import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from prefixflow.engine import Engine, EngineError, Request, Sampling
from prefixflow.engine.decoding.text import TextDecoder
from prefixflow.engine.errors import RequestError
from tests.engine.oracle import drain, forward_counter, generated, kv_memory_for
from tests.engine.workloads import least_computed, random_prompts

ONE_TOKEN = Sampling(max_tokens=1)


def error_codes(completions):
    return [done.error and done.error.code for done in completions]


def fail_steps_above(model, tokens, error):
    """Raise `error` in the last layer, when part of the step's keys are already in the pool."""

    def allocate(_, inputs):
        if inputs[0].shape[1] > tokens:
            raise error

    model.model.layers[-1].register_forward_pre_hook(allocate)


@pytest.mark.parametrize(("share", "computed", "cached"), [(True, 130, 200), (False, 330, 0)])
def test_the_counts_equal_a_counter_on_the_forward_pass(llama, share, computed, cached):
    engine = Engine(llama, kv_memory=2**20, share=share)
    with forward_counter(llama) as counts:
        completions = engine.generate([[1] * 100 + [token] * 10 for token in (2, 3, 4)], ONE_TOKEN)
    assert sum(done.computed_tokens for done in completions) == sum(counts) == computed
    assert sum(done.cached_tokens for done in completions) == cached
    assert not any(done.decode_tokens for done in completions)


def test_a_prefix_stays_live_from_one_submission_to_the_next(llama):
    engine = Engine(llama, kv_memory=2**20)
    (first,), (second,) = (engine.generate([[1] * 20 + [token]], ONE_TOKEN) for token in (2, 3))
    assert (second.computed_tokens, second.uses) == (1, [(first.span, 20)])


def test_each_answer_keeps_its_id_among_early_ends_and_a_failure(llama):
    def give_up(_):
        raise RequestError("gave_up", "the decoder gave up")

    prompts = [[row % 3] * 12 + [row] for row in range(9)]
    engine = Engine(llama, kv_memory=kv_memory_for(llama, 40), step_tokens=8)
    requests = [engine.request(row, prompt, Sampling(max_tokens=1 + row % 4)) for row, prompt in enumerate(prompts)]
    requests[3] = Request(3, np.int32(prompts[3]), TextDecoder(Sampling(max_tokens=4), (), give_up))
    completions = drain(engine, requests)
    assert completions.pop(3).error.code == "gave_up"
    assert len(completions) == 8
    for done in completions:
        assert done.tokens == generated(llama, prompts[done.id], 1 + done.id % 4)


def test_a_bad_request_is_an_error_and_the_others_finish(llama):
    prompts = [[1] * 508, [], [1] * 509, [1, 96], [-1], [2]]
    completions = Engine(llama, kv_memory=2**20).generate(prompts, Sampling(max_tokens=4))
    assert error_codes(completions) == [None, "empty_prompt", "too_long", "invalid_token", "invalid_token", None]
    assert [len(done.tokens) for done in completions] == [4, 0, 0, 0, 0, 4]
    assert "513 tokens; the window is 512" in str(completions[2].error)


def test_a_request_that_cannot_fit_the_pool_alone_names_the_option(llama):
    engine = Engine(llama, kv_memory=kv_memory_for(llama, 20))
    completions = engine.generate([[1] * 17, [1] * 18, [2] * 17], Sampling(max_tokens=4))
    assert error_codes(completions) == [None, "kv_memory", None]
    assert "--kv-memory" in str(completions[1].error)


def test_answers_that_outgrow_their_room_equal_generate_until_the_pool_is_too_small(llama, monkeypatch):
    for module in ("engine", "running"):
        monkeypatch.setattr(f"prefixflow.engine.{module}.FIRST_ROOM", 2)
    prompts, engine = [[1, 2, 3, last] for last in range(6)], Engine(llama, kv_memory=kv_memory_for(llama, 30))
    completions = engine.generate(prompts, Sampling(max_tokens=20))
    assert [done.tokens for done in completions] == [generated(llama, prompt, 20) for prompt in prompts]
    assert engine.decode_tokens > 6 * 19
    (done,) = engine.generate(prompts[:1], Sampling(max_tokens=40))
    assert type(done.error) is RequestError and "the pool holds 30: raise --kv-memory" in done.error.message


def test_a_pool_larger_than_memory_is_refused(llama):
    with pytest.raises(EngineError, match="lower --kv-memory"):
        Engine(llama, kv_memory=2**62)


def test_the_pool_is_sized_from_free_memory_by_default(llama):
    assert error_codes(Engine(llama).generate([[1] * 500], ONE_TOKEN)) == [None]


def test_logits_that_are_not_finite_fail_their_request(llama):
    engine = Engine(llama, kv_memory=2**20, fuse=False)
    with torch.no_grad():
        llama.lm_head.weight[5] = torch.nan
    assert error_codes(engine.generate([[1, 2]], ONE_TOKEN)) == ["non_finite_logits"]


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_a_step_that_runs_out_of_memory_shrinks_and_nothing_counts_twice(llama, error):
    prompts = random_prompts(random.Random(1), 10, vocabulary=96, longest_run=30)
    expected = [generated(llama, prompt, 3) for prompt in prompts]
    engine = Engine(llama, kv_memory=2**20, fuse=False)
    fail_steps_above(llama, 7, error)
    with forward_counter(llama) as counts:
        completions = engine.generate(prompts, Sampling(max_tokens=3))
    assert [done.tokens for done in completions] == expected
    assert sum(done.computed_tokens for done in completions) == least_computed(prompts)
    assert [done.decode_tokens for done in completions] == [2] * 10
    assert engine.discarded_tokens == sum(count for count in counts if count > 7) > 0


def test_running_out_of_memory_on_one_token_ends_the_run(llama):
    engine = Engine(llama, kv_memory=2**20, fuse=False)
    fail_steps_above(llama, 0, torch.OutOfMemoryError())
    with pytest.raises(EngineError, match="out of memory on a step of one token"):
        engine.generate([[1, 2, 3]], ONE_TOKEN)


def test_other_failures_are_not_taken_for_lack_of_memory(llama):
    engine = Engine(llama, kv_memory=2**20, fuse=False)
    fail_steps_above(llama, 1, RuntimeError("a broken kernel"))
    with pytest.raises(RuntimeError, match="a broken kernel"):
        engine.generate([[1, 2, 3]], ONE_TOKEN)


def test_generate_refuses_to_mix_with_submitted_requests(llama):
    engine = Engine(llama, kv_memory=2**20)
    engine.submit([engine.request(0, [1])])
    with pytest.raises(EngineError, match="idle"):
        engine.generate([[2]])


def test_the_scheduler_imports_without_torch():
    code = "import sys, prefixflow.engine.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
