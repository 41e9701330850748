import random
from collections import Counter

from prefixflow.pipeline.planning import branches
from tests.pipeline.costs.traffic import in_tree_order, traffic_of
from tests.pipeline.oracle import prefixes, tree_size


def random_prompts(seed):
    draw = random.Random(seed)
    return sorted(draw.choices([1, 2, 257], k=draw.randint(1, 7)) for _ in range(draw.randint(0, 30)))


def nodes_of(prompts):
    top = branches.TreeTop()
    for request, shared in in_tree_order(prompts):
        top.add(request, shared)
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


def test_nodes_equal_a_brute_force_tree():
    for prompts in map(random_prompts, range(100)):
        assert nodes_of(prompts) == list(shared_nodes(prompts))
        assert sum(savings(nodes_of(prompts))) == sum(map(len, prompts)) - tree_size(prompts)


def test_a_large_tree_keeps_the_nodes_that_save_most(monkeypatch):
    monkeypatch.setattr(branches, "_LARGEST", 3)
    for prompts in map(random_prompts, range(50)):
        assert savings(nodes_of(prompts)) == savings(shared_nodes(prompts))[-3:]


def test_kv_tokens_are_those_of_the_largest_batch():
    for prompts in map(random_prompts, range(50)):
        for size in (1, 4, 100):
            batches = [prompts[first : first + size] for first in range(len(prompts))]
            expected = max((tree_size(batch) + 3 * len(batch) for batch in batches), default=0)
            assert traffic_of(prompts, 3).kv_tokens(size) == expected
