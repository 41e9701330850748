"""What a model's files say, before its weights load."""

import datetime
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from prefixflow.engine.errors import EngineError
from prefixflow.pipeline.backends.engine.hub import is_only_on_disk
from prefixflow.pipeline.backends.engine.tokenizer_files import load_tokenizer
from prefixflow.pipeline.backends.engine.worker import WorkerSettings
from prefixflow.pipeline.caches.database import cache_folder
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.models.folder import ModelFolder
from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.prompts.chat import ModelChat
from prefixflow.pipeline.prompts.end_tokens import missing_end_tokens
from prefixflow.pipeline.templates.paths import with_date
from prefixflow.pipeline.validation import user_path

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast

_GPU_FLOPS, _CORE_FLOPS = 1e14, 3e10


@dataclass(frozen=True)
class Checkpoint:
    model: Model
    settings: WorkerSettings
    tokenizer: "PreTrainedTokenizerFast"

    @classmethod
    def read(
        cls, name: str, folder: Path, job: Job, options: Options, date: datetime.date, today: datetime.date | None
    ) -> Self:
        """`folder` is what a path in `name` is relative to, and `today` is `ModelChat`'s. Raises `JobError`."""
        revision = job.revision if options.model in (None, job.model) else None
        adapter = job.adapter and _name_or_folder(with_date(job.adapter, date), job.folder, "adapter")
        name, cache = _name_or_folder(name, folder, "model"), cache_folder(options.cache_dir)
        # Before anything else is read of them, so that a worker notices any change from here on.
        own = ModelFolder.find(name, "model", bool(job.model_options.get("trust_remote_code")), cache)
        tuned = ModelFolder.find(adapter, "adapter", False, cache)

        # Imported here, so that a job with any other mistake is refused without waiting seconds for torch.
        import torch
        from transformers import PreTrainedTokenizerFast
        from transformers.utils.hub import cached_file

        from prefixflow.engine.models.adapter import Adapter
        from prefixflow.engine.models.config import context_window, is_recurrent
        from prefixflow.engine.models.loading import check_attention, choose_device, choose_dtype, load_config
        from prefixflow.engine.models.options import ModelOptions
        from prefixflow.engine.models.weightless import find_footprint

        given = job.model_options
        if not (own or given.get("local_files_only")) and is_only_on_disk(name, revision, given.get("token")):
            given = given | {"local_files_only": True}
        try:
            # A cluster's cards are its own, and it checks them.
            is_remote = options.ray_address and options.device == "cuda"
            place = torch.device("cuda") if is_remote else choose_device(options.device)
            if not is_remote:
                check_attention(options.attention, place)
            loading = ModelOptions(given)
            config = load_config(name, revision, loading)
            precision = choose_dtype(options.dtype or ("bfloat16" if is_remote else None), place, config)
            tuning = Adapter.find(adapter, loading.token) if adapter else None
        except EngineError as error:
            raise JobError(str(error)) from None
        try:
            found = None if own else cached_file(name, "config.json", revision=revision, **loading.download)
            commit = Path(found).parent.name if found else None
            tokenizer = load_tokenizer(name, commit, tuning, config, loading)
        except Exception as error:  # Each tokenizer format raises its own kind.
            owner = f"{name} with the adapter {tuning.name}" if tuning else name
            raise JobError(f"cannot load the tokenizer of {owner}: {error}") from None
        if not isinstance(tokenizer, PreTrainedTokenizerFast) or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise JobError(f"model {name} has no tokenizer.json, or other files from which one can be made")

        text = config.get_text_config()
        named = _named_end_tokens(name, commit, config, loading.download)
        if tokenizer.eos_token_id is not None and (tuning or not named):  # An adapter may have learnt another.
            named.add(tokenizer.eos_token_id)
        missing = missing_end_tokens(named, tokenizer, job.chat_template_options)
        added = frozenset(token for token in missing if tuning or token < getattr(text, "vocab_size", token + 1))
        flops_per_token = 24 * getattr(text, "num_hidden_layers", 32) * getattr(text, "hidden_size", 4096) ** 2
        flops = _GPU_FLOPS if place.type == "cuda" else _CORE_FLOPS * max(1, (os.cpu_count() or 1) // options.workers)
        chat = ModelChat(tokenizer, job.chat_template_options, options.raw, today, date)
        public = {key: value for key, value in job.model_options.items() if key not in loading.download}
        model = Model(
            name=name,
            version=own.version if own else str(commit),
            chat=chat,
            window=context_window(config),
            tokens_per_second=flops / flops_per_token,
            workers=options.workers,
            uses_branch_points=is_recurrent(config),
            holds_kv=options.cache != "off",
            footprint=find_footprint(config, loading, place, precision, tuning),
            device=str(place),
            dtype=str(precision).removeprefix("torch."),
            adapter=tuning.name if tuning else None,
            adapter_version=tuned.version if tuned else tuning.commit if tuning else None,
            options=json.loads(json.dumps(public, sort_keys=True, default=str)),
            added_end_tokens=added,
            folders=tuple(filter(None, (own, tuned))),
        )
        settings = WorkerSettings(
            model=name,
            commit=commit,
            adapter=tuning.pinned if tuning else None,
            folders=model.folders,
            model_options=given,
            device=str(model.device),
            dtype=str(model.dtype),
            attention=options.attention,
            kv_memory=options.kv_memory,
            share=options.cache != "off",
            tokenizer=chat.tokenizer,
            end_tokens=added | named,
        )
        return cls(model, settings, tokenizer)


def _name_or_folder(name: str, folder: Path, key: str) -> str:
    """The absolute path if `name` is a folder, seen from `folder`. Otherwise it is a hub name."""
    path = folder / user_path(name)
    if path.is_dir():
        return str(path.resolve())
    if name.startswith((".", "/", "~")) or name.partition("@")[0].count("/") > 1:
        raise JobError(f"{key}: there is no folder {path}")
    return name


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
