import errno
import runpy
import socket
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import polars as pl
import psutil
import pytest
from prefect import flow, get_client, task
from prefect.settings import temporary_settings

from prefixflow.flows import FailedRowsError, batch_flow
from prefixflow.flows.server import TemporaryServer
from prefixflow.pipeline import Job, JobError, RunError, run_job
from prefixflow.pipeline.run.steps import Run
from prefixflow.pipeline.store.rounds import Round
from tests.tiny import save_model

PRIVATE = "zanzibar-merger"


def test_a_run_has_a_task_for_each_shard_and_a_summary_artifact(configured, write_job, tmp_path):
    job = write_job([f"Note {number} on the {PRIVATE}." for number in range(12)])
    result = batch_flow(job, output=tmp_path / "shards", shard_rows=4)

    flow_run = configured.flow_run("shards")
    assert flow_run.state.is_completed() and result.results.height == 12
    assert flow_run.parameters == {"job": str(job), "options": {"output": str(tmp_path / "shards"), "shard_rows": 4}}
    tasks = configured.task_runs(flow_run, 3)
    assert 3 <= len(tasks) <= 6 and all(run.state.is_completed() for run in tasks)
    artifacts = {found.type: found for found in configured.client.read_artifacts() if found.flow_run_id == flow_run.id}
    assert artifacts["progress"].data == 100
    assert f"| `cached_tokens` | {result.summary['cached_tokens']:,} |" in artifacts["markdown"].data
    assert PRIVATE.encode() not in configured.stored_bytes()


def test_a_passing_failure_is_a_retry_of_the_shards_task(configured, write_job, tmp_path, monkeypatch):
    store, failures = Round.store, [OSError(errno.EIO, PRIVATE)]

    def store_or_fail(*arguments):
        if failures:
            raise failures.pop()
        store(*arguments)

    monkeypatch.setattr(Round, "store", store_or_fail)
    assert batch_flow(write_job(["A note."]), output=tmp_path / "retried").ok
    [retried] = configured.task_runs(configured.flow_run("retried"), 1)
    assert (retried.run_count, retried.state.is_completed()) == (2, True)
    assert PRIVATE.encode() not in configured.stored_bytes()


@pytest.fixture
def new_children():
    """Lists the child processes that were started since the test began."""
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before


def test_a_finished_run_starts_no_server_and_leaves_no_process(write_job, tmp_path, monkeypatch, new_children):
    job = write_job(["A note."])
    run_job(job, tmp_path / "out")
    monkeypatch.setattr(TemporaryServer, "in_use", lambda _: pytest.fail("started a server"))
    assert batch_flow(job, output=tmp_path / "out").already_finished
    assert not new_children()


def test_a_wrong_model_leaves_no_process(write_job, tmp_path, monkeypatch, new_children):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with pytest.raises(JobError, match="there is no folder"):
        batch_flow(write_job(["A note."]), output=tmp_path / "out", model="./missing")
    assert not new_children() and not list(scratch.glob("prefixflow-*"))


def test_the_temporary_server_listens_once_in_use_and_holds_a_whole_run(write_job, tmp_path, wait_for, new_children):
    with closing(TemporaryServer()) as server:
        server.warm_up()
        [process] = new_children()
        wait_for(lambda: Path(process.cwd(), "prefect.db").exists())
        assert not process.net_connections()
        with server.in_use(), get_client(sync_client=True) as client:
            assert batch_flow(write_job(["A note."]), output=tmp_path / "out").ok
            assert [run.state.is_completed() for run in client.read_flow_runs()] == [True]
            assert {artifact.type for artifact in client.read_artifacts()} == {"progress", "markdown"}
            wait_for(lambda: any(run.state.is_completed() for run in client.read_task_runs()), 60)


def test_a_server_that_dies_while_it_warms_up_is_named(wait_for, new_children):
    with closing(TemporaryServer()) as server:
        server.warm_up()
        [process] = new_children()
        process.kill()
        wait_for(lambda: process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1)
        with pytest.raises(RunError, match="its process ended with status -9"), server.in_use():
            pass


def test_too_many_failed_rows_fail_the_flow(configured, write_job, tmp_path):
    with pytest.raises(FailedRowsError, match="1 of 2 rows failed") as failure:
        batch_flow(write_job(["A note.", None]), output=tmp_path / "failed-rows")
    assert failure.value.result.results["status"].to_list() == ["ok", "error"]
    assert configured.flow_run("failed-rows").state.is_failed()


def test_a_subflow_on_a_table_in_memory_sends_prefect_none_of_its_text(configured, tiny_model, tmp_path):
    job = Job(model=str(tiny_model), system=PRIVATE, tasks={"reply": {"prompt": "{{ text }}", "max_tokens": 2}})
    table = pl.DataFrame({"text": [PRIVATE, None]})

    @flow(flow_run_name="team")
    def team() -> int:
        named = batch_flow.with_options(flow_run_name="in-memory")
        return named(job, input=table, output=tmp_path / "out", max_failed=1).results.height

    assert team() == 2
    assert configured.flow_run("in-memory").parent_task_run_id is not None
    assert configured.flow_run("in-memory").state.is_completed()
    assert PRIVATE.encode() not in configured.stored_bytes()


def test_an_error_that_quotes_a_row_reaches_the_user_and_not_prefect(
    configured, write_job, tmp_path, monkeypatch, caplog
):
    def fail(*_):
        raise ValueError(PRIVATE)

    monkeypatch.setattr(Run, "answer", fail)
    job = write_job(["A note."])
    with pytest.raises(ValueError, match=PRIVATE):
        batch_flow(job, output=tmp_path / "direct")
    with pytest.raises(RunError, match="ValueError"):
        flow(lambda: batch_flow(job, output=tmp_path / "nested"), name="team")()

    assert PRIVATE in caplog.text
    for name in ("direct", "nested"):
        flow_run = configured.flow_run(name)
        assert flow_run.state.is_failed() and configured.task_runs(flow_run, 1)[0].state.is_failed()
    stored = configured.stored_bytes()
    assert b"ValueError" in stored and PRIVATE.encode() not in stored


def test_a_wrong_job_is_a_failed_run_on_the_users_server(configured, tmp_path):
    with pytest.raises(JobError, match=r"missing\.yaml"):
        batch_flow.with_options(flow_run_name="wrong")(tmp_path / "missing.yaml")
    assert configured.flow_run("wrong").state.is_failed()


def test_a_wrong_job_starts_no_server(write_job, tmp_path, monkeypatch):
    job = write_job(["A note."])
    job.write_text(job.read_text().replace("What is it about?", "{{ no_such_column }}"))
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("started a process"))
    with pytest.raises(JobError, match="no_such_column"):
        batch_flow(job, output=tmp_path / "out")


def test_a_server_that_is_down_is_named(write_job, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/api"
        with temporary_settings({"api.url": url}), pytest.raises(RunError, match=url):
            batch_flow(write_job(["A note."]), output=tmp_path / "out")


@pytest.fixture(scope="module")
def triage():
    return runpy.run_path(str(Path(__file__).parents[2] / "sample_jobs" / "own_flow" / "flow.py"))["triage"]


@pytest.fixture
def arguments(tmp_path):
    def write(*texts, column="text"):
        rows = [{"ticket": f"T-{n}", column: text, "known_topic": "app problem"} for n, text in enumerate(texts)]
        pl.DataFrame(rows).write_ndjson(tmp_path / "tickets.jsonl")
        return tmp_path / "tickets.jsonl", tmp_path / "out", str(save_model(tmp_path / "model", window=4096))

    return write


def test_the_sample_labels_its_table_on_the_parents_server(configured, triage, arguments, tmp_path, monkeypatch):
    given = arguments(f"About the {PRIVATE}.", "It is late.")
    monkeypatch.setattr(TemporaryServer, "warm_up", lambda _: pytest.fail("started a server"))
    counts = triage.with_options(flow_run_name="triage")(*given)

    queued = pl.read_csv(tmp_path / "out" / "queues" / "*.csv")
    assert sorted(queued["ticket"]) == ["T-0", "T-1"] and sum(counts.values()) == 2
    parent = configured.flow_run("triage")
    subflow = configured.flow_run(str(parent.id))
    assert parent.state.is_completed() and subflow.state.is_completed()
    assert subflow.parent_task_run_id in [run.id for run in configured.task_runs(parent, 3)]
    assert PRIVATE.encode() not in configured.stored_bytes()


@pytest.mark.parametrize(("column", "error"), [("text", FailedRowsError), ("body", JobError)])
def test_a_failure_fails_the_parent_before_its_last_task(configured, triage, arguments, tmp_path, column, error):
    with pytest.raises(error):
        triage.with_options(flow_run_name=column)(*arguments(PRIVATE, None, column=column))
    assert configured.flow_run(column).state.is_failed() and not (tmp_path / "out" / "queues").exists()
    assert PRIVATE.encode() not in configured.stored_bytes()


def test_a_parent_that_is_retried_gets_the_results_again(configured, write_job, tmp_path):
    job, seen = Job.from_file(write_job([PRIVATE])), []

    @flow(retries=1)
    def flaky() -> None:
        seen.append(batch_flow(job, output=tmp_path / "out"))
        assert len(seen) == 2

    flaky()
    assert [(result.results.height, result.already_finished) for result in seen] == [(1, False), (1, True)]


def test_the_input_may_be_a_submitted_task(configured, write_job, tmp_path):
    job, load = write_job([]), task(lambda: pl.DataFrame({"text": [PRIVATE] * 3}), name="load")
    result = flow(lambda: batch_flow(job, input=load.submit(), output=tmp_path / "out"), name="team")()
    assert result.results.height == 3
    assert PRIVATE.encode() not in configured.stored_bytes()
