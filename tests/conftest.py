import os
import tempfile
from pathlib import Path

import pytest


def pytest_configure(config):
    """Keep tests out of the user's folders and off their Prefect server. Libraries read these as they are imported."""
    home = tempfile.TemporaryDirectory(prefix="prefixflow-tests-", ignore_cleanup_errors=True)
    environment = pytest.MonkeyPatch()
    config.add_cleanup(home.cleanup)
    config.add_cleanup(environment.undo)

    # Downloaded models stay where they are, so that they are fetched once.
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    environment.setenv("HF_HOME", os.environ.get("HF_HOME") or str(user_cache / "huggingface"))
    environment.setenv("XDG_CACHE_HOME", str(Path(home.name, "cache")))
    for name in [name for name in os.environ if name.startswith("PREFECT_")]:
        environment.delenv(name)
    environment.setenv("PREFECT_HOME", str(Path(home.name, "prefect")))
    environment.setenv("DO_NOT_TRACK", "1")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory) -> Path:
    """The folder of a tiny random Llama with a window of 512, a byte-level tokenizer and a ChatML template."""
    from tests.tiny import save_model  # Imports torch, which many tests do without.

    return save_model(tmp_path_factory.mktemp("models") / "tiny-llama")
