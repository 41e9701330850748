"""Versions, driver and device."""

import subprocess
from contextlib import suppress

import torch

from prefixflow.engine.doctor.findings import Finding, Status, Subject
from prefixflow.engine.errors import EngineError
from prefixflow.engine.measure.machine import describe_hardware, library_versions
from prefixflow.engine.models.loading import choose_device

_LIBRARIES = ("prefixflow", "torch", "transformers", "triton", "numpy")
_DRIVER_SECONDS = 20


def describe(subject: Subject) -> Finding:
    versions = library_versions(*_LIBRARIES)
    figures: dict[str, str | float] = {**versions, "host": describe_hardware()}
    lines = [", ".join(f"{name} {number}" for name, number in versions.items()), str(figures["host"])]
    built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    if driver := _driver():
        figures["driver"] = driver
    lines.append(f"{f'NVIDIA driver {driver}' if driver else 'no NVIDIA driver'}, PyTorch built with {built}")
    try:
        device = choose_device(subject.device)
    except EngineError as error:
        return Finding(Status.FAILED, [*lines, str(error)], figures)
    figures["device"] = str(device)
    if device.type == "cuda":
        card, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
        figures |= {"card": card.name, "capability": f"{card.major}.{card.minor}", "memory": total, "free_memory": free}
        lines.append(
            f"{device} of {torch.cuda.device_count()}: {card.name}, sm_{card.major}{card.minor}, "
            f"{card.multi_processor_count} processors, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
        )
    elif driver and subject.device in (None, "auto"):
        advice = "check CUDA_VISIBLE_DEVICES, and that the driver is new enough for this build of PyTorch"
        advice = advice if torch.version.cuda else "install a build of PyTorch with CUDA"
        return Finding(Status.SLOWER, [*lines, f"PyTorch cannot use the GPU, so runs take the CPU: {advice}"], figures)
    return Finding(Status.OK, lines, figures)


def _driver() -> str | None:
    """Asked of the driver's own tool, which answers where PyTorch sees no card."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, text=True, timeout=_DRIVER_SECONDS).partition("\n")[0].strip()
    return None
