"""Each kind of request against transformers in float32, on every device, in both widths, eager and in graphs.

Rounding may turn a near tie either way. So the engine's own answer is scored by the reference, and must be as good as
the best within the tolerance.
"""

import random

import numpy as np
import pytest
import torch

from prefixflow.engine import Request, Sampling
from prefixflow.engine.decoding.constrained import ConstrainedDecoder
from prefixflow.engine.decoding.labels import LabelScores, LabelSearch, LabelTrie
from prefixflow.engine.decoding.text import TextDecoder
from prefixflow.engine.models.fused import can_fuse
from prefixflow.engine.step import StepBuilder
from tests.engine.decoding.test_constrained import END, FORM, FormMatcher
from tests.engine.decoding.test_labels import brute_force
from tests.engine.decoding.test_thinking import BUDGET, CLOSINGS, END_TOKENS, MARKS, thinking
from tests.engine.models.test_stock import ARCHITECTURES, drop_an_ancestor, shift_positions
from tests.engine.oracle import (
    assert_feeds_match_transformers,
    assert_matches_transformers,
    drain,
    forward_counter,
    kv_memory_for,
    own_logprobs,
)
from tests.engine.workloads import least_computed, random_labels, random_prompts
from tests.tiny import build_model

DENSE = ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "gpt2"]
"""Rounding can send a token to another expert, which moves its logits by more than any tolerance that means much."""


def some_prompts(seed, count=6, longest_run=8):
    return random_prompts(random.Random(seed), count, vocabulary=96, longest_run=longest_run)


def answered(engine, prompts, decoder):
    completions = drain(engine, (Request(id, np.int32(prompt), decoder) for id, prompt in enumerate(prompts)))
    assert [done.error for done in completions] == [None] * len(prompts)
    return zip(prompts, completions, strict=True)


def assert_among_the_best(subject, context, picked, choices=range(96)):
    """One of the `picked` tokens is, within rounding, the likeliest of `choices` after `context`."""
    (logprobs,) = own_logprobs(subject.reference, context)
    assert set(picked) <= set(choices)
    assert logprobs[list(picked)].max() >= logprobs[list(choices)].max() - subject.tolerance


@pytest.mark.parametrize("architecture", DENSE)
def test_random_trees(target, architecture):
    subject = target.place(build_model(architecture, **ARCHITECTURES[architecture]))
    if target.graphs and not can_fuse(subject.model):
        pytest.skip("a stock model has no graphs")
    # Cramped, and then with so many rows and keys that a card needs its wide tiles and large buckets.
    trees = [(8, 5, 3, 7), (8, 40, 2000, 64), *([(200, 100, 50_000, 8192)] if target.device == "cuda" else [])]
    for rows, longest_run, spare_slots, step_tokens in trees:
        prompts = [prompt[:500] for prompt in some_prompts(architecture, rows, longest_run)]
        memory = kv_memory_for(subject.model, max(map(len, prompts)) + spare_slots)
        engine = subject.engine(memory, step_tokens=step_tokens)
        completions = assert_matches_transformers(engine, subject.reference, prompts, tolerance=subject.tolerance)
        assert sum(done.computed_tokens for done in completions) == least_computed(prompts)


@pytest.mark.parametrize("fault", [drop_an_ancestor, shift_positions])
def test_the_tolerance_lets_no_broken_step_through(target, llama, fault, monkeypatch):
    subject, build = target.place(llama), StepBuilder.build
    engine, prompts = subject.engine(), [[*range(12), 20, 21], [*range(12), 30]]
    monkeypatch.setattr(StepBuilder, "build", lambda builder: fault(build(builder)))
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_transformers(engine, llama, prompts, tolerance=subject.tolerance)


@pytest.mark.parametrize("step_tokens", [4, 512])
def test_forced_tokens_and_broken_promises(target, llama, step_tokens):
    subject = target.place(llama)
    assert_feeds_match_transformers(subject.engine(step_tokens=step_tokens), llama, step_tokens, subject.tolerance)


@pytest.mark.parametrize("decoder", [LabelSearch, LabelScores])
def test_labels(target, llama, decoder):
    subject, labels = target.place(llama), random_labels(random.Random(5), range(2, 96))
    for prompt, done in answered(subject.engine(step_tokens=16), some_prompts(0), decoder(LabelTrie(labels, [0, 1]))):
        expected = brute_force(llama, prompt, labels, [0, 1])
        assert len(done.label_logprobs) == (len(labels) if decoder is LabelScores else 1)
        for label, logprob in done.label_logprobs.items():
            # The errors of a label's tokens are independent, so they add as squares.
            assert logprob == pytest.approx(expected[label], abs=subject.tolerance * (len(labels[label]) + 1) ** 0.5)
        assert expected[labels.index(tuple(done.tokens[:-1]))] >= max(expected) - 2 * subject.tolerance


def test_a_grammar(target, llama):
    subject = target.place(llama)
    decoder = ConstrainedDecoder(Sampling(max_tokens=20), [END], new_matcher=lambda: FormMatcher(FORM))
    for prompt, done in answered(subject.engine(step_tokens=16), some_prompts(1), decoder):
        assert (done.tokens[len(FORM) :], done.finish_reason) == ([END], "stop")
        for place, choices in enumerate(FORM):
            assert_among_the_best(subject, prompt + done.tokens[:place], [done.tokens[place]], choices)


def test_thoughts(target, llama):
    subject, endings = target.place(llama), set()
    decoder = thinking(TextDecoder(Sampling(max_tokens=2), ()))
    for prompt, done in answered(subject.engine(step_tokens=16), some_prompts(0, 18), decoder):
        closing = next(closing for closing in CLOSINGS if done.thought[-len(closing) :] == closing)
        free = done.thought[: -len(closing)]
        for place, token in enumerate(free):
            assert_among_the_best(subject, prompt + free[:place], [token])
        assert len(free) <= BUDGET
        if len(free) < BUDGET:
            assert_among_the_best(subject, prompt + free, END_TOKENS if closing == CLOSINGS[0] else MARKS)
        for place in range(2):
            assert_among_the_best(subject, prompt + done.thought + done.tokens[:place], [done.tokens[place]])
        endings.add((len(free) == BUDGET, len(closing)))
    assert len(endings) == 3


@pytest.mark.parametrize(("share", "computed", "cached"), [(True, 130, 200), (False, 330, 0)])
def test_the_counts_equal_a_counter_on_the_forward_pass(target, llama, share, computed, cached):
    subject = target.place(llama)
    engine = subject.engine(share=share)
    with forward_counter(subject.model) as counts:
        completions = engine.generate([[1] * 100 + [token] * 10 for token in (2, 3, 4)], Sampling(max_tokens=3))
    assert sum(done.computed_tokens for done in completions) == computed
    assert sum(done.cached_tokens for done in completions) == cached
    assert [done.decode_tokens for done in completions] == [2] * 3
    assert sum(counts) == engine.forward_tokens == computed + 6
    assert bool(engine.graph_steps) == target.graphs


def test_the_counter_sees_a_replay_which_no_hook_does(llama, monkeypatch):
    pytest.importorskip("triton")
    from prefixflow.engine.runners.graphs import GraphRunner
    from prefixflow.engine.runners.sizing import largest_step

    embed, step = llama.get_input_embeddings(), largest_step(5, 1)
    monkeypatch.setattr(GraphRunner, "__call__", lambda is_eager, step: is_eager and embed(torch.tensor(step.tokens)))
    with forward_counter(llama) as counts:
        for is_eager in (True, False):
            GraphRunner.__call__(is_eager, step)
    assert counts == [5, 5]
