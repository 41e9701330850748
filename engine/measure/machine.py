"""The hardware and software that a figure was taken on."""

import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from prefixflow.engine.memory import free_bytes

_CPUINFO = Path("/proc/cpuinfo")


def describe_hardware() -> str:
    memory = free_bytes(torch.device("cpu")) / 2**30
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{_processor()} ({vectors}), {torch.get_num_threads()} threads, {memory:.0f} GiB free, {platform.system()}"


def library_versions(*libraries: str) -> dict[str, str]:
    return {"Python": platform.python_version()} | {library: _version(library) for library in libraries}


def _version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return "not installed"


def _processor() -> str:
    for line in _CPUINFO.read_text().splitlines() if _CPUINFO.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
