"""Remembers what inspecting a model found, so that a command which loads no weights imports no torch."""

import hashlib
import json
import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from prefixflow.engine.child import Child, ChildDied
from prefixflow.engine.footprint import Footprint
from prefixflow.pipeline.backends.engine.inspection import Facts, Question, inspect
from prefixflow.pipeline.store.durable import durable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_VERSION, _MOST = 1, 16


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
    file = cache / "models" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    with suppress(Exception):  # It is missing or damaged, and the tokenizers library raises nothing more particular.
        return _restored(json.loads(file.read_bytes()))
    if apart:
        with suppress(ChildDied, OSError), Child() as child:
            if stored := child.call(partial(_inspected, asked)):
                _store(file, stored, asked, versions)
                return _restored(stored)
    found = inspect(asked)
    _store(file, _as_stored(*found), asked, versions)
    return found


def _cards() -> list[str]:
    return sorted(str(path) for pattern in ("nvidia*", "kfd", "dxg") for path in Path("/dev").glob(pattern))


def _inspected(asked: Question) -> dict[str, Any] | None:
    return _as_stored(*inspect(asked))


def _as_stored(facts: Facts, tokenizer: "PreTrainedTokenizerFast") -> dict[str, Any] | None:
    """None unless it comes back the same."""
    keys = {"chat_template": tokenizer.chat_template, **tokenizer.special_tokens_map}
    with suppress(Exception):  # A tokenizer may have parts in Python.
        stored = {"facts": asdict(facts), "keys": keys, "tokenizer": tokenizer.backend_tokenizer.to_str()}
        copy = _restored(stored)[1]
        is_same = (
            copy.backend_tokenizer.to_str() == stored["tokenizer"]
            and copy.special_tokens_map == tokenizer.special_tokens_map
        )
        if is_same and type(copy).apply_chat_template is type(tokenizer).apply_chat_template:
            return stored
    return None


def _restored(stored: dict[str, Any]) -> tuple[Facts, "PreTrainedTokenizerFast"]:
    from transformers import PreTrainedTokenizerFast

    facts = Facts(**stored["facts"] | {"footprint": Footprint(**stored["facts"]["footprint"])})
    return facts, PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(stored["tokenizer"]), **stored["keys"]
    )


def _store(file: Path, stored: dict[str, Any] | None, asked: Question, versions: Sequence[str | None]) -> None:
    if stored is None or stored["facts"]["commit"] not in (None, versions[0]):
        return
    # A card whose driver is broken today must be looked for again tomorrow.
    if stored["facts"]["device"] == "cpu" != asked.device and (_cards() or sys.platform == "win32"):
        return
    with suppress(OSError):  # The next command inspects the model again.
        for folder in (file.parent.parent, file.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with durable(file) as written:
            written.write(json.dumps(stored).encode())
        for old in sorted(file.parent.glob("*.json"), key=lambda path: path.stat().st_mtime)[:-_MOST]:
            old.unlink()
