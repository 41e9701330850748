import pytest

SAY = {"say": "Go on: {{ text }}"}


@pytest.fixture
def draws(make_job, run):
    def draw(rows, column="say", options=(), **keys):
        return run(make_job(rows, temperature=2.0, **keys), **dict(options)).results[column].to_list()

    return draw


@pytest.mark.parametrize("keys", [{"seed": 42}, {"id": "key"}, {"seed": 42, "id": "key"}], ids=str)
def test_equal_rows_get_draws_of_their_own_and_the_same_in_every_run(draws, keys):
    rows = [{"key": "k", "text": "the sea"}] * 4
    first = draws(rows, tasks=SAY, **keys)
    assert len(set(first)) == 4
    assert draws(rows[:3], tasks=SAY, options={"cache": "all", "shard_rows": 1}, **keys) == first[:3]


def test_under_a_seed_a_row_keeps_its_draw_wherever_it_stands(draws):
    rows, tasks = [{"text": f"the sea{mark}"} for mark in "123"], {"say": "Go on: {{ text[:7] }}"}
    first = draws(rows, tasks=tasks, seed=1)
    assert draws(rows[::-1], tasks=tasks, seed=1) == first[::-1]
    assert len({*first, *draws(rows, tasks=tasks, seed=2)}) == 6


def test_a_requests_own_seed_keeps_its_meaning_beside_the_jobs(draws):
    rows = [{"prompt": "Who?", "seed": seed} for seed in (7, 7, None, None)]
    beside, alone = draws(rows, "output", seed=7), draws(rows, "output")
    assert beside[:2] == alone[:2] == [beside[0]] * 2
    assert len({*beside, *alone}) == 5


def test_equal_prompts_of_one_row_differ_whether_or_not_they_follow_up_an_answer(make_job, run):
    tasks = {"kind": {"prompt": "{{ text }}", "labels": ["a", "b"]}}
    tasks |= {name: {"prompt": "{{ kind }}?", "temperature": 2.0} for name in ("one", "two")}
    job = make_job([{"text": "the sea " * 20}] * 2, document="text", tasks=tasks, seed=1)
    held, later = (run(job, cache=cache).results.select("one", "two").rows() for cache in ("prefix", "off"))
    assert held == later and len({answer for row in held for answer in row}) == 4
