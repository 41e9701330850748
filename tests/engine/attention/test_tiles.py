import random

from prefixflow.engine.attention import tiles
from prefixflow.engine.attention.tiles import Tiling
from tests.engine.attention.trees import random_step


def test_each_query_merges_each_key_of_its_blocks_once(monkeypatch):
    monkeypatch.setattr(tiles, "_LEAST_SPLIT", 8)
    for seed in range(20):
        rng = random.Random(seed)
        step, _ = random_step(rng)
        tiling = Tiling(wide=rng.choice([5, 32]), narrow=rng.choice([1, 4]), enough=rng.choice([1, 100]))
        plan, blocks, parts = tiling.plan(step), step.blocks, {}
        for items, tile in ((plan.wide, tiling.wide), (plan.narrow, tiling.narrow)):
            for first, count, slot, length, position, part in items.tolist():
                assert 0 < count <= tile
                for row in range(count):
                    parts[part + row] = [(first + row, slot + key, position + key) for key in range(length)]
        for query in range(len(step.tokens)):
            merged = [key for part in plan.parts[plan.offsets[query] : plan.offsets[query + 1]] for key in parts[part]]
            assert sorted(merged) == sorted(
                (query, blocks.slot[block] + key, blocks.position[block] + key)
                for block in ((blocks.first_query <= query) & (query < blocks.end_query)).nonzero()[0]
                for key in range(blocks.length[block])
            )
