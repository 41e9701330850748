from importlib.util import find_spec

import pytest
import torch

from tests.engine.targets import TARGETS
from tests.tiny import build_model

# A host with only the engine's libraries has no peft.
collect_ignore = [] if find_spec("peft") else ["models/test_adapter.py"]


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny tensors gain nothing from threads, and lose a great deal on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def llama():
    return build_model()


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    return request.param
