"""How much memory there is for the KV pool, and how running out of it shows."""

from pathlib import Path

import torch

_MEMINFO = Path("/proc/meminfo")
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    if not _MEMINFO.exists():
        import psutil  # Only here, since a Linux host may have no more than the engine's own libraries.

        return psutil.virtual_memory().available
    free = int(_MEMINFO.read_text().partition("MemAvailable:")[2].split()[0]) * 1024
    # A container sees its host's memory there.
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdecimal():
        used = int(_CGROUP_LIMIT.with_name("memory.stat").read_text().partition("anon ")[2].split()[0])
        free = min(free, int(limit) - used)
    return free


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's allocators for CPUs and Apple's GPUs raise a plain RuntimeError.
    is_named = any(words in str(error) for words in ("can't allocate memory", "MPS backend out of memory"))
    return is_named or isinstance(error, torch.OutOfMemoryError | MemoryError)
