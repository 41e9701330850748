"""The Ray cluster that a run's workers live on, and each worker's share of it."""

import logging
import os
import site
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from huggingface_hub import constants as hub

from prefixflow.pipeline.errors import JobError, RunError

logger = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 1 << 30
"""Only shards on their way to a worker pass through it. Ray's default is a third of the memory."""
_CONNECT_SECONDS = 10
_NO_UPLOAD = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
"""Under `uv run`, Ray would copy the working folder, data included, and build an environment for each worker."""
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""On Linux too. Without it, Ray puts the machine's outward address in the place of a loopback one."""


def is_local(address: str | None) -> bool:
    return address in (None, "local")


@contextmanager
def driver_environment(address: str | None) -> Iterator[dict[str, str]]:
    """The variables for a process that is to `connect`. Ray reads some of them once, as it is imported.

    A Ray of our own listens on loopback only, and tells nobody about itself. Even with usage statistics off, Ray asks
    the clouds' metadata addresses where it is running, unless the home folder has a cluster's configuration. So it
    gets a home of its own, with an empty one.
    """
    if address == "auto":
        yield _NO_UPLOAD
    elif address and not is_local(address):
        yield _NO_UPLOAD | (_LOOPBACK if _reachable_host(address) in ("localhost", "127.0.0.1", "::1") else {})
    else:
        with TemporaryDirectory(prefix="prefixflow-ray-") as home:
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            folders = {"HOME": home, "PYTHONUSERBASE": site.getuserbase(), "HF_HOME": hub.HF_HOME}
            yield _NO_UPLOAD | _LOOPBACK | folders | {"RAY_USAGE_STATS_ENABLED": "0"}


def connect(address: str | None) -> None:
    """Join the cluster at `address`, or start one. Only for a process that began in `driver_environment`."""
    own = {"address": "local", "include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
    where: dict[str, Any] = own if is_local(address) else {"address": address}
    try:
        ray.init(**where, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # A missing cluster, another version and a refused token each raise their own kind.
        raise RunError(f"cannot {'start' if is_local(address) else 'join'} Ray: {error}") from None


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


def share_of_node(cpus: float) -> tuple[float, int]:
    """In a worker with so many of Ray's CPUs: its fraction of the node, and its threads.

    Ray counts a container's quota of cores, where `os.cpu_count` sees the host's. It may miss a pinned set of cores.
    """
    here = ray.get_runtime_context().get_node_id()
    counted = next(node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == here)
    usable = min(counted, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else counted
    return cpus / counted, max(1, int(cpus * usable / counted))


def _reachable_host(address: str) -> str:
    """Ray itself would keep trying for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdecimal()):
        raise JobError(f"--ray-address: expected auto, local or HOST:PORT, not {address!r}")
    try:
        socket.create_connection((host := host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise RunError(f"cannot reach Ray at {address}: {error}") from None
    return host
