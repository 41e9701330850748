"""How the kernels are compiled, at first use or into a wheel. The build runs this file, so it imports no package."""

from pathlib import Path

SOURCES = Path(__file__).parent
FLAGS = ("-O3", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing")
TARGETS = {
    "x86_64": {
        "AVX512_BF16": ("-march=x86-64-v4", "-mavx512bf16"),
        "AVX512": ("-march=x86-64-v4",),
        "AVX2": ("-march=x86-64-v3",),
    },
    "aarch64": {"DEFAULT": ("-march=armv8-a",)},
}
"""A wheel's further flags, by machine and by PyTorch's name for a processor's capability."""


def linking(library: Path) -> list[str]:
    return ["-shared", "-fPIC", "-o", str(library), *map(str, sorted(SOURCES.glob("*.c"))), "-lm"]


def shipped_name(capability: str) -> str:
    return f"kernels-{capability.lower()}.so"
