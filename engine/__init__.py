"""Token ids in, token ids out, with each shared prefix computed once."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from prefixflow.engine.decoding.settings import Sampling
from prefixflow.engine.errors import EngineError
from prefixflow.engine.request import Completion, Request

if TYPE_CHECKING:
    from prefixflow.engine.engine import Engine

__all__ = ["Completion", "Engine", "EngineError", "Request", "Sampling"]

# Nothing is sent anywhere but a download. Every command and function comes by here before it asks the hub for anything.
# For a model with only .bin weights, transformers would ask a public service to convert it.
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if _read_already := sys.modules.get("huggingface_hub.constants"):
        vars(_read_already)["HF_HUB_DISABLE_TELEMETRY"] = True


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, and the tree, the scheduler and the settings do without it.
    if name == "Engine":
        return import_module("prefixflow.engine.engine").Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
