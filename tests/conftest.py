import functools
import gc
import json
import os
import tempfile
from pathlib import Path

import pytest

_ABOVE_THE_ENGINE = [Path(__file__).parent / name for name in ("cli", "flows", "pipeline")]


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
    environment.setenv("TORCH_HOME", str(Path(home.name, "torch")))  # The CPU kernels are built once, not in each test.
    for name in [name for name in os.environ if name.startswith("PREFECT_")]:
        environment.delenv(name)
    environment.setenv("PREFECT_HOME", str(Path(home.name, "prefect")))
    environment.setenv("DO_NOT_TRACK", "1")
    environment.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # A Ray started by this process stays on loopback.
    environment.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")


def pytest_collection_finish():
    gc.freeze()  # Every library is imported by now, and a full collection over them takes half a second.


def _is_above_the_engine(item):
    return any(map(item.path.is_relative_to, _ABOVE_THE_ENGINE))


@pytest.fixture(autouse=True)
def own_cache_folder(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session", autouse=True)
def offline_tiktoken(request):
    """tiktoken would download OpenAI's encodings. Every model that it knows gets GPT-2's instead."""
    with pytest.MonkeyPatch.context() as patch:
        if any(map(_is_above_the_engine, request.session.items)):
            patch.setattr("tiktoken.encoding_for_model", _encoding_for_model)
        yield


def _encoding_for_model(model):
    import tiktoken

    tiktoken.encoding_name_for_model(model)  # Raises KeyError for an unknown one.
    return _gpt2_encoding()


@functools.cache
def _gpt2_encoding():
    import tiktoken
    from huggingface_hub import hf_hub_download
    from tiktoken_ext.openai_public import r50k_pat_str

    printed = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printed]
    byte_of = {chr(byte): byte for byte in printed} | {chr(256 + index): byte for index, byte in enumerate(others)}
    vocabulary = json.loads(Path(hf_hub_download("openai-community/gpt2", "vocab.json")).read_bytes())
    vocabulary["assistant"] = vocabulary.pop("<|endoftext|>")  # Each role is one token in the chat models' encodings.
    ranks = {bytes(map(byte_of.get, token)): rank for token, rank in vocabulary.items()}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory) -> Path:
    """The folder of a tiny random Llama with a window of 512, a byte-level tokenizer and a ChatML template."""
    from tests.tiny import save_model  # Imports torch, which many tests do without.

    return save_model(tmp_path_factory.mktemp("models") / "tiny-llama")
