"""Queuing a step before the last one's picks have reached the host changes no answer."""

import random

import numpy as np
import pytest
import torch

from prefixflow.engine import Engine, Request, Sampling
from prefixflow.engine import engine as engine_module
from prefixflow.engine.decoding.constrained import ConstrainedDecoder
from prefixflow.engine.decoding.decoder import Read
from prefixflow.engine.decoding.labels import LabelSearch, LabelTrie
from prefixflow.engine.decoding.text import TextDecoder
from tests.engine.decoding.test_constrained import END, FORM, FormMatcher
from tests.engine.decoding.test_thinking import thinking
from tests.engine.devices import DEVICES
from tests.engine.oracle import drain, forward_counter, generated, kv_memory_for
from tests.engine.workloads import RandomFeeds, random_prompts

SETTINGS = [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_p": 0.9}, {"repetition_penalty": 1.5}]


@pytest.fixture
def make_engine(monkeypatch):
    def make(model, ahead, **options):
        monkeypatch.setattr(engine_module, "_AHEAD_DEVICES", {model.device.type} if ahead else set())
        return Engine(model, attention="portable", **options)

    return make


def mixed_requests(seed):
    rng, requests = random.Random(seed), []
    for id, prompt in enumerate(random_prompts(rng, 16, vocabulary=96, longest_run=8)):
        decoder = TextDecoder(Sampling(max_tokens=rng.randint(1, 8), **rng.choice(SETTINGS)), range(20))
        if id % 5 == 0:
            decoder = RandomFeeds(rng, vocabulary=96, read=Read())
        requests.append(Request(id, np.int32(prompt), decoder))
    return requests


def answers(requests, completions):
    feeds = [request.decoder.readings for request in requests if isinstance(request.decoder, RandomFeeds)]
    return feeds, [(done.tokens, done.finish_reason) for done in completions]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("spare_slots", "failing_steps"), [(2000, ()), (10, ()), (2000, (3, 4, 9))])
@pytest.mark.parametrize("seed", range(3))
def test_answers_are_equal_and_all_tokens_are_counted(make_engine, llama, seed, spare_slots, failing_steps, device):
    model, waiting, running = llama.to(device), mixed_requests(seed), mixed_requests(seed)
    memory = kv_memory_for(model, max(len(request.prompt) + request.decoder.room for request in waiting) + spare_slots)
    expected = drain(make_engine(model, False, kv_memory=memory), waiting)
    engine = make_engine(model, True, kv_memory=memory, step_tokens=24)

    def allocate(_, inputs):
        if len(counts) in failing_steps and counts[-1] > 1:
            raise torch.OutOfMemoryError

    with forward_counter(model) as counts, model.get_input_embeddings().register_forward_pre_hook(allocate):
        completions = drain(engine, running)
    assert answers(running, completions) == answers(waiting, expected)
    assert bool(engine.discarded_tokens) == bool(failing_steps)
    charged = sum(done.computed_tokens + done.decode_tokens for done in completions)
    assert charged == engine.forward_tokens == sum(counts) - engine.discarded_tokens
    texts = [id for id, request in enumerate(running) if isinstance(request.decoder, TextDecoder)]
    spare = {completions[id].decode_tokens - expected[id].decode_tokens for id in texts}
    # In very small steps, a row may end before its next token has had a turn.
    assert spare == {0, 1} or (failing_steps and spare == {0})


def test_a_step_left_in_flight_by_an_early_end_does_not_disturb_the_next_request(make_engine, llama):
    expected = generated(llama, [5, 6, 7], 4)
    engine = make_engine(llama, True, kv_memory=kv_memory_for(llama, 6))
    (first,) = drain(engine, [Request(0, np.int32([1, 2]), TextDecoder(Sampling(max_tokens=4), range(96)))])
    assert (len(first.tokens), first.decode_tokens) == (1, 1)
    assert engine.generate([[5, 6, 7]], Sampling(max_tokens=4))[0].tokens == expected


def test_a_failed_pick_is_never_fed_to_the_model(make_engine, llama):
    engine = make_engine(llama, True, kv_memory=2**20, fuse=False)
    with torch.no_grad():
        llama.lm_head.weight[5] = torch.nan
    (done,) = engine.generate([[1, 2]], Sampling(max_tokens=3))
    assert (done.error.code, done.decode_tokens) == ("non_finite_logits", 1)


@pytest.mark.parametrize(
    "decoder",
    [
        TextDecoder(Sampling(max_tokens=8, frequency_penalty=1.0, temperature=1.0, top_p=0.8), ()),
        thinking(TextDecoder(Sampling(max_tokens=8), ())),
        LabelSearch(LabelTrie([(5, 6), (5, 7), (8,)], [0])),
        ConstrainedDecoder(Sampling(), [END], new_matcher=lambda: FormMatcher(FORM)),
    ],
    ids=["penalties", "thoughts", "labels", "a grammar"],
)
def test_the_device_has_its_next_step_while_the_host_reads_the_last(make_engine, llama, decoder, monkeypatch):
    monkeypatch.setattr(engine_module, "_STEP_READS", {"cpu": 4})
    requests = [Request(id, np.int32([1, 2, id]), decoder) for id in range(48)]
    expected = drain(make_engine(llama, False, kv_memory=2**20), requests)
    engine, completions, is_queued = make_engine(llama, True, kv_memory=2**20), [], []
    engine.submit(requests)
    while engine.busy:
        completions += engine.step()
        is_queued += [engine._loop._in_flight is not None] if engine.waiting else []
    assert len(is_queued) > 10 and all(is_queued)
    answers = [(done.thought, done.tokens) for done in sorted(completions, key=lambda done: done.id)]
    assert answers == [(done.thought, done.tokens) for done in expected]
