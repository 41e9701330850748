"""A LoRA adapter: found, checked and applied through peft."""

import json
import textwrap
from copy import deepcopy
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

from prefixflow.engine.errors import EngineError

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_UNSUPPORTED = {
    "alora_invocation_tokens": "an activated LoRA, under which a token's keys depend on what follows it",
    "arrow_config": "a router over other adapters",
    "layer_replication": "a LoRA that adds layers",
    "megatron_config": "a LoRA for Megatron's layers",
}


@dataclass(frozen=True)
class Adapter:
    name: str
    """A hub name or a folder."""
    commit: str | None
    folder: Path
    """Holds its config and its weights."""
    token: str | None = field(repr=False)

    @classmethod
    def find(cls, given: str | Path, token: str | None) -> Self:
        """From a folder, `owner/name` or `owner/name@revision`. Reads no weights."""
        if find_spec("peft") is None:
            raise EngineError("'adapter' needs peft: pip install 'prefixflow[adapters]'")
        is_local = Path(given).is_dir()
        name, _, revision = (str(given), "", "") if is_local else str(given).partition("@")
        if (config := _fetch(name, _CONFIG, revision or None, token)) is None:
            place = "in this folder" if is_local else "on the hub under this name, and it is no folder"
            raise EngineError(f"adapter {given}: found no {_CONFIG} {place}")
        _check_kind(name, config)
        adapter = cls(name, None if is_local else config.parent.name, config.parent, token)
        if adapter.file(_WEIGHTS) is None:
            raise EngineError(
                f"adapter {name} has no {_WEIGHTS}. An adapter_model.bin is a pickle, which can run code and is "
                "never loaded: save the adapter again with peft's save_pretrained"
            )
        return adapter

    @property
    def pinned(self) -> str:
        """What finds this very adapter again, on any machine."""
        return f"{self.name}@{self.commit}" if self.commit else self.name

    def file(self, name: str) -> Path | None:
        return _fetch(self.name, name, self.commit, self.token)

    def apply(self, model: PreTrainedModel) -> PreTrainedModel:
        """Changes `model`: its weights where merging is exact, or else its layers."""
        try:
            tuned = _load(model, str(self.folder))
            merges = _merges_exactly(model, tuned)
            adapted: PreTrainedModel = tuned.merge_and_unload(safe_merge=True) if merges else tuned.get_base_model()
        except Exception as error:  # The file format, peft and torch each raise their own kind.
            cause = textwrap.shorten(str(error), 400)  # It may list every tensor.
            raise EngineError(f"cannot load adapter {self.name} into {model.name_or_path}: {cause}") from error
        return adapted

    def would_merge(self, model: PreTrainedModel) -> bool:
        """Reads no weights, so `model` may be on the meta device. It stays as it is."""
        from peft import LoraConfig, PeftModel

        twin = deepcopy(model)
        config = LoraConfig.from_pretrained(str(self.folder))
        return _merges_exactly(twin, PeftModel(twin, config, low_cpu_mem_usage=True))


def has_adapter_layers(module: nn.Module) -> bool:
    return any(type(part).__module__.startswith("peft.") for part in module.modules())


def _fetch(name: str, file: str, revision: str | None, token: str | None) -> Path | None:
    try:
        path = cached_file(name, file, revision=revision, token=token, _raise_exceptions_for_missing_entries=False)
    except Exception as error:  # The hub and its client each raise their own kind.
        raise EngineError(f"cannot load adapter {name}: {error}") from error
    return Path(path) if path else None


def _check_kind(name: str, file: Path) -> None:
    try:
        config = dict(json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise EngineError(f"cannot read {_CONFIG} of adapter {name}: {error}") from error
    if (kind := config.get("peft_type")) != "LORA":
        raise EngineError(f"adapter {name} is of type {kind}, and only LORA is supported")
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
        raise EngineError(f"adapter {name} was trained for {task}, not for CAUSAL_LM")
    for key, meaning in _UNSUPPORTED.items():
        if config.get(key):
            raise EngineError(f"adapter {name} sets {key}: it is {meaning}, and is not supported")


def _load(model: PreTrainedModel, folder: str) -> Any:
    """As `PeftModel.from_pretrained`, which only warns of tensors that are missing or have no place."""
    from peft import LoraConfig, PeftModel, load_peft_weights

    _fit_vocabulary(model, load_peft_weights(folder, device="cpu"))
    tuned = PeftModel(model, LoraConfig.from_pretrained(folder))
    renamed = getattr(model, "_checkpoint_conversion_mapping", None)
    report = tuned.load_adapter(
        folder, "default", torch_device=str(model.device), key_mapping=renamed, strict_adapter_check="ignore"
    )
    # peft saves resized embeddings twice, and reads only the other copy.
    if stray := [key for key in report.unexpected_keys if ".modules_to_save." not in key]:
        raise EngineError(f"the model has no place for {stray[0]} ({len(stray)} such tensors)")
    if missing := report.missing_keys:
        raise EngineError(f"it has no weights for {missing[0]} ({len(missing)} tensors are missing)")
    return tuned


def _fit_vocabulary(model: PreTrainedModel, weights: dict[str, torch.Tensor]) -> None:
    """A fine-tune that added tokens brings its whole embeddings and head, with more rows than the model's."""
    saved = {key.replace(".base_layer", ""): weight for key, weight in weights.items()}
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [saved.get(f"base_model.model.{name}.weight") for name, part in model.named_modules() if part in ends]
    rows = [len(table) for table in tables if table is not None]
    if len(rows) == len(ends) and rows[0] != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(rows[0], mean_resizing=False)


def _merges_exactly(model: PreTrainedModel, tuned: Any) -> bool:
    """Fewer bits would round much of a small update away, and an update to tied weights would reach both uses."""
    if model.dtype != torch.float32 or getattr(model, "is_quantized", False) or tuned.active_peft_config.lora_bias:
        return False
    ends: list[Any] = [model.get_input_embeddings(), model.get_output_embeddings()]
    return not (getattr(model.config, "tie_word_embeddings", False) and any(map(has_adapter_layers, ends)))
