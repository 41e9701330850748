"""The checks, each in a process of its own, so that a fault or a hang hides no other."""

import faulthandler
import gc
import logging
import os
import traceback
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import NamedTuple

from prefixflow.engine.child import Child, ChildDied
from prefixflow.engine.doctor.findings import Finding, Status, Subject
from prefixflow.engine.errors import EngineError

_LOADING_SECONDS = 1800
"""A user's model may be large, and may have to be downloaded."""
_LAST_LINES = 6
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
"""At Python's default, collecting takes a fifth of the time of the imports, which every check repeats."""


class Check(NamedTuple):
    name: str
    function: str
    """As `module:name`, since importing it would import torch."""
    seconds: float = 90
    loads_model: bool = False
    needs_card: bool = False


_HERE = "prefixflow.engine.doctor"
MACHINE = Check("machine", f"{_HERE}.machine:describe")
CHECKS = (
    MACHINE,
    Check("portable attention", f"{_HERE}.kernels:check_portable_attention"),
    Check("attention kernel", f"{_HERE}.kernels:check_attention_kernel"),
    Check("layer kernels", f"{_HERE}.kernels:check_layer_kernels"),
    Check("sampling", f"{_HERE}.sampling:check_sampling"),
    Check("stock forward", f"{_HERE}.logits:check_stock_forward", loads_model=True),
    Check("fused forward", f"{_HERE}.logits:check_fused_forward", loads_model=True),
    Check("graphs", f"{_HERE}.logits:check_graphs", loads_model=True, needs_card=True),
    Check("speed", f"{_HERE}.speed:measure_speed", 150, loads_model=True),
)


def run_check(check: Check, subject: Subject) -> Finding:
    seconds = check.seconds + (_LOADING_SECONDS if subject.model and check.loads_model else 0)
    with TemporaryDirectory(prefix="prefixflow-doctor-") as folder:
        printed = Path(folder, "printed")
        printed.touch()
        with Child() as child:
            try:
                return child.call(partial(_run_here, check.function, subject, printed, seconds), seconds)
            except TimeoutError:
                cause = f"no result in {seconds:,.0f} s"
            except ChildDied as death:
                cause = str(death)
        return Finding(Status.FAILED, [cause, *_last_words(printed.read_text(errors="replace"))])


def _run_here(function: str, subject: Subject, printed: Path, seconds: float) -> Finding:
    """What libraries print goes to a file: it is full of paths, and matters only if the process never answers."""
    with printed.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.8 * seconds)
    # The engine says in a warning why it left its fastest path.
    logger, warnings = logging.getLogger("prefixflow"), BufferingHandler(capacity=1000)
    logger.handlers = [warnings]
    logger.setLevel(logging.WARNING)
    try:
        finding: Finding = resolve_name(function)(subject)
    except EngineError as error:
        finding = Finding(Status.FAILED, str(error).splitlines()[:_LAST_LINES])
    except Exception as error:  # A driver or a compiler can fail in any way.
        finding = Finding(Status.FAILED, _described(error))
    causes = dict.fromkeys(record.getMessage() for record in warnings.buffer)
    status = Status.SLOWER if causes and finding.status == Status.OK else finding.status
    return replace(finding, status=status, lines=[*finding.lines, *causes])


def _described(error: BaseException) -> list[str]:
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = f"{type(error).__name__}: {error}".splitlines()
    # Triton puts source code before its message.
    shortened = message if len(message) <= _LAST_LINES else [message[0], *message[1 - _LAST_LINES :]]
    return [*filter(str.strip, shortened), f"in {place.name}, {Path(place.filename).name}, line {place.lineno}"]


def _last_words(printed: str) -> list[str]:
    """A driver's message, and where in Python the process stood."""
    lines = [line.strip() for line in printed.splitlines()]
    others = [line for line in lines if line and not line.startswith(("File ", "Thread ", "Current ", "Extension "))]
    # faulthandler lists the main thread last, and its innermost call first.
    main = printed.rpartition("(most recent call first):")[2].splitlines()
    return [*others[-3:], *[line.strip() for line in main if line.startswith("  File ")][:3]]
