"""What is known of the model before its weights load."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from prefixflow.engine.errors import EngineError
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.models.folder import ModelFolder
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.prompts.end_tokens import missing_end_tokens
from prefixflow.pipeline.validation import user_path

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast

    from prefixflow.engine.models.adapter import Adapter

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_GPU_FLOPS, _CORE_FLOPS = 1e14, 3e10


@dataclass(frozen=True)
class ModelInfo:
    name: str
    """A hub name, or the absolute path of a folder."""
    commit: str | None
    """The hub commit. Weights load from it, even if the branch has moved since."""
    version: str
    """Changes whenever the model does: the commit, or a hash of the folder's contents."""
    adapter: "Adapter | None"
    adapter_version: str | None
    folders: tuple[ModelFolder, ...]
    """Those of the two that are not from the hub, and so can be overwritten."""
    options: dict[str, Any] = field(repr=False)
    """The job's `model_options`, which may hold a token."""
    device: str
    dtype: str
    window: int | None
    kv_bytes_per_token: int
    tokens_per_second: float
    """A rough guess, good for sizing shards and nothing else."""
    tokenizer: "PreTrainedTokenizerFast"
    end_tokens: frozenset[int]
    """Each ends an answer or a label."""
    added_end_tokens: frozenset[int]
    """Those of them that the model's own settings lack. Answers depend on them; KV does not."""

    def known_as(self, versions: Mapping[str, str]) -> Self:
        """With other names for the versions of its folders."""
        adapter = self.adapter_version and versions.get(self.adapter_version, self.adapter_version)
        return replace(self, version=versions.get(self.version, self.version), adapter_version=adapter)

    @property
    def stored_options(self) -> dict[str, Any]:
        """Without the token, which changes no answer, and in one order."""
        public = {key: value for key, value in self.options.items() if key != "token"}
        return dict(json.loads(json.dumps(public, sort_keys=True, default=str)))

    @classmethod
    def inspect(
        cls,
        name: str,
        revision: str | None,
        folder: Path,
        options: Options,
        adapter: str | None,
        model_options: dict[str, Any],
        template_options: dict[str, Any],
        cache: Path,
    ) -> Self:
        """`folder` is what a path in `name` is relative to. Raises `JobError`."""
        name = name_or_folder(name, folder, "model")
        # Before anything else is read of them, so that a worker notices any change from here on.
        has_code = bool(model_options.get("trust_remote_code"))
        own, tuned = (
            ModelFolder.find(name, "model", has_code, cache),
            ModelFolder.find(adapter, "adapter", False, cache),
        )

        # Imported here, so that a job with any other mistake is refused without waiting seconds for torch.
        import torch
        from transformers import PreTrainedTokenizerFast
        from transformers.utils.hub import cached_file

        from prefixflow.engine.models.adapter import Adapter
        from prefixflow.engine.models.config import context_window, kv_elements_per_token
        from prefixflow.engine.models.loading import check_attention, choose_device, choose_dtype, load_config
        from prefixflow.engine.models.options import ModelOptions

        try:
            # A cluster's cards are its own, and it checks them.
            is_remote = options.ray_address and options.device == "cuda"
            place = torch.device("cuda") if is_remote else choose_device(options.device)
            if not is_remote:
                check_attention(options.attention, place)
            loading = ModelOptions(model_options)
            config = load_config(name, revision, loading)
            precision = choose_dtype(options.dtype or ("bfloat16" if is_remote else None), place, config)
            tuning = Adapter.find(adapter, loading.token) if adapter else None
        except EngineError as error:
            raise JobError(str(error)) from None
        try:
            found = None if own else cached_file(name, "config.json", revision=revision, token=loading.token)
            commit = Path(found).parent.name if found else None
            tokenizer = _load_tokenizer(name, commit, tuning, config, loading.hub)
        except Exception as error:  # Each tokenizer format raises its own kind.
            owner = f"{name} with the adapter {tuning.name}" if tuning else name
            raise JobError(f"cannot load the tokenizer of {owner}: {error}") from None
        if not isinstance(tokenizer, PreTrainedTokenizerFast) or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise JobError(f"model {name} has no tokenizer.json, or other files from which one can be made")

        text = config.get_text_config()
        named = _named_end_tokens(name, commit, config, loading.token)
        if tokenizer.eos_token_id is not None and (tuning or not named):  # An adapter may have learnt another.
            named.add(tokenizer.eos_token_id)
        missing = missing_end_tokens(named, tokenizer, template_options)
        added = frozenset(token for token in missing if tuning or token < getattr(text, "vocab_size", token + 1))
        flops_per_token = 24 * getattr(text, "num_hidden_layers", 32) * getattr(text, "hidden_size", 4096) ** 2
        flops = _GPU_FLOPS if place.type == "cuda" else _CORE_FLOPS * max(1, (os.cpu_count() or 1) // options.workers)
        return cls(
            name=name,
            commit=commit,
            version=own.version if own else str(commit),
            adapter=tuning,
            adapter_version=tuned.version if tuned else tuning.commit if tuning else None,
            folders=tuple(filter(None, (own, tuned))),
            options=model_options,
            device=str(place),
            dtype=str(precision).removeprefix("torch."),
            window=context_window(config),
            kv_bytes_per_token=kv_elements_per_token(config) * precision.itemsize,
            tokens_per_second=flops / flops_per_token,
            tokenizer=tokenizer,
            end_tokens=added | named,
            added_end_tokens=added,
        )


def name_or_folder(name: str, folder: Path, key: str) -> str:
    """The absolute path if `name` is a folder, seen from `folder`. Otherwise it is a hub name."""
    path = folder / user_path(name)
    if path.is_dir():
        return str(path.resolve())
    if name.startswith((".", "/", "~")) or name.partition("@")[0].count("/") > 1:
        raise JobError(f"{key}: there is no folder {path}")
    return name


def _load_tokenizer(
    name: str, commit: str | None, adapter: "Adapter | None", config: "PreTrainedConfig", hub: dict[str, Any]
) -> Any:
    """The model's, but for what the adapter brings: a whole tokenizer, a chat template, or both."""
    from transformers import AutoTokenizer

    own = AutoTokenizer.from_pretrained(name, revision=commit, **hub)
    if adapter is None:
        return own
    if any(map(adapter.file, _VOCABULARIES)):
        brought = AutoTokenizer.from_pretrained(adapter.name, revision=adapter.commit, config=config, **hub)
        brought.chat_template = brought.chat_template or own.chat_template
        return brought
    if template := adapter.file("chat_template.jinja"):
        own.chat_template = template.read_text(encoding="utf-8")
    elif settings := adapter.file("tokenizer_config.json"):
        own.chat_template = json.loads(settings.read_bytes()).get("chat_template") or own.chat_template
    return own


def _named_end_tokens(name: str, commit: str | None, config: "PreTrainedConfig", token: str | None) -> set[int]:
    """Those of the generation config, or else of the config."""
    from transformers.utils.hub import cached_file

    named = getattr(config, "eos_token_id", None)
    with suppress(OSError, ValueError):  # transformers, too, does without the file.
        if file := cached_file(name, "generation_config.json", revision=commit, token=token):
            named = json.loads(Path(file).read_bytes()).get("eos_token_id")
    if named is None:
        named = getattr(config.get_text_config(), "eos_token_id", None)
    return set([named] if isinstance(named, int) else named or ())
