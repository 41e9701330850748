"""Compiles the kernels for this processor, once, and loads them."""

import ctypes
import hashlib
import os
import shlex
import subprocess
from functools import cache
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from prefixflow.engine.native.recipe import FLAGS, SOURCES, linking, shipped_name

_POINTER, _NUMBER = ctypes.c_void_p, ctypes.c_int64
_ARGUMENTS = {
    "lanes": "",
    "panel_width": "",
    "can_pair": "",
    "can_halve": "pnn",
    "pack": "ppn",
    "project": "ppnpnnn",
    "normalize": "pppnnn",
    "rotate_and_store": "pnnnnpppppppnnnn",
    "attend": "pn",
    "pick": "pn",
}
"""For each function: `p` is a pointer and `n` a number."""


@cache
def kernels() -> ctypes.CDLL:
    """Those of the wheel serve where there is no C compiler with OpenMP. Raises `OSError` without either."""
    try:
        path = build(os.environ.get("CC") or "cc")
    except OSError:
        capability = torch.backends.cpu.get_cpu_capability()
        units = "_BF16" if torch.cpu.get_capabilities().get("avx512_bf16") else ""
        names = map(shipped_name, (capability + units, capability, "DEFAULT"))
        if not (shipped := [SOURCES / name for name in names if (SOURCES / name).exists()]):
            raise
        path = shipped[0]
    library = ctypes.CDLL(str(path))
    for name, kinds in _ARGUMENTS.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_POINTER if kind == "p" else _NUMBER for kind in kinds], _NUMBER
    return library


def build(compiler: str) -> Path:
    """The shared library, kept under PyTorch's cache folder. Flags in `compiler` win over the usual ones."""
    words = shlex.split(compiler)
    program = list(takewhile(lambda word: not word.startswith("-"), words))  # Such as `ccache gcc`.
    command = [*program, *FLAGS, "-march=native", *words[len(program) :]]
    # The compiler's macros name its version and the processor's features, so machines can share a home folder.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    sources = sorted(SOURCES.glob("*.[ch]"))
    digest = hashlib.sha256(repr([command, sorted(macros.splitlines()), *map(Path.read_bytes, sources)]).encode())
    folder, stem = Path(torch.hub.get_dir()).with_name("prefixflow"), f"kernels-{digest.hexdigest()[:16]}"
    for path in sorted(folder.glob(f"{stem}-*.so")):
        if path.name == _name(stem, path):
            return path
    with _scratch_in(folder) as scratch:
        built = Path(scratch, "kernels.so")
        _run([*command, *linking(built)])
        return built.replace(folder / _name(stem, built))


def _name(stem: str, library: Path) -> str:
    """It holds a checksum, because loading a damaged library kills the process."""
    return f"{stem}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _scratch_in(folder: Path) -> TemporaryDirectory[str]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return TemporaryDirectory(dir=folder)
    except OSError as error:
        raise OSError(f"cannot write in {folder} ({error.strerror}); set TORCH_HOME to another folder") from None


def _run(command: list[str]) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise OSError(f"there is no C compiler named {command[0]}; install gcc, or set CC") from None
    except subprocess.CalledProcessError as error:
        cause = next((line for line in error.stderr.splitlines() if "error" in line), error.stderr)
        raise OSError(f"{command[0]} failed ({cause.strip()})") from None
