"""The folders in which the cache remembers what models are like."""

import shutil
from pathlib import Path

_DIGITS, _MOST = 32, 16
FACTS = "facts.json"


def memo_folder(cache: Path, key: str) -> Path:
    """`key` is a hash, in hexadecimal."""
    return cache / "models" / key[:_DIGITS]


def forget_models(cache: Path, keep: int = _MOST) -> None:
    """All but the newest. `--cache-dir` can be a folder whose `models/` has the user's own."""
    files = sorted((cache / "models").glob(f"{'[0-9a-f]' * _DIGITS}/{FACTS}"), key=lambda file: -file.stat().st_mtime)
    for file in files[keep:]:
        shutil.rmtree(file.parent, ignore_errors=True)
