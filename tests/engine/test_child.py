import logging
import operator
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pytest

from prefixflow.engine.child import Child, ChildDied


def run(code):
    return partial(exec, code, {})


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def ends_soon(pid):
    deadline = time.monotonic() + 20
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    return not is_running(pid)


def test_calls_return_or_raise_and_the_child_goes_on(capfd, caplog):
    with Child(environment={"COLOR": "teal"}) as child:
        assert child.call(os.getpid) == child.pid
        with pytest.raises(ZeroDivisionError) as raised:
            child.call(partial(operator.truediv, 1, 0))
        assert "Traceback" in raised.value.__notes__[0]
        with pytest.raises(RuntimeError, match="Local: odd"):
            child.call(run("class Local(Exception): pass\nraise Local('odd')"))
        with pytest.raises(TypeError, match="pickle"):
            child.call(threading.Lock)
        with pytest.raises(EOFError):
            child.call(input)
        child.call(partial(print, "printed"))
        child.call(partial(logging.Logger.warning, logging.getLogger("prefixflow.engine"), "%d left", 3))
        assert child.call(partial(os.getenv, "COLOR")) == "teal"
    assert caplog.record_tuples == [("prefixflow.engine", logging.WARNING, "3 left")]
    assert capfd.readouterr() == ("", "printed\n")
    with pytest.raises(ChildDied):
        child.call(os.getpid)


def test_large_messages_cross_while_nobody_receives():
    with Child() as child:
        for byte in b"abc":
            child.send(partial(bytes.upper, bytes([byte]) * 5_000_000))
        assert [child.receive(60) for _ in range(3)] == [bytes([byte]) * 5_000_000 for byte in b"ABC"]


def test_a_wait_can_time_out():
    with Child() as child, pytest.raises(TimeoutError):
        child.call(partial(time.sleep, 600), timeout=0.05)


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (partial(os._exit, 7), "exit status 7"),
        (partial(sys.exit, 8), "exit status 8"),
        (partial(signal.raise_signal, signal.SIGTERM), "killed by SIGTERM$"),
        (partial(signal.raise_signal, signal.SIGKILL), "killed by SIGKILL.*out of memory"),
    ],
)
def test_a_death_says_its_cause(end, cause):
    with Child() as child:
        for _ in range(2):
            with pytest.raises(ChildDied, match=cause):
                child.call(end, timeout=60)


def test_it_imports_from_the_parents_path_and_not_the_working_folder(tmp_path, monkeypatch):
    (library := tmp_path / "library").mkdir()
    (library / "own_module.py").write_text("")
    (library / "sitecustomize.py").write_text("print('a greeting from the site', end='')")
    (tmp_path / "stray.py").write_text("")
    (tmp_path / "pickle.py").write_text("raise SystemExit(9)")
    monkeypatch.setattr(sys, "path", [str(library), *(entry for entry in sys.path if entry not in ("", "."))])
    monkeypatch.chdir(tmp_path)
    with Child(environment={"PYTHONPATH": str(library)}) as child:
        child.call(run("import own_module"))
        with pytest.raises(ModuleNotFoundError):
            child.call(run("import stray"))


UNGUARDED_SCRIPT = """
import ctypes, os, signal, sys, threading, time
from functools import partial
from prefixflow.engine.child import Child

children = []
def start():
    children.append(Child())
    children[0].call(os.getpid)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it as ignored.
thread = threading.Thread(target=start)
thread.start()
thread.join()
time.sleep(0.1)
child, = children
child.call(os.getpid)
child.send(partial(exec, f"import ctypes, os; print(os.getpid()); ctypes.{sys.argv[1]}(None).sleep(600)"))
try:
    child.receive()
except KeyboardInterrupt:
    pass
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("library", "ending"), [("PyDLL", signal.SIGKILL), ("CDLL", signal.SIGTERM), ("PyDLL", signal.SIGINT)]
)
def test_it_outlives_the_thread_that_started_it_but_never_the_process(tmp_path, library, ending):
    """`PyDLL` holds the interpreter's lock during a call."""
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, script, library]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as parent:
        pid = int(parent.stderr.readline())
        time.sleep(0.1)
        assert is_running(pid)
        os.killpg(parent.pid, ending)
        assert ends_soon(pid)
        assert parent.stderr.read() == ""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_its_own_children_end_with_it():
    with Child() as child:
        grandchild = child.call(partial(os.spawnlp, os.P_NOWAIT, "sleep", "sleep", "600"))
        assert is_running(grandchild)
    assert not is_running(child.pid)
    assert ends_soon(grandchild)
