import random

import pytest

from prefixflow.pipeline.prices.catalog import CacheRules
from prefixflow.pipeline.prices.replay import replay
from tests.pipeline.prices.traffic import traffic_of


def common(first, second):
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def marks(index, prompts, rules):
    """The last few places, 64 tokens apart or more, at which another prompt parts from this one."""
    kept = [0]
    for end in sorted(common(prompts[index], other) for i, other in enumerate(prompts) if i != index):
        if end >= max(rules.minimum_tokens, kept[-1] + 64):
            kept.append(end)
    return kept[1:][-rules.breakpoints :]


def simulate(prompts, rules):
    """A cache that holds each prefix with the second at which it expires. Gives the tokens read and written."""
    expiry, usage = {}, []
    for index, prompt in enumerate(prompts):
        now = index * 60 / rules.requests_per_minute
        marked = marks(index, prompts, rules) if rules.breakpoints else range(1, len(prompt) + 1)
        keys = [tuple(prompt[:end]) for end in marked]
        hit = max((len(key) for key in keys if expiry.get(key, -1) >= now), default=0)
        expiry |= dict.fromkeys(keys, now + rules.ttl_seconds)
        billable = [0, *(end for end in range(0, len(prompt) + 1, rules.block_tokens) if end >= rules.minimum_tokens)]
        read, held = (max(end for end in billable if end <= most) for most in (hit, max(marked, default=0)))
        usage.append((read, held - read))
    return usage


@pytest.mark.parametrize("breakpoints", [0, 1, 4])
def test_replay_equals_a_simulated_cache(breakpoints):
    total_read = 0
    for seed in range(40):
        draw = random.Random(seed)
        parts = [[token] * draw.choice([3, 40, 70, 100]) for token in range(2)]
        prompts = [[t for part in draw.choices(parts, k=draw.randint(1, 6)) for t in part] for _ in range(14)]
        rules = CacheRules(
            minimum_tokens=draw.choice([0, 70, 140]),
            block_tokens=draw.choice([1, 16]),
            ttl_seconds=draw.choice([1, 2, 6, 300]),
            requests_per_minute=30,
            breakpoints=breakpoints,
        )
        traffic = traffic_of(prompts)
        for sent, sequence in ((prompts, traffic.order.argsort().tolist()), (sorted(prompts), range(14))):
            usage = replay(traffic, rules, sequence)
            assert [(usage.read[i], usage.written[i]) for i in sequence] == simulate(sent, rules), seed
            total_read += usage.read.sum()
    assert total_read


def test_documents_expire_between_their_questions_in_input_order_only():
    traffic = traffic_of([[document] * 100 + [question] for question in range(3) for document in range(5)])
    rules = CacheRules(ttl_seconds=4, requests_per_minute=60)
    assert replay(traffic, rules, traffic.order.argsort().tolist()).read.sum() == 0
    assert replay(traffic, rules, range(15)).read.sum() == 5 * 2 * 100
