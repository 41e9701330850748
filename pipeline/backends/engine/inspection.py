"""Asks torch and transformers about a model, without loading its weights. Importing them takes seconds."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prefixflow.engine import EngineError
from prefixflow.engine.footprint import Footprint
from prefixflow.pipeline.backends.engine.tokenizer_files import load_tokenizer
from prefixflow.pipeline.errors import JobError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast


@dataclass(frozen=True, kw_only=True)
class Question:
    name: str
    revision: str | None
    adapter: str | None
    model_options: dict[str, Any]
    device: str | None
    dtype: str | None
    attention: str
    is_remote: bool
    """Its cards are a cluster's, which checks them."""


@dataclass(frozen=True, kw_only=True)
class Facts:
    commit: str | None
    device: str
    dtype: str
    window: int | None
    vocabulary: int | None
    flops_per_token: int
    is_recurrent: bool
    end_tokens: list[int]
    footprint: Footprint
    adapter_name: str | None
    adapter_commit: str | None
    adapter_pinned: str | None


def inspect(asked: Question) -> tuple[Facts, "PreTrainedTokenizerFast"]:
    """Raises `JobError`."""
    import torch
    from transformers import PreTrainedTokenizerFast
    from transformers.utils.hub import cached_file

    from prefixflow.engine.models.adapter import Adapter
    from prefixflow.engine.models.config import context_window, is_recurrent
    from prefixflow.engine.models.loading import check_attention, choose_device, choose_dtype, load_config
    from prefixflow.engine.models.options import ModelOptions
    from prefixflow.engine.models.weightless import find_footprint

    name, revision = asked.name, asked.revision
    try:
        place = torch.device("cuda") if asked.is_remote else choose_device(asked.device)
        if not asked.is_remote:
            check_attention(asked.attention, place)
        loading = ModelOptions(asked.model_options)
        config = load_config(name, revision, loading)
        precision = choose_dtype(asked.dtype or ("bfloat16" if asked.is_remote else None), place, config)
        tuning = Adapter.find(asked.adapter, loading.token) if asked.adapter else None
    except EngineError as error:
        raise JobError(str(error)) from None
    try:
        found = None if Path(name).is_dir() else cached_file(name, "config.json", revision=revision, **loading.download)
        commit = Path(found).parent.name if found else None
        tokenizer = load_tokenizer(name, commit, tuning, config, loading)
    except Exception as error:  # Each tokenizer format raises its own kind.
        owner = f"{name} with the adapter {tuning.name}" if tuning else name
        raise JobError(f"cannot load the tokenizer of {owner}: {error}") from None
    if not isinstance(tokenizer, PreTrainedTokenizerFast) or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise JobError(f"model {name} has no tokenizer.json, or other files from which one can be made")
    text = config.get_text_config()
    facts = Facts(
        commit=commit,
        device=str(place),
        dtype=str(precision).removeprefix("torch."),
        window=context_window(config),
        vocabulary=getattr(text, "vocab_size", None),
        flops_per_token=24 * getattr(text, "num_hidden_layers", 32) * getattr(text, "hidden_size", 4096) ** 2,
        is_recurrent=is_recurrent(config),
        end_tokens=sorted(_named_end_tokens(name, commit, config, loading.download)),
        footprint=find_footprint(config, loading, place, precision, tuning),
        adapter_name=tuning.name if tuning else None,
        adapter_commit=tuning.commit if tuning else None,
        adapter_pinned=tuning.pinned if tuning else None,
    )
    return facts, tokenizer


def _named_end_tokens(name: str, commit: str | None, config: "PreTrainedConfig", hub: dict[str, Any]) -> set[int]:
    """Those of the generation config, or else of the config."""
    from transformers.utils.hub import cached_file

    named = getattr(config, "eos_token_id", None)
    with suppress(OSError, ValueError):  # transformers, too, does without the file.
        if file := cached_file(name, "generation_config.json", revision=commit, **hub):
            named = json.loads(Path(file).read_bytes()).get("eos_token_id")
    if named is None:
        named = getattr(config.get_text_config(), "eos_token_id", None)
    return set([named] if isinstance(named, int) else named or ())
