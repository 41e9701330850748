"""Other systems, a silent hub or store, and an early Ctrl-C."""

import builtins
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest
from huggingface_hub import constants

from prefixflow.cli import main
from prefixflow.engine.measure.machine import describe_hardware
from prefixflow.pipeline import Job, JobError, plan_job, run_job

ROWS = {"prompt": ["Hi"]}


@pytest.fixture
def listener():
    """A port on which connections are made, and never answered."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def test_a_downloaded_model_runs_after_one_question_to_a_silent_hub(tiny_model, listener, tmp_path, monkeypatch):
    commit, stored = "a" * 40, tmp_path / "hub" / "models--owner--name"
    shutil.copytree(tiny_model, stored / "snapshots" / commit)
    (stored / "refs").mkdir()
    (stored / "refs" / "main").write_text(commit)
    hub = f"http://127.0.0.1:{listener.getsockname()[1]}"
    template = hub + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": hub, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(stored.parent)}
    for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("prefixflow.pipeline.backends.engine.hub._PATIENCE_SECONDS", 0.2)
    result = run_job(Job(model="owner/name", input=ROWS, max_tokens=2), tmp_path / "out", kv_memory="1MB")
    assert result.ok and (result.summary["revision"], result.summary["model_options"]) == (commit, {})
    listener.setblocking(False)
    listener.accept()[0].close()
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_a_bucket_that_keeps_failing_is_an_error_and_not_a_long_wait(tiny_model, monkeypatch):
    monkeypatch.setattr("prefixflow.pipeline.urls._GCS_RETRY_SECONDS", 1)
    with socket.socket() as unheard, pytest.raises(JobError, match="cannot read gs://bucket/rows"):
        unheard.bind(("127.0.0.1", 0))
        query = f"scheme=http&endpoint_override=127.0.0.1:{unheard.getsockname()[1]}"
        plan_job(Job(model=tiny_model, input=f"gs://anonymous:@bucket/rows.csv?{query}"))


def test_ctrl_c_during_the_first_imports_is_an_exit_status(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with pytest.raises(SystemExit) as ended, monkeypatch.context() as patch:
        patch.setattr(builtins, "__import__", interrupted)
        main()
    assert ended.value.code == 130


def test_a_run_needs_nothing_that_only_linux_has(tiny_model, prefixflow, tmp_path, monkeypatch):
    for name in ("sysconf", "sched_getaffinity", "fork", "killpg", "getuid"):
        monkeypatch.delattr(os, name)
    for name in ("SIGKILL", "SIGHUP", "SIGALRM", "SIGUSR1"):
        monkeypatch.delattr(signal, name)
    monkeypatch.setattr("prefixflow.engine.memory._MEMINFO", Path("/absent"))
    (table := tmp_path / "rows.jsonl").write_text('{"prompt": "Hi"}')
    options = ("--model", tiny_model, "--max-tokens", 2, "--no-prefect", "-o", tmp_path / "out")
    assert prefixflow("run", table, *options).status == 0 and "GiB" in describe_hardware()
