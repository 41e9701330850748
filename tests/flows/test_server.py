"""Whole processes: the temporary server, the user's profile, and signals."""

import os
import pty
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

COMMAND = (sys.executable, "-m", "prefixflow.cli", "run")


@pytest.fixture
def home(tmp_path) -> Path:
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def scratch(tmp_path) -> Path:
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.fixture
def start(tmp_path, home, scratch):
    """Start a process as a user would, with nothing that turns Prefect's telemetry off for it."""
    started = []

    def start(*command: object, stdout: int = subprocess.DEVNULL, **variables: str) -> subprocess.Popen[str]:
        environment = {name: os.environ[name] for name in ("PATH", "CUDA_VISIBLE_DEVICES", "TORCH_HOME")}
        environment |= {"PREFECT_HOME": str(home), "TMPDIR": str(scratch), "OMP_NUM_THREADS": "1"} | variables
        process = subprocess.Popen(
            [*map(str, command)],
            cwd=tmp_path,
            env=environment,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_two_first_runs_at_once_finish_and_touch_nothing_of_the_users(start, write_job, tmp_path, home, scratch):
    job = write_job(["One note.", "Another note."])
    database = home / "prefect.db"
    database.write_text("the user's own")
    script = f"from prefixflow.flows import batch_flow; assert batch_flow({str(job)!r}, output='second').ok"
    terminal, terminal_end = pty.openpty()  # Prefect reports usage only from a terminal.
    with socket.create_server(("127.0.0.1", 0)) as proxy, os.fdopen(terminal), os.fdopen(terminal_end):
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        variables = {
            "http_proxy": address,
            "https_proxy": address,
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{database}",
        }
        runs = [
            start(*COMMAND, job, "-o", "first", stdout=terminal_end, **variables),
            start(sys.executable, "-c", script, stdout=terminal_end, **variables),
        ]
        for run in runs:
            _, errors = run.communicate(timeout=400)
            assert run.returncode == 0 and "Traceback" not in errors and "locked" not in errors, errors
            assert "leaked" not in errors, errors

        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):  # No request was sent towards the network.
            proxy.accept()
    assert (tmp_path / "first" / "summary.json").exists() and (tmp_path / "second" / "summary.json").exists()
    assert list(home.glob("*.db*")) == [database] and database.read_text() == "the user's own"
    assert not list(scratch.glob("prefixflow-*"))


def test_ctrl_c_ends_the_run_and_its_temporary_server(start, write_job, tmp_path, scratch, wait_for):
    job = write_job([f"Note {number}." for number in range(2000)], max_tokens=32)
    run = start(*COMMAND, job, "-o", "out", "--shard-rows", 2)
    wait_for(lambda: run.poll() is not None or list(tmp_path.glob("out/work/*/answers-*")))
    children = psutil.Process(run.pid).children(recursive=True)
    listening = [link.laddr.ip for child in children for link in child.net_connections() if link.status == "LISTEN"]
    assert listening == ["127.0.0.1"]

    os.killpg(run.pid, signal.SIGINT)  # As a terminal does.
    _, errors = run.communicate(timeout=20)
    assert run.returncode == 130
    assert "to resume" in errors and "Traceback" not in errors
    assert not any(map(alive, children)) and not list(scratch.glob("prefixflow-*"))


def test_sigterm_fails_the_run_on_the_server_that_the_profile_names(start, server, write_job, tmp_path, home, wait_for):
    (home / "profiles.toml").write_text(f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{server.url}"\n')
    job = write_job([f"Note {number}." for number in range(2000)], max_tokens=32)
    run = start(*COMMAND, job, "-o", "terminated", "--shard-rows", 2)
    wait_for(lambda: run.poll() is not None or list(tmp_path.glob("terminated/work/*/answers-*")))
    assert not psutil.Process(run.pid).children()

    run.terminate()
    _, errors = run.communicate(timeout=20)
    assert run.returncode == 143
    assert "to resume" in errors and "Traceback" not in errors
    assert "Answering" in errors and "Loading weights" not in errors  # A log file gets no library's progress bar.
    assert server.flow_run("terminated").state.is_failed()


@pytest.mark.parametrize("listens", [False, True])
def test_the_temporary_server_does_not_outlive_a_killed_run(start, scratch, wait_for, listens):
    script = "import signal; from prefixflow.flows.server import *; (server := TemporaryServer()).warm_up(); "
    run = start(sys.executable, "-c", script + "(used := server.in_use()).__enter__(); " * listens + "signal.pause()")
    [child] = wait_for(psutil.Process(run.pid).children)
    wait_for(lambda: not listens or child.net_connections())
    run.kill()
    wait_for(lambda: not alive(child), 20)
    assert not list(scratch.glob("prefixflow-*"))
