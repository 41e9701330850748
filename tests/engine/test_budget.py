from prefixflow.engine.budget import TokenBudget


def failures(budget, room, steps):
    """Run full steps on a device that has room for so many tokens."""
    failed = 0
    for _ in range(steps):
        if budget.tokens > room:
            budget.fail(budget.tokens)
            failed += 1
        else:
            budget.succeed()
    return failed


def test_one_small_step_that_fails_does_not_slow_the_rest_of_the_run():
    budget = TokenBudget(8192)
    budget.fail(6)
    assert budget.tokens == 3
    assert failures(budget, room=8192, steps=100) == 0
    assert budget.tokens == 8192


def test_a_shortage_that_lasts_wastes_few_steps_and_is_forgotten_when_it_ends():
    budget = TokenBudget(8192)
    assert failures(budget, room=3000, steps=5000) < 20
    failures(budget, room=8192, steps=2000)
    budget.fail(8192)
    failures(budget, room=8192, steps=8)
    assert budget.tokens == 8192
