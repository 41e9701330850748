import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from prefixflow.pipeline.planning import branches
from tests.pipeline.oracle import prefixes, tree_size
from tests.pipeline.prices.traffic import in_tree_order, traffic_of


@pytest.fixture
def every_node(monkeypatch):
    monkeypatch.setattr(branches, "_LEAST_TOKENS", 1)


def random_prompts(seed):
    draw = random.Random(seed)
    return sorted(draw.choices([1, 2, 257], k=draw.randint(1, 7)) for _ in range(draw.randint(0, 30)))


def nodes_of(prompts):
    top = branches.TreeTop()
    for part, shared in in_tree_order(prompts):
        top.add(part, shared)
    return top.nodes(tuple)


def shared_nodes(prompts):
    """A node ends at each shared prefix that its requests do not all continue in the same way."""
    users = Counter(prefix for prompt in prompts for prefix in prefixes(prompt))
    ends = sorted(p for p, n in users.items() if n > 1 and all(users[(*p, token)] < n for token in (1, 2, 257)))
    for end in ends:
        above = [len(other) for other in ends if other == end[: len(other)] and other != end]
        start, first = max(above, default=0), next(i for i, prompt in enumerate(prompts) if end in prefixes(prompt))
        place = {"depth": len(above), "first_request": first, "requests": users[end]}
        yield place | {"start": start, "tokens": len(end) - start, "text": end[start:]}


def savings(nodes):
    return sorted((node["requests"] - 1) * node["tokens"] for node in nodes)


def test_nodes_equal_a_brute_force_tree(every_node):
    for prompts in map(random_prompts, range(100)):
        assert nodes_of(prompts) == list(shared_nodes(prompts))
        assert sum(savings(nodes_of(prompts))) == sum(map(len, prompts)) - tree_size(prompts)


def test_a_large_tree_keeps_the_nodes_that_save_most(monkeypatch, every_node):
    monkeypatch.setattr(branches, "_LARGEST", 3)
    for prompts in map(random_prompts, range(50)):
        assert savings(nodes_of(prompts)) == savings(shared_nodes(prompts))[-3:]


def test_nodes_of_a_token_or_two_are_not_shown():
    shown = 0
    for prompts in (
        [[t for token in p for t in [token] * (1 + token % 3)] for p in random_prompts(s)] for s in range(30)
    ):
        expected = [(node["start"], node["text"]) for node in shared_nodes(sorted(prompts)) if node["tokens"] > 2]
        assert [(node["start"], node["text"]) for node in nodes_of(prompts)] == expected
        shown += len(expected)
    assert shown


def test_some_of_the_requests_share_what_they_would_alone():
    for seed in range(50):
        prompts = random_prompts(seed)
        heads = np.random.default_rng(seed).integers(3, size=len(prompts))
        traffic = replace(traffic_of(prompts), head=heads)
        alone = [traffic_of([p for p, h in zip(prompts, heads, strict=True) if h == head]).shared for head in range(3)]
        assert traffic.only(heads == 1).shared.tolist() == alone[1].tolist()
        assert traffic.by_head().shared.tolist() == np.concatenate(alone).tolist()


def test_kv_tokens_are_those_of_the_largest_batch():
    for prompts in map(random_prompts, range(50)):
        for size in (1, 4, 100):
            batches = [prompts[first : first + size] for first in range(len(prompts))]
            expected = max((tree_size(batch) + 3 * len(batch) for batch in batches), default=0)
            assert traffic_of(prompts, 3).kv_tokens(size) == expected
