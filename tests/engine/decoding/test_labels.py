import random

import numpy as np
import pytest
import torch

from prefixflow.engine import Engine, Request
from prefixflow.engine.decoding.labels import LabelScores, LabelSearch, LabelTrie
from tests.engine.oracle import TOLERANCE, drain, forward_counter, kv_memory_for, own_logprobs
from tests.engine.workloads import random_labels
from tests.tiny import build_model

VOCABULARY = 8
"""So few tokens that long labels can win, and that some paths are likely."""


def brute_force(model, prompt, labels, end_tokens):
    def logprob(label):
        rows = own_logprobs(model, [*prompt, *label], len(label) + 1)
        return float(rows[range(len(label)), label].sum() + rows[-1, end_tokens].logsumexp(0))

    return [logprob(list(label)) for label in labels]


@pytest.mark.parametrize(
    ("architecture", "seed"), [*(("llama", seed) for seed in range(12)), ("bloom", 0), ("mamba", 2)]
)
def test_winner_and_scores_equal_brute_force(architecture, seed):
    rng, model = random.Random(seed), build_model(architecture, seed=seed, vocab_size=VOCABULARY)
    with torch.no_grad():
        model.get_output_embeddings().weight *= rng.choice([0.3, 1, 3])
    end_tokens = list(range(rng.randint(1, 3)))
    labels = random_labels(rng, range(len(end_tokens), VOCABULARY))
    trie = LabelTrie(labels, end_tokens)
    opening = rng.choices(range(VOCABULARY), k=6)
    prompts = [opening + rng.choices(range(VOCABULARY), k=rng.randint(0, 4)) for _ in range(3)]

    is_tight = architecture == "llama" and seed % 2
    kv_memory = kv_memory_for(model, trie.size + 12) if is_tight else 2**20
    engine = Engine(model, kv_memory=kv_memory, step_tokens=rng.choice([2, 5, 64]), share=seed % 5 != 4)
    asks = [(prompt, decoder(trie)) for prompt in prompts for decoder in (LabelSearch, LabelScores)]
    with forward_counter(model) as counts:
        done = drain(engine, (Request(id, np.int32(prompt), decoder) for id, (prompt, decoder) in enumerate(asks)))

    assert [completion.error for completion in done] == [None] * len(done)
    assert sum(counts) == sum(completion.computed_tokens + completion.decode_tokens for completion in done)
    for prompt, searched, scored in zip(prompts, done[::2], done[1::2], strict=True):
        expected = brute_force(model, prompt, labels, end_tokens)
        winner = int(np.argmax(expected))
        assert searched.label_logprobs == pytest.approx({winner: expected[winner]}, abs=TOLERANCE)
        assert scored.label_logprobs == pytest.approx(dict(enumerate(expected)), abs=3 * TOLERANCE)
        assert list(scored.label_logprobs.values()) == sorted(scored.label_logprobs.values(), reverse=True)
        assert searched.tokens == scored.tokens == [*labels[winner], 0]


@pytest.mark.parametrize("seed", range(6))
def test_a_margin_finds_exactly_the_labels_within_it(seed):
    rng, model = random.Random(seed), build_model(seed=seed, vocab_size=VOCABULARY)
    labels, margin = random_labels(rng, range(1, VOCABULARY)), rng.choice([1, 3, 7])
    prompts = [rng.choices(range(VOCABULARY), k=5) for _ in range(3)]
    requests = [
        Request(id, np.int32(own), LabelSearch(LabelTrie(labels, [0]), margin)) for id, own in enumerate(prompts)
    ]
    for prompt, done in zip(prompts, drain(Engine(model, kv_memory=2**20, step_tokens=8), requests), strict=True):
        expected = brute_force(model, prompt, labels, [0])
        near = {label: own for label, own in enumerate(expected) if own > max(expected) - margin}
        assert done.label_logprobs == pytest.approx(near, abs=3 * TOLERANCE)


def test_scores_run_each_trie_token_once_and_the_search_runs_fewer(llama):
    labels = [(first, second, 7, 8, 9) for first in range(10, 14) for second in (20, 21)] + [(30,)]
    trie = LabelTrie(labels, [0])
    requests = [Request(id, np.int32([1, 2, 3]), kind(trie)) for id, kind in enumerate((LabelSearch, LabelScores))]
    searched, scored = drain(Engine(llama, kv_memory=2**20), requests)
    assert scored.decode_tokens == 4 + 8 * 4 + 1
    assert searched.decode_tokens < scored.decode_tokens / 2


@pytest.mark.parametrize("decoder", [LabelSearch, LabelScores])
def test_logits_exist_only_where_they_are_read(decoder):
    model = build_model(vocab_size=150_000, hidden_size=8, num_hidden_layers=1, max_position_embeddings=4096)
    engine = Engine(model, kv_memory=2**21, fuse=False)
    request = Request(0, np.arange(4000, dtype=np.int32), decoder(LabelTrie([(5,), (5, 6), (7,)], [0])))
    with torch.profiler.profile(profile_memory=True) as profile:
        (completion,) = drain(engine, [request])
    assert completion.error is None
    row_bytes = 150_000 * 4
    assert row_bytes <= max(event.cpu_memory_usage for event in profile.events()) < 100 * row_bytes


def test_rows_with_labels_of_their_own_are_searched_together_as_they_are_alone(llama):
    rng, engine = random.Random(0), Engine(llama, kv_memory=2**20, step_tokens=40)
    tries = [LabelTrie(random_labels(rng, range(1, 96)), [0]) for _ in range(12)]
    requests = [Request(id, np.int32([1, 2, id]), LabelSearch(rng.choice(tries))) for id in range(40)]
    for request, done in zip(requests, drain(engine, requests), strict=True):
        (alone,) = drain(engine, [request])
        assert done.label_logprobs == pytest.approx(alone.label_logprobs, abs=TOLERANCE)
        assert (done.decode_tokens, done.decode_steps) == (alone.decode_tokens, alone.decode_steps)


@pytest.mark.parametrize("decoder", [LabelSearch, LabelScores])
def test_logits_that_are_not_finite_fail_one_search_alone(llama, decoder):
    engine = Engine(llama, kv_memory=2**20)
    with torch.no_grad():
        llama.get_input_embeddings().weight[9] = torch.nan
    asks = [([1, 2], [(5,), (6,)]), ([1, 3], [(9, 5), (9, 6)]), ([1, 4, 9], [(5,), (6,)]), ([1, 5], [(5,), (6,)])]
    requests = [Request(id, np.int32(prompt), decoder(LabelTrie(own, [0]))) for id, (prompt, own) in enumerate(asks)]
    failed = [bool(done.error) and done.error.code == "non_finite_logits" for done in drain(engine, requests)]
    assert failed == [False, True, True, False]
