"""Ray nodes as processes of their own, on loopback, and a watch on what Python does inside them."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

_WATCH = """
import hashlib, os, sys

def note(name, line):
    with open(os.path.join(os.path.dirname(__file__), name), "a") as file:
        print(line, file=file)

def watch(event, arguments):
    if event == "os.putenv" and arguments[0] == b"HF_TOKEN":
        note("tokens", hashlib.sha256(arguments[1]).hexdigest())
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in (None, "localhost", "127.0.0.1", "::1", os.uname().nodename):
            note("outside", host)
            raise OSError("only loopback may be reached")

sys.addaudithook(watch)
"""

# Ray lets a node join only with its switch for clusters on, and then trades loopback for the machine's outward address.
_RAY_START_ON_LOOPBACK = """
import os
from ray.scripts import scripts

scripts.services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
scripts.main()
"""


def watch_python(folder, monkeypatch):
    """Each new Python notes in `tokens` the digest of an `HF_TOKEN` that it sets, and in `outside` a refused host."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(_WATCH)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return folder


def hosts_of(processes):
    pids = {process.pid for process in processes}
    sockets = [found for found in psutil.net_connections("tcp") if found.pid in pids]
    return {found.laddr.ip for found in sockets} | {found.raddr.ip for found in sockets if found.raddr}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Node:
    def __init__(self, folder, process):
        self.folder, self._process = folder, process

    def wait_until_started(self):
        said = []
        for line in self._process.stdout:
            said.append(line)
            if "Ray runtime started" in line:
                return
        raise AssertionError("".join(said))

    def processes(self):
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def kill(self):
        if self._process.poll() is None:
            for process in self.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()


@contextmanager
def ray_start(*options):
    """A node with one CPU, and its own home, working folder and temporary folder."""
    with TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:  # Short, for its sockets.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks the clouds' metadata addresses.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # `ray start` would report that it does not report.
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
            "PYTHONUNBUFFERED": "1",
        }
        command = [
            *(sys.executable, "-c", _RAY_START_ON_LOOPBACK, "start", "--block", "--disable-usage-stats"),
            *("--node-ip-address=127.0.0.1", "--num-cpus=1", "--num-gpus=0", "--object-store-memory=100000000"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *(f"--temp-dir={folder}", *options),
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:
            node = Node(Path(folder), process)
            try:
                node.wait_until_started()
                yield node
            finally:
                node.kill()
