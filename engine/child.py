"""A Python child process that serves calls over a pipe, so that a fault in native code ends the child alone.

It is a fresh interpreter which, unlike those of `multiprocessing`, never runs the user's script again.
"""

import ctypes
import io
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from logging.handlers import QueueHandler
from queue import Empty, SimpleQueue
from typing import IO, Any, NamedTuple, NoReturn, Self, TypeVar

_BOOT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _live; _live(int(sys.argv[1]))"
_GREETING = b"\0ready\n"
"""Whatever the interpreter printed while it started comes before this, and the messages after."""
_LENGTH_BYTES = 8
_EXIT_SECONDS = 5
_PR_SET_PDEATHSIG = 1

Result = TypeVar("Result")


class ChildDied(Exception):
    """The child's process has ended. The message says how."""


class _Raised(NamedTuple):
    error: Exception


class Channel:
    """One end of the pipe. Each direction has a thread and a queue, so neither side waits for the other to read."""

    def __init__(self) -> None:
        self._inbox: SimpleQueue[bytes | ChildDied] = SimpleQueue()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()

    def send(self, message: object) -> None:
        self._outbox.put(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self, timeout: float | None = None) -> Any:
        """The next message. Raises `TimeoutError`, `ChildDied`, or what the other side raised instead of sending."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            try:
                data = self._inbox.get(timeout=None if deadline is None else max(0, deadline - time.monotonic()))
            except Empty:
                raise TimeoutError(f"no answer in {timeout:.0f} seconds") from None
            if isinstance(data, ChildDied):
                self._inbox.put(data)
                raise data
            message = pickle.loads(data)
            if isinstance(message, _Raised):
                raise message.error
            if not isinstance(message, logging.LogRecord):
                return message
            logging.getLogger(message.name).handle(message)

    def _read(self, pipe: IO[bytes]) -> None:
        while (length := int.from_bytes(pipe.read(_LENGTH_BYTES))) and len(data := pipe.read(length)) == length:
            self._inbox.put(data)

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:  # The reading thread sees the other side's end too, and deals with it.
            while (data := self._outbox.get()) is not None:
                pipe.write(len(data).to_bytes(_LENGTH_BYTES))
                pipe.write(data)
                pipe.flush()


def serve_calls(parent: Channel) -> NoReturn:
    """Each message is a function without arguments, and gets one reply: what it returns or raises."""
    while True:
        try:
            parent.send(parent.receive()())
        except Exception as error:
            parent.send(_raised(error))


class Child(Channel):
    """A child process that runs `main`, and ends when it is closed or this process ends.

        with Child() as child:
            total = child.call(partial(sum, [1, 2]), timeout=60)

    Functions travel by name, so they must be in a module other than `__main__`. What the child prints goes to standard
    error, and what prefixflow logs there is logged here by `receive`. `environment` adds to this process's.
    """

    def __init__(
        self, main: Callable[[Channel], NoReturn] = serve_calls, environment: Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        self.send(main)
        started: Future[subprocess.Popen[bytes]] = Future()
        _in_background(self._keep, started, {**os.environ, **(environment or {})})
        self._process = started.result()
        self.pid = self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[[], Result], timeout: float | None = None) -> Result:
        """Raises what `function` raises, `ChildDied`, or `TimeoutError`, after which the child is still at it."""
        self.send(function)
        result: Result = self.receive(timeout)
        return result

    def close(self) -> None:
        """End the child and its own children now. Its memory, on a device too, is free on return."""
        if self._process.returncode is None:
            _kill(self._process)
            self._process.wait()

    def _keep(self, started: "Future[subprocess.Popen[bytes]]", environment: dict[str, str]) -> None:
        """Linux signals a child when the *thread* that started it ends, so that thread lives as long as the child."""
        try:
            started.set_result(process := _start(environment))
        except Exception as error:
            started.set_exception(error)
            return
        _in_background(self._write, process.stdin)
        reader = _in_background(self._listen, process.stdout)
        status = process.wait()
        _kill(process)  # What it started may hold a device, or the pipe.
        reader.join(_EXIT_SECONDS)
        self._outbox.put(None)
        self._inbox.put(ChildDied(_cause(status)))

    def _listen(self, pipe: IO[bytes]) -> None:
        with pipe:
            if any(line.endswith(_GREETING) for line in pipe):
                self._read(pipe)


def _in_background(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _start(environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    level = logging.getLogger("prefixflow").getEffectiveLevel()
    flags = ["-P", "-u", f"-Xutf8={sys.flags.utf8_mode}", *(f"-W{option}" for option in sys.warnoptions)]
    return subprocess.Popen(
        [sys.executable, *flags, "-c", _BOOT, str(level), *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        # Out of reach of the terminal's Ctrl-C, on POSIX and on Windows.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)


def _cause(status: int) -> str:
    if status >= 0:
        return f"its process ended with exit status {status if status < 256 else hex(status)}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    hint = ", as the system does when it runs out of memory" if name == "SIGKILL" else ""
    return f"its process was killed by {name}{hint}"


def _live(log_level: int) -> NoReturn:
    """The child's whole life."""
    if sys.platform == "linux":  # This works even while native code holds the interpreter's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    incoming, outgoing = _take_pipes()
    try:
        outgoing.write(_GREETING)
        outgoing.flush()
    except OSError:  # The parent ended before the signal was asked for.
        os._exit(0)

    def follow_parent() -> None:
        parent._read(incoming)
        os._exit(0)

    parent = Channel()
    _in_background(follow_parent)
    writer = _in_background(parent._write, outgoing)
    logger = logging.getLogger("prefixflow")
    logger.setLevel(log_level)
    logger.addHandler(_Forwarder(parent))
    logger.propagate = False
    try:
        parent.receive()(parent)
    except Exception as error:
        parent.send(_raised(error))
    parent._outbox.put(None)
    writer.join()
    os._exit(1)


def _take_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Move the pipes off standard input and output, where any library could read or print."""
    incoming, outgoing = os.dup(0), os.dup(1)
    with io.FileIO(os.devnull, "r+") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(2 if sys.stderr else nothing.fileno(), 1)
    return os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb")


class _Forwarder(QueueHandler):
    def __init__(self, parent: Channel) -> None:
        super().__init__(SimpleQueue())
        self._parent = parent

    def enqueue(self, record: logging.LogRecord) -> None:
        self._parent.send(record)


def _raised(error: Exception) -> _Raised:
    """With the traceback as a note, since pickling drops it."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:  # An exception may hold anything, and ask for any arguments.
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the child process:\n{trace}")
    return _Raised(error)
