"""A pytest plugin: tests that need a card skip without one, and Triton's interpreter stands in for it.

Triton chooses between compiling and interpreting as it is imported, which the first test module to import transformers
does. So this is loaded before any of them, from `pyproject.toml`.
"""

import pytest
import torch

ON_CARD = pytest.param("cuda", marks=pytest.mark.gpu)
DEVICES = ["cpu", ON_CARD]
_compiles = pytest.mark.skipif(torch.cuda.is_available(), reason="with a card, the kernels run on it instead")
KERNEL_DEVICES = [pytest.param("cpu", marks=_compiles, id="interpreter"), ON_CARD]


def pytest_load_initial_conftests(early_config):
    if not torch.cuda.is_available():
        environment = pytest.MonkeyPatch()
        environment.setenv("TRITON_INTERPRET", "1")
        early_config.add_cleanup(environment.undo)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
