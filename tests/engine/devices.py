"""A pytest plugin: only tests marked `gpu` see a card. They skip without one, and Triton's interpreter stands in.

Triton chooses between compiling and interpreting as it is imported, which the first test module to import transformers
does. So this is loaded before any of them, from `pyproject.toml`.
"""

import gc
from importlib.metadata import distributions

import numpy as np
import pytest
import torch

import benchmarks  # noqa: F401  It finds the engine in a clone that was never installed.

HAS_CARD = torch.cuda.is_available()
_IS_TRITON_3_6 = any(triton.version.startswith("3.6.") for triton in distributions(name="triton"))

INTERPRETED = [
    pytest.mark.skipif(HAS_CARD, reason="with a card, the kernels run on it instead"),
    pytest.mark.skipif(
        _IS_TRITON_3_6 and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
        reason="Triton 3.6's interpreter needs numpy below 2.4",
    ),
]
ON_CARD = pytest.param("cuda", marks=pytest.mark.gpu)
DEVICES = ["cpu", ON_CARD]
KERNEL_DEVICES = [pytest.param("cpu", marks=INTERPRETED, id="interpreter"), ON_CARD]


def pytest_load_initial_conftests(early_config):
    if not HAS_CARD:
        environment = pytest.MonkeyPatch()
        environment.setenv("TRITON_INTERPRET", "1")
        early_config.add_cleanup(environment.undo)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_CARD:
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test that names no device would otherwise get the card, 16 bits and a child process by default.

    As a fixture, this would start too late for those of a module or the session.
    """
    with pytest.MonkeyPatch.context() as patch:
        if HAS_CARD and item.get_closest_marker("gpu"):
            gc.collect()
            torch.cuda.empty_cache()  # What earlier tests left would be missing from a pool or a child process.
        elif HAS_CARD:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(torch.cuda, "device_count", lambda: 0)
        return (yield)
