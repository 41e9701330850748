import random

import numpy as np
import pytest

from prefixflow.engine.tree import PrefixTree, tree_order
from tests.engine.workloads import prefixes, random_prompts


def test_tree_order_sorts_like_lists_of_tokens():
    prompts = random_prompts(random.Random(0), 200, vocabulary=200_000, longest_run=3)
    assert sorted(prompts, key=lambda prompt: tree_order(np.int32(prompt))) == sorted(prompts)


@pytest.mark.parametrize("seed", range(20))
def test_a_match_is_the_longest_prefix_shared_with_any_held_prompt(seed):
    rng, tree, held = random.Random(seed), PrefixTree(10_000), {}
    for prompt in random_prompts(rng, 40, vocabulary=3, longest_run=6):
        node = tree.match(np.int32(prompt))
        assert node.end == len(prefixes([prompt]) & prefixes(held.values()))
        assert [token for part in reversed(list(node.path())) for token in part.prompt] == prompt[: node.end]
        if node.end < len(prompt):
            held[tree.grow(node, np.int32(prompt[node.end :]), room=2, span=0)] = prompt
        tree.release(node)
        if held and rng.random() < 0.3:
            leaf = rng.choice(list(held))
            del held[leaf]
            tree.release(leaf)
        assert tree.slots.capacity - tree.slots.available == len(prefixes(held.values())) + 2 * len(held)
