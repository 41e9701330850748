import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import temporary_settings


def wait_for(found: Callable[[], object], seconds: float = 180):
    deadline = time.monotonic() + seconds
    while not (value := found()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return value


@dataclass
class Server:
    url: str
    home: Path
    client: SyncPrefectClient
    running: ExitStack

    def start(self) -> None:
        self.running.enter_context(server_process(self.url, self.home))

    def kill(self) -> None:
        self.running.close()

    def flow_run(self, name: str) -> FlowRun:
        """The latest flow run with this name."""
        return max((run for run in self.client.read_flow_runs() if run.name == name), key=lambda run: run.created)

    def task_runs(self, flow_run: FlowRun, count: int) -> list:
        """The server records task runs in the background, so this waits until `count` have ended."""

        def ended():
            runs = [run for run in self.client.read_task_runs() if run.flow_run_id == flow_run.id]
            return runs if sum(run.state.is_final() for run in runs if run.state) >= count else None

        return wait_for(ended, 60)

    def stored_bytes(self) -> bytes:
        APILogWorker.drain_all()
        EventsWorker.drain_all()
        return b"".join(path.read_bytes() for path in self.home.rglob("*") if path.is_file())


@pytest.fixture(name="wait_for")
def wait_for_fixture():
    return wait_for


@contextmanager
def server_process(url: str, home: Path) -> Iterator[None]:
    command = [sys.executable, "-m", "prefect", "server", "start", "--no-ui", "--analytics-off"]
    command += ["--host", "127.0.0.1", "--port", str(urlsplit(url).port)]
    environment = os.environ | {"PREFECT_HOME": str(home), "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false"}
    with (
        (home / "server.log").open("a") as log,
        subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            with SyncPrefectClient(url) as client:
                wait_for(lambda: process.poll() is not None or client.api_healthcheck() is None)
            assert process.poll() is None, (home / "server.log").read_text()
            yield
        finally:
            process.kill()


@pytest.fixture(scope="session")
def server(tmp_path_factory) -> Iterator[Server]:
    """A team's own server, started with Prefect's own command."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"http://127.0.0.1:{probe.getsockname()[1]}/api"
    with ExitStack() as running, SyncPrefectClient(url) as client:
        server = Server(url, tmp_path_factory.mktemp("prefect-server"), client, running)
        server.start()
        yield server
        APILogWorker.drain_all()
        EventsWorker.drain_all()


@pytest.fixture
def configured(server) -> Iterator[Server]:
    """The server, named in this process's Prefect settings."""
    with temporary_settings({"api.url": server.url}):
        yield server


@pytest.fixture
def write_job(tmp_path, tiny_model) -> Callable[..., Path]:
    def write(documents: list[str | None], max_tokens: int = 2) -> Path:
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
        tasks = {"gist": {"prompt": "What is it about?", "max_tokens": max_tokens}}
        job = {"model": str(tiny_model), "input": "rows.jsonl", "document": "text", "tasks": tasks}
        path = tmp_path / "job.yaml"
        path.write_text(json.dumps(job))
        return path

    return write
