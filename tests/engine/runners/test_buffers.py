import random

import numpy as np

from prefixflow.engine.attention.tiles import Tiling
from prefixflow.engine.runners.buffers import StepLayout
from tests.engine.attention.trees import random_step

TILING, SPARE_SLOT = Tiling(wide=32, narrow=4, enough=4), 9999


def test_a_step_that_a_layout_holds_is_packed_whole_and_the_rest_is_padding():
    outcomes = set()
    for seed in range(60):
        step, _ = random_step(random.Random(seed))
        plan, count = TILING.plan(step), len(step.tokens)
        assert not StepLayout(count - 1, TILING).holds(plan)
        layout = StepLayout(count + seed % 3, TILING)
        outcomes.add(layout.holds(plan))
        if layout.holds(plan):
            _, positions, slots, padded = layout.views(layout.pack(step, plan, SPARE_SLOT))
            assert np.array_equal(positions[:count], step.positions)
            assert slots.tolist() == step.slots.tolist() + [SPARE_SLOT] * (seed % 3)
            assert all(np.array_equal(packed[: len(own)], own) for packed, own in zip(padded, plan, strict=True))
            assert not padded.wide[len(plan.wide) :].any() and not padded.narrow[len(plan.narrow) :].any()
            assert (padded.offsets[count:] == len(plan.parts)).all()
    assert outcomes == {True, False}
