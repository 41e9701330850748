"""Remembers what inspecting a model found, so that a command which loads no weights imports no torch."""

import hashlib
import json
import os
import platform
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from prefixflow.engine.child import Child, ChildDied
from prefixflow.engine.footprint import Footprint
from prefixflow.pipeline.backends.engine.inspection import Facts, Question, inspect
from prefixflow.pipeline.caches.model_memos import FACTS, forget_models, memo_folder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_VERSION = 1


def remembered(
    asked: Question, versions: Sequence[str | None], cache: Path, *, apart: bool
) -> tuple[Facts, "PreTrainedTokenizerFast"]:
    """`versions` are those of the model and any adapter, if known. With `apart`, a child process inspects it."""
    if not all(versions) or asked.model_options.get("trust_remote_code") or "torch" in sys.modules:
        return inspect(asked)
    options = {name: value for name, value in asked.model_options.items() if name not in ("token", "local_files_only")}
    machine = platform.node(), _cards(), [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET")]
    libraries = [sys.prefix, *map(version, ("prefixflow", "torch", "transformers", "tokenizers"))]
    key = json.dumps([_VERSION, asdict(asked) | {"model_options": options}, versions, machine, libraries], default=str)
    folder = memo_folder(cache, hashlib.sha256(key.encode()).hexdigest())
    if found := _restored(folder):
        return found
    if apart:
        with suppress(ChildDied, OSError), Child() as child:
            child.call(partial(_inspect_into, folder, asked, versions[0]))
        if found := _restored(folder):
            return found
    _store(folder, *(found := inspect(asked)), asked, versions[0])
    return found


def _cards() -> list[str]:
    return sorted(str(path) for pattern in ("nvidia*", "kfd", "dxg") for path in Path("/dev").glob(pattern))


def _inspect_into(folder: Path, asked: Question, commit: str | None) -> None:
    _store(folder, *inspect(asked), asked, commit)


def _restored(folder: Path) -> tuple[Facts, "PreTrainedTokenizerFast"] | None:
    """None if it is missing or damaged."""
    with suppress(Exception):  # The tokenizers library raises nothing more particular.
        stored, file = json.loads((folder / FACTS).read_bytes()), folder / "tokenizer.json"
        if stored["checksum"] == _checksum(stored["facts"], stored["keys"], file):
            from transformers import PreTrainedTokenizerFast

            facts = Facts(**stored["facts"] | {"footprint": Footprint(**stored["facts"]["footprint"])})
            return facts, PreTrainedTokenizerFast(tokenizer_file=str(file), **stored["keys"])
    return None


def _checksum(facts: dict[str, Any], keys: dict[str, Any], tokenizer: Path) -> str:
    return hashlib.sha256(json.dumps([facts, keys]).encode() + tokenizer.read_bytes()).hexdigest()


def _store(
    folder: Path, facts: Facts, tokenizer: "PreTrainedTokenizerFast", asked: Question, commit: str | None
) -> None:
    """Only what comes back the same is kept. Otherwise the next command inspects the model again."""
    # A card whose driver is broken today must be looked for again tomorrow.
    has_lost_card = facts.device == "cpu" != asked.device and (_cards() or sys.platform == "win32")
    if has_lost_card or facts.commit not in (None, commit):
        return
    with suppress(Exception):  # The cache may be read-only, and a tokenizer may have parts in Python.
        for each in (folder.parent.parent, folder.parent):
            each.mkdir(0o700, parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            (new := Path(scratch, "new")).mkdir()
            tokenizer.backend_tokenizer.save(str(file := new / "tokenizer.json"), pretty=False)
            own, keys = asdict(facts), {"chat_template": tokenizer.chat_template, **tokenizer.special_tokens_map}
            stored = {"format_version": _VERSION, "facts": own, "keys": keys, "checksum": _checksum(own, keys, file)}
            (new / FACTS).write_text(json.dumps(stored))
            if (restored := _restored(new)) and _is_same(restored[1], tokenizer):
                shutil.rmtree(folder, ignore_errors=True)
                new.rename(folder)
        forget_models(folder.parent.parent)


def _is_same(copy: "PreTrainedTokenizerFast", tokenizer: "PreTrainedTokenizerFast") -> bool:
    return (
        copy.backend_tokenizer.to_str() == tokenizer.backend_tokenizer.to_str()
        and copy.special_tokens_map == tokenizer.special_tokens_map
        and type(copy).apply_chat_template is type(tokenizer).apply_chat_template
    )
