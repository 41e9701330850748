"""Token ids in, token ids out, with each shared prefix computed once."""

from importlib import import_module
from typing import TYPE_CHECKING

from prefixflow.engine.decoding.settings import Sampling
from prefixflow.engine.errors import EngineError
from prefixflow.engine.request import Completion, Request

if TYPE_CHECKING:
    from prefixflow.engine.engine import Engine

__all__ = ["Completion", "Engine", "EngineError", "Request", "Sampling"]


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, and the tree, the scheduler and the settings do without it.
    if name == "Engine":
        return import_module("prefixflow.engine.engine").Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
