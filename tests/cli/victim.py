"""The command in a real process, with faults at chosen moments."""

import os
import resource
import signal
import sys
import threading
from pathlib import Path

from tests.forks import fork


def start(log: Path, *arguments, **faults):
    return fork(_command, log, list(map(str, arguments)), **faults)


def _command(log, arguments, at=None, times=1, delay=0.0, send=signal.SIGKILL, largest_file=None):
    """Sends itself a signal `delay` seconds after the `times`-th file operation whose event and path have `at`."""
    from prefixflow.cli import main

    def watch(event, details):
        nonlocal times
        if event in ("open", "os.rename", "os.remove") and at and all(part in f"{event} {details[0]}" for part in at):
            times -= 1
            if times == 0 and delay:
                timer = threading.Timer(delay, os.kill, (os.getpid(), send))
                timer.daemon = True
                timer.start()
            elif times == 0:
                os.kill(os.getpid(), send)

    sys.stdout = sys.stderr = log.open("w", buffering=1)
    if largest_file:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    sys.addaudithook(watch)
    sys.argv = ["prefixflow", *arguments]
    main()
