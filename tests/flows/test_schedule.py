import datetime
import json
import os
import signal
import subprocess
import sys
import uuid

import polars as pl
import psutil
import pytest
from prefect.client.schemas import FlowRun
from prefect.states import Scheduled

from prefixflow.flows.schedule import day_and_folder, deployment_of, scheduled_run
from prefixflow.pipeline import JobError

PRIVATE = "zanzibar-merger"
START = datetime.datetime(2026, 1, 30, 20, 30, tzinfo=datetime.UTC)  # The 31st in Tokyo.


@pytest.mark.parametrize(
    ("output", "once_a_day", "by_cron", "folder"),
    [
        ("runs", True, True, "runs/2026-01-31"),
        ("out/{{ date }}/tickets", True, True, "out/2026-01-31/tickets"),
        ("s3://b/{{ date.year }}?region=x", True, True, "s3://b/2026/2026-01-31"),
        ("s3://b/{{ date }}", False, True, "s3://b/2026-01-31T053000-000000ff"),
        ("runs", True, False, "runs/2026-01-31T053000-000000ff"),
    ],
)
def test_a_run_gets_the_day_of_its_start_and_a_folder_of_its_own(output, once_a_day, by_cron, folder):
    run = FlowRun(id=uuid.UUID(int=255), flow_id=uuid.uuid4(), expected_start_time=START, auto_scheduled=by_cron)
    day, found = day_and_folder(run, output, "Asia/Tokyo", once_a_day)
    assert (str(day), str(found)) == ("2026-01-31", folder)


@pytest.mark.parametrize(
    ("cron", "timezone", "options", "fault"),
    [
        ("nightly", "UTC", {}, "--cron: 'nightly'"),
        ("0 2 * * *", "Berlin", {}, "--timezone: 'Berlin'"),
        ("0 2 * * *", "UTC", {"output": "s3://id:key@bucket/runs"}, "put them in the environment"),
        ("0 2 * * *", "UTC", {"output": "runs/{{ day }}"}, "uses 'day'"),
        ("0 2 * * *", "UTC", {"input": "{{ date }}.jsonl", "model": "./absent"}, "there is no folder"),
    ],
)
def test_a_mistake_is_refused_before_serving(configured, write_job, cron, timezone, options, fault):
    with pytest.raises(JobError, match=fault):
        deployment_of(str(write_job(["A note."])), cron, timezone, None, options)


def test_without_a_server_the_message_says_how_to_start_one(write_job):
    with pytest.raises(JobError, match="prefect server start"):
        deployment_of(str(write_job(["A note."])), "0 2 * * *", "UTC", None, {})


def test_too_many_failed_rows_fail_a_scheduled_run(configured, write_job, tmp_path):
    job = str(write_job(["A note.", None]))
    state = scheduled_run(job, str(tmp_path / "out"), "UTC", False, {"kv_memory": "4MB"}, return_state=True)
    assert state.is_failed() and "1 of 2 rows failed" in state.message


def test_a_served_job_is_retried_outlives_a_server_restart_and_is_stopped(server, write_job, wait_for, tmp_path):
    client, log = server.client, tmp_path / "serve.log"
    command = [sys.executable, "-m", "prefixflow.cli", "schedule", write_job([]), "--name", "served", "-o", "out"]
    command += ["--cron", "0 2 29 2 *", "--timezone", "Asia/Tokyo", "--input", "{{ date }}.jsonl", "--kv-memory", "4MB"]
    command += ["--shard-rows", "2"]
    environment = os.environ | {"PREFECT_API_URL": server.url, "PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    # Prefect renews a lease every 225 seconds, and has no setting for that.
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("from prefect.concurrency import _leases; _leases._RENEWAL_FRACTION = 0.01")
    environment["PYTHONPATH"] = os.pathsep.join([str(site), *sys.path])

    def shards():
        return len(list(tmp_path.glob("later/*/work/*/answers-*")))

    def ended():
        assert serving.poll() is None, log.read_text()
        return (state := client.read_flow_run(run.id).state).is_final() and state

    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=file, stderr=file) as serving,
    ):
        try:
            wait_for(lambda: "Serving" in log.read_text() or serving.poll() is not None)
            deployment = client.read_deployment_by_name("prefixflow-schedule/served")
            assert deployment.global_concurrency_limit.limit == 1
            assert deployment.schedules[0].schedule.timezone == "Asia/Tokyo"
            run = client.create_flow_run_from_deployment(deployment.id, state=Scheduled(scheduled_time=START))
            assert wait_for(ended).is_failed()

            (tmp_path / "2026-01-31.jsonl").write_text(json.dumps({"text": PRIVATE}))
            client.set_flow_run_state(run.id, Scheduled(name="AwaitingRetry"), force=True)
            assert wait_for(ended).is_completed(), log.read_text()

            notes = (json.dumps({"text": f"Note {number}."}) + "\n" for number in range(4000))
            (tmp_path / "2026-01-31.jsonl").write_text("".join(notes))
            later = {"parameters": {"output": str(tmp_path / "later")}, "state": Scheduled(scheduled_time=START)}
            stopped = client.create_flow_run_from_deployment(deployment.id, **later)
            wait_for(lambda: client.read_flow_run(stopped.id).state.is_running() and shards())
            assert "Traceback" not in log.read_text()
            server.kill()  # Prefect logs the outage with tracebacks.
            server.start()
            wait_for(lambda: "Resuming the run" in log.read_text())
            before = shards()
            wait_for(lambda: shards() > before + 1)
            assert client.read_flow_run(stopped.id).state.is_running()
            [running] = psutil.Process(serving.pid).children()
            assert 2 ** int(running.environ()["PREFECT_CLIENT_MAX_RETRIES"]) > 24 * 3600  # It would wait for a day.

            serving.send_signal(signal.SIGTERM)
            assert serving.wait(60) == 143
            assert client.read_flow_run(stopped.id).state.is_failed()
            assert client.read_deployment(deployment.id).global_concurrency_limit.active_slots == 0
        finally:
            serving.kill()
    [folder] = (tmp_path / "out").iterdir()
    assert folder.name.startswith("2026-01-31T053000") and client.read_flow_run(run.id).name == folder.name
    assert pl.read_parquet(folder / "results.parquet")["status"].to_list() == ["ok"]
    assert "2026-01-31.jsonl does not exist" in log.read_text()
    assert "Traceback" not in log.read_text().partition("Resuming the run")[2]
    assert PRIVATE.encode() not in server.stored_bytes()
