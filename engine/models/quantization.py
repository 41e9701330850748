"""Which method a model is quantized with, and what that takes. transformers and the method's library do the rest."""

from importlib.util import find_spec
from typing import Any

import torch
from transformers import PreTrainedConfig

from prefixflow.engine.errors import EngineError
from prefixflow.engine.models.options import ModelOptions

_PACKAGES = {
    "awq": ["gptqmodel"],
    "bitsandbytes": ["bitsandbytes"],
    "compressed-tensors": ["compressed-tensors"],
    "gptq": ["gptqmodel", "optimum"],
}
"""transformers names them one failure at a time, and blames a missing gptqmodel on a missing GPU."""


def stored_quantization(config: PreTrainedConfig) -> dict[str, Any] | None:
    """A checkpoint with a vision tower may have it in its text model's config."""
    found = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    return next(filter(None, found), None)


def quantization_method(config: PreTrainedConfig, options: ModelOptions) -> str | None:
    method = _settings(config, options).get("quant_method")
    return method and str(getattr(method, "value", method))


def loads_unpacked(config: PreTrainedConfig, options: ModelOptions, device: torch.device) -> bool:
    """Whether transformers makes a plain model of it."""
    is_asked = _settings(config, options).get("dequantize")
    return bool(is_asked) or (quantization_method(config, options) == "fp8" and device.type != "cuda")


def require_packages(name: object, method: str) -> None:
    needed = ["accelerate", *_PACKAGES.get(method, ())]
    if missing := [package for package in needed if find_spec(package.replace("-", "_")) is None]:
        raise EngineError(f"model {name} is quantized with {method}, which needs: pip install {' '.join(missing)}")


def _settings(config: PreTrainedConfig, options: ModelOptions) -> dict[str, Any]:
    asked = options.weights.get("quantization_config")
    # Once a model has loaded, its config holds them as an object.
    return dict(stored_quantization(config) or {}) | (asked.to_dict() if asked else {})
