import json
import logging
import random
import subprocess
import sys
import threading

import polars as pl
import pytest

from prefixflow.pipeline import CostError, JobError, RunError, plan_job, run_job
from tests.forks import fork
from tests.impatient import run_impatiently
from tests.stand_ins import FAULTS, KEY, Refusal, plain_answer
from tests.trials import trials

_IMPATIENT_COMMAND = """
import sys
from prefixflow.pipeline.backends.server import clients
from prefixflow.cli.app import app
clients.REPLY_SECONDS = 1
try:
    app()
finally:
    assert "torch" not in sys.modules and "transformers" not in sys.modules
"""


def test_a_tenth_of_replies_failing_and_kills_lose_no_row_and_no_dollar(serve, questions, tmp_path):
    stand_in, keys = serve(server={"concurrency": 4}, fault_share=0.1)
    job = questions(keys, documents=40, each=10, words=100)
    job.input.write_parquet(tmp_path / "rows.parquet")
    settings = keys | {"input": "rows.parquet", "document": "text", "tasks": {"answer": {"prompt": "{{ question }}"}}}
    (tmp_path / "job.yaml").write_text(json.dumps(settings))
    command = [sys.executable, "-c", _IMPATIENT_COMMAND, "run", "job.yaml", "-o", "run"]
    command += ["--no-prefect", "--cache", "prefix"]
    kills = trials(4, 10)
    for kill_at in sorted(random.Random(0).sample(range(5, 380, 15), kills)):
        is_due = threading.Event()
        stand_in.on_call = lambda *_, at=kill_at, due=is_due: due.set() if stand_in.counts["billed"] >= at else None
        process = fork(run_impatiently, tmp_path / "job.yaml", tmp_path / "run")
        assert is_due.wait(120)
        process.kill()
        process.join()
    subprocess.run(command, cwd=tmp_path, check=True)

    results, counts = pl.read_parquet(tmp_path / "run/results.parquet"), stand_in.counts
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert all(counts[fault] for fault in FAULTS)
    assert results["answer"].to_list() == [plain_answer(question, None) for question in job.input["question"]]
    assert len(pl.read_parquet(tmp_path / "run/ledger.parquet")) == 400
    lost = counts["timeout"] + counts["cut"] + counts["not JSON"]
    assert 400 + lost <= counts["billed"] <= 400 + lost + kills * 4
    assert results["usd"].null_count() == summary["server"]["replies_without_usage"] > 0
    assert results["usd"].sum() == pytest.approx(summary["usd"])
    assert summary["usd"] < stand_in.usd <= summary["server"]["usd_at_most"]
    known = results.drop_nulls("prompt_tokens")
    assert (known["prompt_tokens"] == known["computed_tokens"] + known["cached_tokens"]).all()


@pytest.mark.parametrize("model", ["gpt-4o-mini", "claude-sonnet-4-5"])
def test_the_providers_sdks_meet_the_same_faults(serve, questions, tmp_path, monkeypatch, model):
    monkeypatch.setattr("prefixflow.pipeline.backends.server.clients.REPLY_SECONDS", 1)
    stand_in, keys = serve(model, fault_share=0.2)
    run = run_job(questions(keys, documents=15, each=10, words=20), tmp_path / "run")
    assert all(stand_in.counts[fault] for fault in FAULTS)
    assert run.summary["failed_rows"] == 0
    assert run.summary["server"]["requests"] == stand_in.counts["calls"] == 150 + run.summary["server"]["retries"]


@pytest.mark.parametrize("model", ["own", "gpt-4o-mini", "claude-sonnet-4-5"])
def test_what_no_request_gets_past_stops_the_run_at_once(serve, questions, tmp_path, monkeypatch, model, caplog):
    monkeypatch.setenv("PREFIXFLOW_API_KEY", KEY)
    stand_in, keys = serve(model, key="another")
    job = questions(keys, documents=50, each=2, words=20)
    with caplog.at_level(logging.INFO), pytest.raises(JobError, match="refuses the key") as raised:
        run_job(job, tmp_path / "run")
    assert stand_in.counts["calls"] <= 8
    assert f"Sending the prompts for {model} to {stand_in.url}" in caplog.text
    assert KEY not in str(raised.value) + caplog.text

    stand_in.key = KEY
    for refusal, kind, words in [
        (Refusal(429, "You exceeded your quota", "insufficient_quota"), RunError, "used up"),
        (Refusal(404, "The model does not exist", "not_found_error"), JobError, "does not serve the model"),
    ]:
        stand_in.check = lambda _, refusal=refusal: (_ for _ in ()).throw(refusal)
        with pytest.raises(kind, match=words):
            run_job(job, tmp_path / "run")
    assert stand_in.counts["calls"] <= 24
    stand_in.check = lambda _: None
    assert run_job(job, tmp_path / "run").ok
    assert not any(KEY.encode() in file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())


def test_a_url_never_gets_a_providers_key(serve, questions, tmp_path):
    _, keys = serve(key=KEY)
    with pytest.raises(JobError, match="refuses the key"):
        run_job(questions(keys, words=20), tmp_path / "run")


def test_a_server_that_is_not_there_is_named(serve, questions, tmp_path, monkeypatch):
    monkeypatch.setattr("prefixflow.pipeline.backends.server.dispatcher.FIRST_CONTACT_SECONDS", 0.2)
    stand_in, keys = serve()
    stand_in.die()
    with pytest.raises(RunError, match=f"{stand_in.url} has given no answer"):
        run_job(questions(keys, words=20), tmp_path / "run")


def test_a_branch_stays_on_one_replica_and_a_dead_one_loses_no_row(serve, questions, tmp_path):
    (first, keys), (second, _) = serve(), serve()
    keys["server"]["url"] = [first.url, second.url]
    job = questions(keys, documents=60, words=200)
    run = run_job(job, tmp_path / "both", cache="prefix")
    assert (run.results["cached_tokens"] < 150).sum() == 60
    assert min(first.counts["billed"], second.counts["billed"]) >= job.input.height / 4

    dies_at = second.counts["billed"] + 10
    second.on_call = lambda *_: second.die() if second.counts["billed"] >= dies_at else None
    again = run_job(job, tmp_path / "one", cache="prefix")
    assert second.is_dead
    assert again.results["answer"].equals(run.results["answer"])


def test_a_cache_too_small_for_the_job_still_computes_each_document_about_once(serve, questions, tmp_path):
    """Finding the cache's size costs a few evicted documents, so the job is long enough for them to weigh little."""
    stand_in, keys = serve(most_blocks=60)
    job = questions(keys, documents=160, each=4, words=200)
    plan, run = plan_job(job), run_job(job, tmp_path / "run")
    assert stand_in.counts["evicted"] > 1200
    assert run.summary["computed_tokens"] < 1.25 * plan.computed_tokens
    assert run_job(job, tmp_path / "off", cache="off").summary["computed_tokens"] > 2 * plan.computed_tokens


def test_concurrency_settles_under_a_rate_limit(serve, questions, tmp_path):
    stand_in, keys = serve(most_at_once=12, seconds=0.05)
    run = run_job(questions(keys, documents=300, each=1, words=20), tmp_path / "run")
    assert run.ok
    assert stand_in.counts["most_at_once"] >= 12
    assert run.summary["server"]["retries"] < 60


def test_a_field_of_ours_that_is_refused_is_left_out_and_the_users_is_an_error(serve, questions, tmp_path, caplog):
    stand_in, keys = serve("gpt-4o-mini")

    def check(body):
        if "temperature" in body:
            raise Refusal(400, "Unsupported value: 'temperature' does not support that with this model.")

    stand_in.check = check
    assert run_job(questions(keys, words=20), tmp_path / "ours").ok
    assert "does not take 'temperature'" in caplog.text
    run = run_job(questions(keys, documents=1, words=20, temperature=0.5), tmp_path / "theirs", max_failed="100%")
    assert set(run.results["error_code"]) == {"server_rejected"}


def test_a_gateways_error_after_billed_work_counts_against_the_cap(serve, questions, tmp_path, monkeypatch):
    monkeypatch.setattr("prefixflow.pipeline.backends.server.dispatcher.backoff", lambda _: 0)
    monkeypatch.setattr("prefixflow.pipeline.backends.server.replicas.backoff", lambda _: 0)
    stand_in, keys = serve()
    complete = stand_in.complete

    def billed_and_lost(body):
        reply = complete(body)
        if stand_in.counts["billed"] % 3:
            raise Refusal(504, "Gateway timeout")
        return reply

    stand_in.complete = billed_and_lost
    with pytest.raises(CostError):
        run_job(questions(keys, documents=30, each=1), tmp_path / "run", max_cost=0.02)
    assert 0 < stand_in.usd <= 0.02


def test_an_aborted_reply_is_no_answer_and_no_proxy_sees_plain_http(serve, questions, tmp_path, monkeypatch):
    (stand_in, keys), (proxy, _) = serve(), serve()
    monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1"))
    monkeypatch.setenv("NO_PROXY", "")
    monkeypatch.setenv("no_proxy", "")
    job, complete = questions(keys, documents=1, each=1, words=20), stand_in.complete
    aborted = [{"choices": [{"message": {"content": "The answ"}, "finish_reason": "abort"}]}]
    stand_in.complete = lambda body: aborted.pop() if aborted else complete(body)
    assert run_job(job, tmp_path / "run").results["answer"][0] == plain_answer(job.input["question"][0], None)
    assert not aborted
    assert not proxy.counts["calls"]


def test_another_address_does_not_get_the_jobs_key(serve, questions, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFIXFLOW_TEAM", KEY)
    (_, keys), (other, _) = serve(server={"api_key_env": "PREFIXFLOW_TEAM"}), serve(key=KEY)
    with pytest.raises(JobError, match="refuses the key"):
        run_job(questions(keys, words=20), tmp_path / "run", server=other.url)
