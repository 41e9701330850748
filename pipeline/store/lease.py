"""One live run for each URL, in a store that has no locks.

Each run writes a lease of its own and then lists the others', so of two that start together at least one sees both.
A run also locks a file in its temporary folder. Whoever finds that file is on the same machine, and can tell at once if
the run is alive. A host name or a process number could not, since containers repeat both.
"""

import json
import logging
import os
import random
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from prefixflow.pipeline.errors import JobError, RunError
from prefixflow.pipeline.store.durable import FORMAT_VERSION
from prefixflow.pipeline.urls import Url

logger = logging.getLogger(__name__)

PREFIX, SCRATCH = ".lease-", "prefixflow-run-"
_HELD = "held"
HEARTBEAT_SECONDS = 10.0
SILENT_BEATS = 6
"""A lease that misses this many is taken over. It is watched, since two machines' clocks need not agree."""


class Lease:
    def __init__(self, folder: Url, scratch: Path) -> None:
        """`scratch` is the run's temporary folder, whose name no other run has."""
        self._folder, self._scratch = folder, scratch
        self._file = folder / f"{PREFIX}{scratch.name}"
        self._released = threading.Event()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Raises `JobError` if a live run holds the folder."""
        heart = threading.Thread(target=self._beat, name="lease", daemon=True)
        try:
            with _lock(self._scratch):
                with self._folder.reaching("write to"):
                    self._take()
                heart.start()
                yield
        finally:
            self._released.set()
            if heart.is_alive():
                heart.join(HEARTBEAT_SECONDS)
            with suppress(OSError):  # The next run takes over a lease that stays behind.
                self._file.delete()

    def confirm(self) -> None:
        if not self._file.is_file():
            raise RunError(f"another run took over {self._folder} while this one was out of touch with the store")

    def _take(self) -> None:
        while True:
            for other in self._others():
                self._outlast(other)
                other.delete()
            self._write()
            if not self._others():
                return
            self._file.delete()
            time.sleep(random.random())

    def _others(self) -> list[Url]:
        return [
            self._folder / name for name in self._folder.names() if name.startswith(PREFIX) and name != self._file.name
        ]

    def _outlast(self, other: Url) -> None:
        """Returns once its holder is known to be gone."""
        if (first := _read(other)) is None:
            return
        host = first.get("host", "another machine")
        refusal = JobError(f"another run is writing to {self._folder}, on {host}")
        scratch = self._scratch.parent / other.name.removeprefix(PREFIX)
        # Two hosts may share a temporary folder without sharing its locks.
        if host == socket.gethostname() and scratch.name.startswith(SCRATCH) and os.access(scratch / _HELD, os.W_OK):
            try:
                with _lock(scratch):
                    shutil.rmtree(scratch, ignore_errors=True)  # It has a copy of the run.
            except Timeout:
                raise refusal from None
            return
        limit = HEARTBEAT_SECONDS * SILENT_BEATS
        logger.info(
            "A run on %s holds %s. Waiting up to %.0f seconds to see if it is alive.", host, self._folder, limit
        )
        deadline = time.monotonic() + limit
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 10)
            if (latest := _read(other)) is None:
                return
            if latest != first:
                raise refusal

    def _write(self) -> None:
        content = {"format_version": FORMAT_VERSION, "host": socket.gethostname(), "beat": time.time()}
        self._file.write_bytes(json.dumps(content).encode())

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # The next beat tries again.
                if not self._file.is_file():
                    return
                self._write()


def _read(lease: Url) -> dict[str, Any] | None:
    """None if it is gone, and empty if it is cut off."""
    try:
        return dict(json.loads(lease.read_bytes()))
    except FileNotFoundError:
        return None
    except ValueError:
        return {}


def _lock(scratch: Path) -> FileLock:
    return FileLock(scratch / _HELD, blocking=False, thread_local=False)


def is_held(folder: Url) -> bool:
    """At a glance, so for a minute after a run was killed it still says yes."""
    leases = (folder / name for name in folder.names() if name.startswith(PREFIX))
    return any(lease.age() < HEARTBEAT_SECONDS * SILENT_BEATS for lease in leases)
