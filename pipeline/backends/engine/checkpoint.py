"""What a model's files say, before its weights load."""

import datetime
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from prefixflow.pipeline.backends.engine.hub import find_commit
from prefixflow.pipeline.backends.engine.inspection import Question
from prefixflow.pipeline.backends.engine.memo import remembered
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
    from transformers import PreTrainedTokenizerFast

_DOWNLOAD_OPTIONS = ("token", "local_files_only")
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

        given = job.model_options
        commit, is_unreachable = (None, False) if own else find_commit(name, revision, given)
        asked = Question(
            name=name,
            revision=revision,
            adapter=adapter,
            model_options=(given := given | ({"local_files_only": True} if is_unreachable else {})),
            device=options.device,
            dtype=options.dtype,
            attention=options.attention,
            is_remote=bool(options.ray_address and options.device == "cuda"),
        )
        versions = [own.version if own else commit, *([tuned.version if tuned else None] if adapter else [])]
        facts, tokenizer = remembered(asked, versions, cache, apart=options.only_plans)
        named = set(facts.end_tokens)
        if tokenizer.eos_token_id is not None and (adapter or not named):  # An adapter may have learnt another.
            named.add(tokenizer.eos_token_id)
        missing = missing_end_tokens(named, tokenizer, job.chat_template_options)
        added = frozenset(token for token in missing if adapter or token < (facts.vocabulary or token + 1))
        flops = _GPU_FLOPS if "cuda" in facts.device else _CORE_FLOPS * max(1, (os.cpu_count() or 1) // options.workers)
        chat = ModelChat(tokenizer, job.chat_template_options, options.raw, today, date)
        public = {key: value for key, value in job.model_options.items() if key not in _DOWNLOAD_OPTIONS}
        model = Model(
            name=name,
            version=own.version if own else str(facts.commit),
            chat=chat,
            window=facts.window,
            tokens_per_second=flops / facts.flops_per_token,
            workers=options.workers,
            uses_branch_points=facts.is_recurrent,
            holds_kv=options.cache != "off",
            footprint=facts.footprint,
            device=facts.device,
            dtype=facts.dtype,
            adapter=facts.adapter_name,
            adapter_version=tuned.version if tuned else facts.adapter_commit,
            options=json.loads(json.dumps(public, sort_keys=True, default=str)),
            added_end_tokens=added,
            folders=tuple(filter(None, (own, tuned))),
        )
        settings = WorkerSettings(
            model=name,
            commit=facts.commit,
            adapter=facts.adapter_pinned,
            folders=model.folders,
            model_options=given,
            device=facts.device,
            dtype=facts.dtype,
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
