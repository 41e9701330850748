"""Which Prefect server a run talks to, and the temporary one for users who have none.

Prefect's `SubprocessASGIServer` is not used because it outlives a killed parent, gets the terminal's Ctrl-C before the
flow has reported its last state, and replays every migration at each start.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from prefect.context import FlowRunContext, TaskRunContext
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import get_current_settings, temporary_settings

from prefixflow.pipeline import RunError

HOST = "127.0.0.1"
# A start takes a few seconds of CPU time, but it competes with loading the model and with other runs.
START_SECONDS = 300
DRAIN_SECONDS = 3


def inside_prefect() -> bool:
    return bool(FlowRunContext.get() or TaskRunContext.get())


def has_server() -> bool:
    """Whether the user's settings name a server, or an enclosing flow or task already has one."""
    return bool(get_current_settings().api.url) or inside_prefect()


class TemporaryServer:
    """A private loopback server. Most of its start can run in the background before it is known to be needed."""

    def __init__(self) -> None:
        self._credentials = f"prefixflow:{secrets.token_hex(16)}"
        self._resources = ExitStack()

    def warm_up(self) -> None:
        """Start the process, which imports Prefect and opens no port."""
        folder = tempfile.TemporaryDirectory(prefix="prefixflow-prefect-", ignore_cleanup_errors=True)
        self._log = Path(self._resources.enter_context(folder), "server.log")
        self._process = self._resources.enter_context(_server_process(self._log, self._credentials))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Have the warmed-up process listen, wait until it answers, and point Prefect at it."""
        url = f"http://{HOST}:{_port_once_ready(self._process, self._log)}/api"
        with _no_proxy(), temporary_settings({"api.url": url, "api.auth_string": self._credentials}):
            try:
                yield
            finally:
                _drain_background_senders()

    def close(self) -> None:
        self._resources.close()


@contextmanager
def _server_process(log: Path, credentials: str) -> Iterator[subprocess.Popen[bytes]]:
    folder = str(log.parent)
    # None of the user's Prefect settings apply, from the environment, the profile or the working folder:
    # any of them could name the user's own database.
    environment = {name: value for name, value in os.environ.items() if not name.upper().startswith("PREFECT_")} | {
        "PREFECT_HOME": folder,
        "PREFECT_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",  # It would import every installed Prefect integration.
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_API_AUTH_STRING": credentials,
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_UI_ENABLED": "false",
    }
    with (
        log.open("wb") as errors,
        subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("server_process.py")), folder],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            # Ctrl-C must not reach the server: the flow still has its last state to report.
            start_new_session=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
            process.wait()


def _port_once_ready(process: subprocess.Popen[bytes], log: Path) -> int:
    assert process.stdin is not None and process.stdout is not None
    with suppress(OSError, HTTPException, ValueError):
        os.write(process.stdin.fileno(), b"\n")
        port = int(process.stdout.readline())
        # The port is already listening, so this one request waits until the server answers or dies.
        with closing(HTTPConnection(HOST, port, timeout=START_SECONDS)) as connection:
            connection.request("GET", "/api/health")
            if connection.getresponse().status == HTTPStatus.OK:
                return port
    silence = "no answer" if process.poll() is None else f"its process ended with status {process.returncode}"
    cause = log.read_text(errors="replace").strip().rpartition("\n")[2] or silence
    raise RunError(
        f"Prefect's temporary server did not start ({cause}). "
        "Set PREFECT_API_URL to use a server of your own, or pass --no-prefect."
    )


@contextmanager
def _no_proxy() -> Iterator[None]:
    """Prefect's client would otherwise send even loopback requests to the environment's HTTP proxy."""
    before = os.environ.get("no_proxy")  # The lower-case name is the one that wins.
    exempt = os.environ.get("NO_PROXY") if before is None else before
    os.environ["no_proxy"] = f"{exempt},{HOST}" if exempt else HOST
    try:
        yield
    finally:
        if before is None:
            del os.environ["no_proxy"]
        else:
            os.environ["no_proxy"] = before


def _drain_background_senders() -> None:
    """Stop Prefect's log and event senders, which would retry a stopped server when Python exits."""
    # In a thread because under a running event loop, as in a notebook, `drain_all` returns without waiting.
    with ThreadPoolExecutor() as threads:
        for sender in (APILogWorker, EventsWorker):
            threads.submit(sender.drain_all, DRAIN_SECONDS)
