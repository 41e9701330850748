"""A run that starts a Ray of its own, or joins a head and a second node."""

import hashlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from prefixflow.pipeline import RunError
from prefixflow.pipeline.store.rounds import Round
from tests.pipeline.backends.engine.nodes import LOOPBACK, free_port, hosts_of, ray_start, watch_python

UNDER_UV = """
import sys
import psutil
import ray  # Before the run can set anything for it.
from prefixflow.pipeline import Job, run_job
from prefixflow.pipeline.store.rounds import Round
from tests.pipeline.backends.engine.nodes import LOOPBACK, hosts_of

store, started = Round.store, set()

def look_and_store(*arguments):
    started.update(psutil.Process().children(recursive=True))
    assert set() < hosts_of(started) <= LOOPBACK
    store(*arguments)

Round.store = look_and_store
job = Job(model=sys.argv[1], input="rows.csv", tasks={"gist": "Part {{ number }}?"}, max_tokens=2)
assert run_job(job, "out", workers=2, kv_memory="4MB").summary["workers"] == 2
assert started and not psutil.wait_procs(started, 30)[1]
"""


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """With none of the settings for Ray that the other tests have."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    return watch_python(tmp_path / "watched", monkeypatch)


@pytest.fixture
def short_folder():
    """Ray's sockets need a short path."""
    with TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def assert_only_workers_have(token, watched, *folders):
    assert (watched / "tokens").read_text().split() == [hashlib.sha256(token.encode()).hexdigest()] * 2
    for folder in folders:
        files = [path for path in folder.rglob("*") if path.is_file()]
        assert files and not [path for path in files if token.encode() in path.read_bytes()]


def test_address_that_nobody_answers_is_named(make_job, run):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(RunError, match=f"cannot reach Ray at {address}"):
            run(make_job({"number": [1]}, tasks={"gist": "Part {{ number }}?"}), ray_address=address)


def test_run_on_a_cluster_outlives_a_node(make_job, run, watched, tmp_path, monkeypatch, caplog, capfd):
    job = make_job({"number": list(range(600))}, tasks={"gist": "{{ number }} is what?"})
    expected, store, port, token = run(job).results["gist"], Round.store, free_port(), f"hf_{secrets.token_hex()}"
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    monkeypatch.setattr("prefixflow.pipeline.backends.engine.dispatcher.LOOKAHEAD", 8)
    as_head = "--head", f"--port={port}", "--include-dashboard=false"
    hosts = set()

    def store_and_kill(*arguments):
        store(*arguments)
        if not hosts:
            hosts.update(hosts_of(psutil.Process().children(recursive=True)))
            second.kill()

    with ray_start(*as_head) as head, ray_start(f"--address=127.0.0.1:{port}") as second:
        monkeypatch.setattr(Round, "store", store_and_kill)
        results = run(job, tmp_path / "out", workers=2, ray_address=f"127.0.0.1:{port}", shard_rows=25).results
        assert_only_workers_have(token, watched, head.folder, second.folder, tmp_path / "out")
    assert "lost its machine" in caplog.text and token not in caplog.text + "".join(capfd.readouterr())
    assert results["gist"].equals(expected) and results["row"].to_list() == list(range(600))
    assert hosts and hosts <= LOOPBACK and not (watched / "outside").exists()


def test_own_ray_under_uv_is_private_and_copies_nothing(tiny_model, watched, tmp_path, monkeypatch, short_folder):
    """The token is the one that `hf auth login` stores in the home folder."""
    token, stored, work = f"hf_{secrets.token_hex()}", tmp_path / "home/.cache/huggingface/token", tmp_path / "work"
    stored.parent.mkdir(parents=True)
    stored.write_text(token)
    work.mkdir()
    (work / "rows.csv").write_text("number\n1\n2\n")
    (work / "main.py").write_text(UNDER_UV)
    for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("RAY_TMPDIR", str(short_folder))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[4]), prepend=os.pathsep)
    uv = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    command = [uv, "run", "--offline", "--no-project", "--python", sys.executable, "main.py", tiny_model]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and token not in done.stdout + done.stderr, done.stderr
    assert not list(short_folder.rglob("rows.csv")) and not (watched / "outside").exists()
    assert_only_workers_have(token, watched, short_folder, work)
