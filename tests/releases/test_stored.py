"""What a user stored with a release opens, whole, in this one."""

import json
import shutil
import sqlite3
from contextlib import closing

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from prefixflow.pipeline import plan_job, report_runs
from tests.releases.record import DATE, HALF_FINISHED, JOBS, run

SAME_ANSWERS = [name for name in JOBS if name != "extraction"]
"""That release's grammar could steer a JSON answer, so those are made again."""


def answers(results):
    return results.drop("run_id", "cache", pl.selectors.ends_with("_tokens"))


def assert_answers_as_recorded(result, recorded, name):
    expected = answers(pl.read_parquet(recorded / "finished" / name / "results.parquet"))
    assert_frame_equal(result.results.select(expected.columns), expected, abs_tol=1e-4)


@pytest.mark.parametrize("name", JOBS)
def test_a_finished_run_opens_whole_and_is_not_run_again(release, recorded, name):
    result = run(name, f"finished/{name}", cache_dir="cache", export="jsonl")
    assert result.already_finished and result.ok
    for table in ("results", "ledger"):
        expected = pl.read_parquet(recorded / "finished" / name / f"{table}.parquet")
        assert_frame_equal(getattr(result, table).select(expected.columns), expected)
    summary = json.loads((recorded / "finished" / name / "summary.json").read_text())
    assert result.summary.items() >= (summary | {"format_version": result.summary["format_version"]}).items()
    assert len((result.folder / "results.jsonl").read_text().splitlines()) == summary["rows"]


def test_finished_runs_are_reported_at_the_rates_of_a_rates_file(release):
    page = report_runs(["finished/labels", "finished/questions"], "report", price="jobs/rates.yaml", hourly_price=1)
    assert "labels" in page.read_text() and len(pl.read_parquet(page.with_name("costs.parquet")))


@pytest.mark.parametrize("name", HALF_FINISHED)
def test_a_half_finished_run_resumes(release, recorded, name):
    stored = pl.read_parquet(recorded / "half" / name / "work" / "round-0" / "answers-*.parquet")
    result = run(name, f"half/{name}", cache="prefix", date=DATE)
    assert_answers_as_recorded(result, recorded, name)
    assert result.summary["run_id"] == json.loads((recorded / "half" / name / "run.json").read_text())["run_id"]
    assert 0 < result.summary["resumed_rows"] <= stored["row"].n_unique() < result.summary["rows"]
    assert result.summary["amortized_tokens"] == pytest.approx(result.summary["computed_tokens"])


@pytest.mark.parametrize("name", SAME_ANSWERS)
def test_stored_results_still_hit(release, recorded, name):
    result = run(name, "again", cache_dir="cache")
    assert_answers_as_recorded(result, recorded, name)
    assert result.summary["forward_tokens"] == 0 and set(result.ledger["cache"]) == {"exact"}


def test_a_json_answer_that_the_grammar_may_have_steered_is_not_served(release):
    assert "exact" not in run("extraction", "again", cache_dir="cache").ledger["cache"]


@pytest.mark.parametrize("is_met", [True, False], ids=["after a run of the original", "beside the original"])
def test_stored_results_hit_for_a_copy_of_the_model(release, is_met):
    shutil.copytree("model", "copy", copy_function=shutil.copy)
    if is_met:
        run("labels", "original", cache_dir="cache")
    else:
        with closing(sqlite3.connect("cache/cache.sqlite")) as connection, connection:
            connection.execute("UPDATE results SET model = ?", [str(release / "model")])
    assert set(run("labels", "again", cache_dir="cache", model="copy").ledger["cache"]) == {"exact"}


def test_a_cache_ends_up_without_the_shared_memory_that_hosts_cannot_share(release):
    for folder in ("cache", "new"):
        run("batch", f"with {folder}", cache_dir=folder)
        with closing(sqlite3.connect(f"{folder}/cache.sqlite")) as connection:
            assert connection.execute("PRAGMA journal_mode").fetchall() == [("delete",)]


def test_a_stored_prefix_still_hits(release):
    stored = run("labels", "stored", cache_dir="cache", input="jobs/later.jsonl")
    computed = run("labels", "computed", cache="prefix", input="jobs/later.jsonl")
    assert_frame_equal(answers(stored.results), answers(computed.results), abs_tol=1e-4)
    assert stored.summary["computed_tokens"] <= computed.summary["computed_tokens"] - 150


@pytest.mark.parametrize("name", JOBS)
def test_a_job_file_runs_and_writes_every_column_and_key_that_it_did(release, recorded, name):
    result, before = run(name, "fresh", cache="prefix"), recorded / "finished" / name
    assert result.ok
    if name in SAME_ANSWERS:
        assert_answers_as_recorded(result, recorded, name)
    for table in ("results", "ledger"):
        assert getattr(result, table).schema.items() >= pl.read_parquet_schema(before / f"{table}.parquet").items()
    assert result.summary.keys() >= json.loads((before / "summary.json").read_text()).keys()
    assert {file.name for file in result.folder.iterdir()} >= {file.name for file in before.glob("*.jsonl")}


def test_a_rates_file_prices_a_plan(release):
    assert plan_job("jobs/labels.yaml", price="jobs/rates.yaml").prices
