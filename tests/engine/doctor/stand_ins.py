"""Checks that go wrong in each way that a real one can. They import no torch, so their processes start at once."""

import logging
import os
import resource
import signal
import sys
import time
from pathlib import Path

from prefixflow.engine.doctor.checks import Check
from prefixflow.engine.doctor.findings import Finding, Status


def checks(*functions, seconds=60):
    return [Check(function.__name__, f"{__name__}:{function.__name__}", seconds) for function in functions]


def passes(subject):
    return Finding(Status.OK, [f"{subject.model} on {subject.device}"], {"pid": os.getpid()})


def falls_back(subject):
    logging.getLogger("prefixflow.engine").warning("The kernel is broken. Using another.")
    return passes(subject)


def raises(subject):
    raise RuntimeError("an illegal memory access")


def crashes(subject):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print("the driver's last words", file=sys.stderr)
    signal.raise_signal(signal.SIGSEGV)


def hangs(subject):
    time.sleep(600)


def tells_secrets(subject):
    print(f"a warning from {Path.home()}/lib.py")
    token, user = os.environ["HF_TOKEN"], os.environ["LOGNAME"]
    raise OSError(f"{subject.model}/config.json {Path.home()}/x /scratch/{user} {token} https://me:word@hub/m?sig=abc")
