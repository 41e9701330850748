"""Models with recurrent layers share at every branch point, and give transformers' own logits."""

import random
from functools import cache
from weakref import WeakSet

import numpy as np
import pytest

from prefixflow.engine import Engine, Request, Sampling
from prefixflow.engine.decoding.constrained import ConstrainedDecoder
from prefixflow.engine.decoding.labels import LabelScores, LabelSearch, LabelTrie
from prefixflow.engine.decoding.text import TextDecoder
from prefixflow.engine.states import State
from prefixflow.engine.tree import Fence
from tests.engine.decoding.test_constrained import JoiningMatcher, token_by_token
from tests.engine.oracle import (
    assert_feeds_match_transformers,
    assert_matches_transformers,
    drain,
    kv_memory_for,
    own_logprobs,
)
from tests.engine.workloads import least_computed, random_labels, random_prompts
from tests.families import RECURRENT
from tests.tiny import build_model


@cache
def model_of(family):
    return build_model(family, **RECURRENT[family])


@pytest.mark.parametrize("family", RECURRENT)
def test_random_trees_in_a_tight_pool_compute_each_token_once(family):
    model = model_of(family)
    for seed, spare in enumerate([0, 60, 4000]):
        rng = random.Random(seed)
        prompts = random_prompts(rng, 9, vocabulary=96, longest_run=rng.choice([5, 20]))
        memory = 2 * kv_memory_for(model, max(map(len, prompts)) + 3 + spare)
        engine = Engine(model, kv_memory=memory, step_tokens=rng.choice([7, 64]))
        assert engine.attention != "transformers"
        completions = assert_matches_transformers(engine, model, prompts, tolerance=3e-4)
        assert sum(done.computed_tokens for done in completions) == least_computed(prompts)


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_forced_tokens_and_labels_fork_from_their_rows_state(family):
    model, rng, end = model_of(family), random.Random(1), 0
    engine = Engine(model, kv_memory=2**22, step_tokens=16)
    assert engine.attention != "transformers"
    assert_feeds_match_transformers(engine, model, seed=4, tolerance=3e-4)
    labels, prompts = random_labels(rng, range(1, 5)), random_prompts(rng, 3, vocabulary=96, longest_run=6)
    kinds = [kind(LabelTrie(labels, [end])) for kind in (LabelScores, LabelSearch)]
    done = drain(engine, [Request(n, np.int32(prompts[n // 2]), kinds[n % 2]) for n in range(6)])
    for prompt, scored, searched in zip(prompts, done[::2], done[1::2], strict=True):
        rows = [own_logprobs(model, [*prompt, *label], len(label) + 1) for label in labels]
        own = [row[range(len(label) + 1), [*label, end]].sum().item() for row, label in zip(rows, labels, strict=True)]
        assert scored.label_logprobs == pytest.approx(dict(enumerate(own)), abs=1e-3)
        assert next(iter(searched.label_logprobs)) == np.argmax(own)


def test_a_token_that_is_taken_back_leaves_no_trace_in_the_state():
    model, form = model_of("lfm2"), [[5, 6], [7, 8], range(10, 60), range(10, 60)]
    decoder = ConstrainedDecoder(Sampling(max_tokens=9, logprobs=0), [0], new_matcher=lambda: JoiningMatcher(form))
    (done,) = drain(Engine(model, kv_memory=2**20), [Request(0, np.int32([1, 2, 3]), decoder)])
    assert done.tokens[2:4] == token_by_token(model, [[40], *form[2:]])[1:]
    (token, logprob), *_ = done.rankings[2]
    assert logprob == pytest.approx(own_logprobs(model, [1, 2, 3, 40])[0, token].item(), abs=1e-4)


def test_tenants_share_only_up_to_their_fence_and_later_prompts_only_where_they_were_announced():
    engine, decoder = Engine(model_of("lfm2"), kv_memory=2**20), TextDecoder(Sampling(max_tokens=1), ())
    fenced = [Request(n, np.int32([*range(9), 20 + n]), decoder, Fence(4, name)) for n, name in enumerate("aab")]
    assert sorted(done.cached_tokens for done in drain(engine, fenced)) == [0, 4, 9]
    drain(engine, [Request(0, np.int32(range(30, 40)), decoder, branch_points=[3])])
    assert drain(engine, [Request(1, np.int32([*range(30, 38), 1]), decoder)])[0].cached_tokens == 3


@pytest.mark.parametrize("seed", range(12))
def test_states_never_exceed_the_branch_points_of_live_paths_and_the_running_rows(seed, monkeypatch):
    rng, model, made, start = random.Random(seed), model_of("lfm2"), WeakSet(), State.__init__
    prompts = random_prompts(rng, 30, vocabulary=96, longest_run=8)
    engine = Engine(model, kv_memory=2 * kv_memory_for(model, rng.choice([90, 400])), step_tokens=rng.choice([5, 50]))
    monkeypatch.setattr(State, "__init__", lambda self, **keys: (start(self, **keys), made.add(self))[0])
    engine.submit(engine.request(n, prompt, Sampling(max_tokens=rng.randint(1, 5))) for n, prompt in enumerate(prompts))
    scheduler, most = engine._scheduler, 0
    while engine.busy:
        engine.step()
        leaves = [scheduler.admission._last.node, *(row.leaf for row in scheduler.running)]
        saved = {node for leaf in leaves for node in leaf.path() if node.state}
        for node in saved:  # Two prompts go through it, and do not go on alike.
            path = [token for above in reversed(list(node.path())) for token in above.prompt.tolist()]
            below = [tuple(prompt[node.end :][:2]) for prompt in prompts if prompt[: node.end] == path]
            assert len({rest[:1] for rest in below}) > 1 or below.count(below[0][:1]) > 1
        assert len(made) <= len(saved) + len(scheduler.running) and scheduler.tree.states == len(saved)
        most = max(most, len(saved))
    assert most > 1
