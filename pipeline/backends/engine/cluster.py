"""The Ray cluster that a run's workers live on, and each worker's share of it."""

import logging
import os
import secrets
import signal
import site
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants

from prefixflow.pipeline.errors import JobError, RunError

logger = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 1 << 30
"""Only shards on their way to a worker pass through it. Ray's default is a third of the memory."""
_CONNECT_SECONDS = 10
_TOKEN = secrets.token_hex(32)
"""Ray remembers the first token that a process reads, so every Ray that the process starts must have the same."""


@contextmanager
def connected(address: str | None) -> Iterator[dict[str, str]]:
    """Join the cluster at `address`, or start one. Gives the environment variables that a worker must set."""
    if ray.is_initialized():
        yield {}
        return
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        environment = {}
        if address in (None, "local"):
            environment = {"HOME": str(Path.home())}
            with _private(Path(stack.enter_context(TemporaryDirectory(prefix="prefixflow-ray-")))):
                _init("local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES)
        else:
            _check_reachable(address or "")
            _init(address)
        yield environment


def share_of(workers: int, device: str) -> dict[str, float]:
    """The resources for each worker. Raises `JobError` if the cluster is too small, since Ray would wait for more."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus, cores = int(sum(node.get("GPU", 0) for node in nodes)), [int(node.get("CPU", 0)) for node in nodes]
    if device != "cpu":
        if workers > gpus:
            raise JobError(f"--workers {workers} needs {workers} GPUs, but Ray has {gpus}")
        return {"num_gpus": 1, "num_cpus": 0}
    if gpus:
        logger.warning("The workers run on CPUs. For Ray's %d GPUs, pass --device cuda.", gpus)
    if not any(cores):
        raise JobError("the Ray cluster has no CPUs for workers")
    whole = (share for share in range(max(cores), 0, -1) if sum(own // share for own in cores) >= workers)
    return {"num_cpus": next(whole, 0.999 / -(-workers // sum(cores)))}


@contextmanager
def _private(home: Path) -> Iterator[None]:
    """A Ray started in here listens on loopback only, and tells nobody about itself.

    Even with usage statistics off, Ray asks the clouds' metadata addresses where it is running, unless the home folder
    has a cluster's configuration. So it gets a home of its own, with an empty one.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    token = home / ".ray" / "auth_token"
    token.parent.mkdir(mode=0o700)
    token.touch(mode=0o600)
    token.write_text(_TOKEN)
    environment = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    }
    with patch.dict(os.environ, environment), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address == "auto":
        return
    if not (host and port.isdecimal()):
        raise JobError(f"--ray-address: expected auto, local or HOST:PORT, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise RunError(f"cannot reach Ray at {address}: {error}") from None


def _init(address: str | None, **settings: Any) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **settings)
    except Exception as error:  # A missing cluster, another version and a refused token each raise their own kind.
        raise RunError(f"cannot {'start' if address == 'local' else 'join'} Ray: {error}") from None
    finally:
        # Ray's own handler would exit without unwinding the run.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
