"""A model or an adapter in a folder, known by its contents alone."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

from prefixflow.pipeline.errors import JobError

logger = logging.getLogger(__name__)

Kind = Literal["model", "adapter"]
Stamp = tuple[int, ...]

_SUFFIXES = {"adapter": {".json", ".safetensors", ".model", ".jinja"}}
_SUFFIXES["model"] = _SUFFIXES["adapter"] | {".bin"}
_ALSO_READ = ("merges.txt", "vocab.txt", "*.tiktoken", "additional_chat_templates/*.jinja")
"""Other subfolders do not count: they hold checkpoints, other formats and the like, which are never loaded."""
_LARGE_BYTES, _SLOW_BYTES = 16 << 20, 1 << 30
_SETTLED_SECONDS = 2
"""A file that is newer could change again within one tick of its file system's clock."""
_MEMO_VERSION = 1
_SAMPLES, _SAMPLE_BYTES = 256, 4096


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    kind: Kind
    has_code: bool
    cache: Path
    """Where the digests of large files are remembered, so that gigabytes are read once and not by every command."""
    version: str = ""
    former_version: str = ""
    """What earlier releases stored it under, from its files' names, sizes, times and samples."""

    @classmethod
    def find(cls, name: str | None, kind: Kind, has_code: bool, cache: Path) -> Self | None:
        """None unless `name` is a folder. Raises `JobError`."""
        if not name or not Path(name).is_dir():
            return None
        folder = cls(Path(name), kind, has_code, cache)
        with folder._reading():
            return replace(folder, version=folder._digest(), former_version=folder._listing_digest())

    def is_current(self) -> bool:
        """Whether its files are still those of its version."""
        return self._digest() == self.version

    def original_among(self, names: Iterable[str]) -> Self:
        """Itself if it is among them, or else the first of these folders that it is a copy of."""
        for path in sorted(filter(Path.is_absolute, map(Path, names)), key=lambda path: path != self.path):
            with suppress(OSError, JobError):
                other = replace(self, path=path)
                is_alike = other._listing_digest(with_times=False) == self._listing_digest(with_times=False)
                if is_alike and other._digest() == self.version:
                    return replace(other, former_version=other._listing_digest())
        return self

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JobError(f"cannot load {self.kind} {self.path}: {error}") from None

    def _top_files(self) -> list[Path]:
        suffixes = _SUFFIXES[self.kind] | ({".py"} if self.has_code else set())
        return sorted(path for path in self.path.glob("*") if path.suffix in suffixes and path.is_file())

    def _files(self) -> list[Path]:
        files = self._top_files()
        for pattern in (*_ALSO_READ, *(["**/*.py"] if self.has_code else [])):
            files += self.path.glob(pattern)
        for index in self.path.glob("*.index*.json"):
            with suppress(ValueError, LookupError, TypeError, AttributeError):  # Loading says what is wrong with it.
                files += [self.path / shard for shard in set(json.loads(index.read_bytes())["weight_map"].values())]
        return sorted(filter(Path.is_file, set(files)))

    def _stamps(self) -> dict[Path, Stamp]:
        with self._reading():
            return {path: _stamp(path) for path in self._files()}

    def _digest(self) -> str:
        with self._reading(), ThreadPoolExecutor() as pool:
            files = self._files()
            digests = pool.map(partial(_file_digest, cache=self.cache), files)
            names = (path.as_posix().removeprefix(f"{self.path.as_posix()}/") for path in files)
            named = sorted(zip(names, digests, strict=True))
        return hashlib.sha256(json.dumps(named).encode()).hexdigest()[:40]

    def _listing_digest(self, *, with_times: bool = True) -> str:
        digest = hashlib.sha256()
        for path in self._top_files():
            status = path.stat()
            digest.update(ascii((path.name, status.st_size, status.st_mtime_ns * with_times)).encode())
            with path.open("rb") as file:
                for start in range(0, status.st_size, max(_SAMPLE_BYTES, status.st_size // _SAMPLES)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:40]


@contextmanager
def unchanged(folders: Sequence[ModelFolder]) -> Iterator[None]:
    """Raises `JobError` unless what is loaded of them within it is their version, whole."""
    stamps = [folder._stamps() for folder in folders]
    yield
    for folder, before in zip(folders, stamps, strict=True):
        if folder._digest() != folder.version or folder._stamps() != before:
            raise JobError(
                f"the files of the {folder.kind} {folder.path} have changed since the run began. "
                "Put the old ones back to resume it, or start a new run once the new ones are whole."
            )


def _stamp(path: Path) -> Stamp:
    """Any write changes it: unlike the time of modification, that of the last change of status cannot be set back."""
    with path.open("rb") as file:  # On NFS, only opening a file brings its status up to date.
        status = os.fstat(file.fileno())
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _file_digest(path: Path, cache: Path) -> str:
    size, *_, changed = stamp = _stamp(path)
    is_worth_keeping = size >= _LARGE_BYTES and changed < (time.time() - _SETTLED_SECONDS) * 1e9
    memo, seen = cache / "digests" / hashlib.sha256(bytes(path)).hexdigest()[:32], [_MEMO_VERSION, *stamp]
    if is_worth_keeping:
        with suppress(OSError, ValueError, TypeError):
            *remembered, digest = json.loads(memo.read_bytes())
            if remembered == seen:
                return str(digest)
    if size >= _SLOW_BYTES:
        logger.info("Reading %s once, to know the model by its contents.", path)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_worth_keeping:
        with suppress(OSError):  # The next command reads the file again.
            for folder in (cache, memo.parent):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            memo.write_text(json.dumps([*seen, digest]))
    return digest
