import json

import polars as pl
import pytest

from prefixflow.pipeline import CostError, compare_job, plan_job, report_runs, run_job
from tests.stand_ins import plain_answer

MODELS = ["own", "gpt-4o-mini", "explicit", "claude-sonnet-4-5"]


@pytest.mark.parametrize("model", MODELS)
def test_the_bill_is_the_plans_and_each_prefix_is_paid_for_once(serve, questions, tmp_path, model):
    stand_in, keys = serve(model, seconds=0.05)
    job = questions(keys)
    expected = plan_job(job).server
    assert not stand_in.counts["calls"]

    run = run_job(job, tmp_path / "run")

    results, summary, counts = run.results, run.summary, stand_in.counts
    assert results["answer"].to_list() == [plain_answer(question, None) for question in job.input["question"]]
    assert stand_in.usd == pytest.approx(expected["usd"], rel=0.05)
    assert summary["usd"] == pytest.approx(stand_in.usd) == results["usd"].sum()
    names = {"prompt": "prompt", "read": "cached", "written": "cache_write", "output": "completion"}
    assert {own: summary[f"{name}_tokens"] for own, name in names.items()} == {own: counts[own] for own in names}
    assert (results["cached_tokens"] < 1024).sum() == 5
    assert (results["prompt_tokens"] == results["computed_tokens"] + results["cached_tokens"]).all()
    assert results["decode_tokens"].null_count() == 30
    assert summary["server"]["expected"] == expected
    assert (summary["server"]["requests"], summary["server"]["retries"], summary["server"]["gaps"]) == (30, 0, [])

    again = run_job(job, tmp_path / "again")
    assert (counts["calls"], again.summary["usd"]) == (30, 0)
    assert again.results["answer"].equals(results["answer"])


def test_what_is_not_shared_is_not_written_to_a_cache(serve, questions, tmp_path):
    stand_in, keys = serve("claude-sonnet-4-5")
    job = questions(keys, each=1)
    expected = plan_job(job).server
    run_job(job, tmp_path / "run")
    assert stand_in.counts["written"] == 0
    assert stand_in.usd == pytest.approx(expected["usd"], rel=0.05)


def test_a_cache_that_expires_is_named_as_the_gap(serve, questions, tmp_path):
    stand_in, keys = serve("claude-sonnet-4-5", {"concurrency": 1})

    def let_time_pass(*_):
        stand_in.skipped_seconds += 301

    stand_in.on_call = let_time_pass
    run = run_job(questions(keys, documents=2, each=3), tmp_path / "run")
    server = run.summary["server"]
    assert server["real"]["usd"] == pytest.approx(stand_in.usd)
    assert server["real"]["usd"] > 2 * server["expected"]["usd"]
    assert server["gaps"][0].startswith("Fewer tokens were cached than expected")
    page = report_runs(run.folder, price="openai:gpt-4o-mini", hourly_price=1).read_text()
    assert server["gaps"][0].split(".")[0] in page
    costs = pl.read_parquet(run.folder / "costs.parquet").filter(price="claude-sonnet-4-5")
    assert costs["usd"].sum() == pytest.approx(stand_in.usd)


@pytest.mark.parametrize("model", ["gpt-4o-mini", "claude-sonnet-4-5"])
def test_cut_refused_and_invalid_answers_are_paid(serve, questions, tmp_path, model):
    stand_in, keys = serve(model)
    replies = {"0": None, "1": '{"n": "' + "long " * 50, "2": '{"n": "text"}', "3": '{"n": 3}'}
    stand_in.answer = lambda text, _: replies[text.partition("Question ")[2][0]]
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    run = run_job(questions(keys, documents=1, each=4, words=20, schema=schema), tmp_path / "run")
    assert sorted(run.results["error_code"].fill_null("")) == ["", "invalid_answer", "json_cut_off", "refused"]
    assert stand_in.counts["billed"] == 5
    assert (run.results["usd"] > 0).all()
    assert run.summary["usd"] == pytest.approx(stand_in.usd)


@pytest.mark.parametrize("server", [{}, {"batch": True}])
def test_the_cap_is_never_passed_and_a_higher_one_resumes(serve, questions, tmp_path, server):
    stand_in, keys = serve("claude-sonnet-4-5", server, fault_share=0 if server else 0.2, faults=["cut"])
    job = questions(keys, documents=6, each=2, words=300)
    for cap in (0, 0.012, 0.016):
        with pytest.raises(CostError, match="--max-cost"):
            run_job(job, tmp_path / "run", max_cost=cap / (2 if server else 1), cache="prefix")
        assert stand_in.usd <= cap / (2 if server else 1)
    assert stand_in.usd > 0
    run = run_job(job, tmp_path / "run", max_cost=1, cache="prefix")
    assert run.ok
    assert stand_in.counts["billed"] == 12 + stand_in.counts["cut"]
    assert run.summary["usd"] - 1e-9 <= stand_in.usd <= run.summary["server"]["usd_at_most"] + 1e-9


def test_compare_sets_table_order_against_the_plan_on_fresh_prefixes(serve, questions, tmp_path):
    stand_in, keys = serve("gpt-4o-mini", {"concurrency": 1})
    job = questions(keys, documents=3, each=3)
    run_job(job, tmp_path / "warm")
    del stand_in.bodies[:]

    comparison = compare_job(job, tmp_path / "compare")

    asked = [json.dumps(body["messages"]).partition("Question ")[2][:15] for body in stand_in.bodies]
    assert asked[:9] == [question[9:24] for question in job.input["question"]] != asked[9:]
    for side in ("off", "on"):
        assert (pl.read_parquet(tmp_path / "compare" / side / "results.parquet")["cached_tokens"] == 0).sum() == 3
    assert comparison["same_answers"] == 1
