"""A local copy of a run folder in an object store, and the order of writes that keeps the stored one resumable."""

from collections.abc import Callable
from itertools import filterfalse
from pathlib import Path

from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.store import lease
from prefixflow.pipeline.store.folder import NEXT
from prefixflow.pipeline.urls import Url

_Version = tuple[int, int, int]


class Mirror:
    def __init__(self, url: Url, path: Path) -> None:
        self._url, self._path = url, path
        self._stored: dict[str, _Version | None] = {}
        """The local version of each file in the store. None while an upload may have left a part of it."""

    def download(self, is_wanted: Callable[[str], bool] = bool) -> None:
        """The files at the top, the `work` folder and any replacement. Other folders are not the run's."""
        below = (f"{folder}/{name}" for folder in ("work", NEXT) for name in (self._url / folder).names(recursive=True))
        names = [*self._url.names(), *below]
        files = (name for name in names if not name.endswith("/") and not name.startswith(lease.PREFIX))
        for name in counting(filter(is_wanted, files), "Downloading the run", "files"):
            (self._url / name).download(self._path / name)
        self._stored = dict(self._versions())

    def upload(self) -> None:
        """A .json file vouches for other files, so it is never in the store without them. Safe to call again."""
        local = self._versions()
        changed = [name for name in local if local[name] != self._stored.get(name)]
        gone = [name for name in self._stored if name not in local]
        # run.json stays until it is replaced: without it, the folder would not be known as a run's.
        outdated = [name for name in [*gone, *changed] if name in self._stored and name != "run.json"]
        for name in reversed(_markers(outdated)):
            self._delete(name)
        for name in filterfalse(_is_marker, changed):
            self._upload(name, local[name])
        for name in filterfalse(_is_marker, gone):
            self._delete(name)
        for name in _markers(changed):
            self._upload(name, local[name])

    def _versions(self) -> dict[str, _Version]:
        files = {file: file.stat() for file in self._path.rglob("*") if file.suffix != ".partial" and file.is_file()}
        return {
            file.relative_to(self._path).as_posix(): (stat.st_ino, stat.st_mtime_ns, stat.st_size)
            for file, stat in sorted(files.items())
        }

    def _upload(self, name: str, version: _Version) -> None:
        self._stored[name] = None
        (self._url / name).upload(self._path / name)
        self._stored[name] = version

    def _delete(self, name: str) -> None:
        (self._url / name).delete()
        del self._stored[name]


def _is_marker(name: str) -> bool:
    return name.endswith(".json")


def _markers(names: list[str]) -> list[str]:
    """In the order in which a run writes them."""
    return sorted(filter(_is_marker, names), key=lambda name: (name.endswith("summary.json"), name))
