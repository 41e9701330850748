import random

import pytest

from prefixflow.pipeline.backends.engine.assignment import Assignment
from prefixflow.pipeline.planning.shards import Shard

COMMON = 50


def groups(sizes, prefix):
    """Shards of 100 tokens of their own, in groups that each have a prefix."""
    return [
        Shard(10, 100 + prefix * (not index), 20, COMMON + prefix * bool(index)) for n in sizes for index in range(n)
    ]


def simulate(shards, speeds):
    """Each worker's shards, when the one that is free first asks next."""
    assignment = Assignment(shards, range(len(shards)), COMMON, len(speeds))
    clocks, taken = dict.fromkeys(range(len(speeds)), 0), [[] for _ in speeds]
    while clocks:
        worker = min(clocks, key=clocks.get)
        if (shard := assignment.take(worker, is_idle=True)) is None:
            del clocks[worker]
        else:
            taken[worker].append(shard)
            clocks[worker] += shards[shard].prompt_tokens / speeds[worker]
    return taken


def repeated_tokens(shards, taken):
    jumps = [shard for own in taken for before, shard in zip([None, *own], own, strict=False) if before != shard - 1]
    return sum(shards[shard].opening - COMMON for shard in jumps)


@pytest.mark.parametrize("seed", range(30))
def test_every_shard_is_taken_once_and_little_is_computed_twice(seed):
    chance = random.Random(seed)
    shards = groups([chance.randint(1, 8) for _ in range(chance.randint(1, 30))], prefix=700)
    taken = simulate(shards, [chance.uniform(1, 4) for _ in range(chance.randint(1, 6))])
    assert sorted(shard for own in taken for shard in own) == list(range(len(shards)))
    assert repeated_tokens(shards, taken) <= 0.05 * sum(shard.prompt_tokens for shard in shards)


def test_fast_worker_takes_what_a_slow_one_has_left():
    slow, fast = simulate(groups([2] * 50, prefix=700), [1, 9])
    assert len(slow) <= 14 and len(fast) >= 86


@pytest.mark.parametrize(("sizes", "prefix"), [([400], 0), ([1, 400, 1], 1000)])
def test_one_huge_group_spreads(sizes, prefix):
    assert min(map(len, simulate(groups(sizes, prefix), [1] * 4))) > 80


def test_shards_of_a_lost_worker_go_to_another_whatever_they_share():
    assignment = Assignment(groups([2, 2], prefix=5000), range(4), COMMON, 2)
    assert assignment.take(1, is_idle=True) == 2
    assignment.abandon(1)
    assert [assignment.take(0, is_idle=True) for _ in range(4)] == [0, 1, 3, None]
