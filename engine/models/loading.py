"""From a name to weights on a device, or to an error that says why not."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
)
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.utils.hub import cached_file

from prefixflow.engine.errors import EngineError
from prefixflow.engine.models.adapter import Adapter
from prefixflow.engine.models.config import stretch_window
from prefixflow.engine.models.options import ModelOptions
from prefixflow.engine.models.quantization import quantization_method, require_packages, stored_quantization

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_NO_OPTIONS = ModelOptions()
_OVERFLOWS_FLOAT16 = ("gemma", "glm4", "plamo")
"""Parts of the model types whose activations pass 65,504."""


def choose_device(name: str | None) -> torch.device:
    """This and `choose_dtype` only list the cards and read their properties, which takes no context on any."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index or "0").isdecimal():
        raise EngineError(f"unknown device {name!r}: use cpu, cuda, cuda:N or mps")
    if kind == "mps" and (int(index or 0) or not torch.backends.mps.is_available()):
        raise EngineError(f"device {name} was asked for, but PyTorch sees no such Apple GPU")
    if kind != "cuda":
        return torch.device(kind)
    if int(index or 0) >= torch.cuda.device_count():
        raise EngineError(f"device {name} was asked for, but PyTorch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", int(index or 0))


def choose_dtype(name: str | None, device: torch.device, config: PreTrainedConfig | None = None) -> torch.dtype:
    """float32 on a CPU, where bfloat16 is no faster without units for it; 16 bits on a GPU.

    Cards before Ampere only emulate bfloat16, so they get float16 unless the model of `config` overflows in it.
    """
    if name in (None, "auto"):
        if device.type == "cpu":
            return torch.float32
        is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        family = "" if config is None else config.get_text_config().model_type
        return torch.float16 if is_old and not any(part in family for part in _OVERFLOWS_FLOAT16) else torch.bfloat16
    if name not in _DTYPES:
        raise EngineError(f"unknown dtype {name!r}: use {', '.join(_DTYPES)}")
    return _DTYPES[name]


def check_attention(name: str, device: torch.device) -> None:
    if name not in ("auto", "portable", "native", "triton"):
        raise EngineError(f"unknown attention back end {name!r}: use auto, portable, native or triton")
    if name == "triton" and find_spec("triton") is None:
        raise EngineError("--attention triton needs the triton package, which PyTorch's CUDA builds for Linux bring")
    if name == "triton" and device.type == "mps":
        raise EngineError("--attention triton needs a CUDA device: on mps, use auto or portable")
    if name == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise EngineError("--attention triton needs a GPU, or TRITON_INTERPRET=1 to run slowly on a CPU")


def load_config(name: str | Path, revision: str | None, options: ModelOptions = _NO_OPTIONS) -> PreTrainedConfig:
    """The model's config, if it is one that can be run. Loads no weights."""
    if str(name).startswith((".", "/", "~")) and not Path(name).exists():
        raise EngineError(f"cannot load model {name}: there is no such folder")
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, revision=revision, **options.hub)
    except Exception as error:  # The hub, the parser and the config's own checks each raise their own kind.
        # Without a connection, transformers blames a misspelled name on the network.
        is_missing = isinstance(error, OSError) and not Path(name).is_dir()
        hint = "there is no such folder, and the hub did not give it, so check its spelling. " if is_missing else ""
        raise EngineError(f"cannot load model {name}: {hint}{error}") from error
    brings_code = options.hub["trust_remote_code"] and "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if not (brings_code or _is_decoder(config)):
        raise EngineError(f"model {name} is of type {config.model_type}, which is not a decoder-only language model")
    quantization = stored_quantization(config)
    # transformers would skip an unknown method and read the packed numbers as weights.
    if quantization and not (quantization.get("quant_method") and AutoHfQuantizer.supports_quant_method(quantization)):
        method = quantization.get("quant_method", "an unnamed method")
        raise EngineError(f"model {name} is quantized with {method}, which transformers cannot load")
    stretch_window(config)
    options.change(config)
    return config


def load_model(
    name: str | Path,
    revision: str | None,
    device: torch.device,
    dtype: torch.dtype | str | None,
    adapter: str | Path | None = None,
    options: ModelOptions = _NO_OPTIONS,
) -> PreTrainedModel:
    config = load_config(name, revision, options)
    precision = dtype if isinstance(dtype, torch.dtype) else choose_dtype(dtype, device, config)
    tuning = None if adapter is None else Adapter.find(adapter, options.token)
    if quantization := quantization_method(config, options):
        require_packages(name, quantization)
    described = f"{name} (quantized with {quantization})" if quantization else name
    # Quantized weights cannot be moved once loaded. Others go without a device map, which needs another package.
    placement: dict[str, Any] = {"device_map": device} if quantization else {}
    try:
        found: Any = auto_class(config).from_pretrained(
            # Given a name, transformers asks the hub for an adapter even if it is told not to.
            _downloaded(name, revision) if options.hub.get("local_files_only") else name,
            config=config,
            revision=revision,
            dtype=precision,
            output_loading_info=True,
            **options.hub | options.weights | placement,
        )
        model, report = found
        if not tuning:  # An adapter may have tensors for a tower too.
            drop_towers(model)
        loaded: PreTrainedModel = model if quantization else model.to(device)
    except Exception as error:  # Each file format and quantizer raises its own kind.
        raise EngineError(f"cannot load model {described}: {error}") from error
    if missing := sorted(loaded.state_dict().keys() & report["missing_keys"]):
        raise EngineError(f"model {described} has no weights for {missing[0]} ({len(missing)} tensors are missing)")
    if device.type == "cpu" and Path(name).is_dir():
        # The weights may still be mapped from their files, and would change if someone saved another model over those.
        for tensor in (*loaded.parameters(), *loaded.buffers()):
            tensor.data = tensor.data.clone()
    return drop_towers(tuning.apply(loaded)) if tuning else loaded


def auto_class(config: PreTrainedConfig) -> Any:
    """Some checkpoints with a vision tower have no class for their text model alone."""
    needs_tower = (
        type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return AutoModelForImageTextToText if needs_tower else AutoModelForCausalLM


def drop_towers(model: PreTrainedModel) -> PreTrainedModel:
    """Text never passes through the encoders of images and sound."""
    for modality in ("image", "audio"):
        if model.get_encoder(modality) not in (model, None):
            model.set_encoder(None, modality)
    return model


def _downloaded(name: str | Path, revision: str | None) -> Path:
    return Path(cached_file(name, "config.json", revision=revision, local_files_only=True) or "").parent


def _is_decoder(config: PreTrainedConfig) -> bool:
    if config.is_encoder_decoder:
        return False
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    # transformers gives encoders such as BERT a causal head too, whatever they were trained for.
    return type(config) not in MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_decoder", False)
