"""Where a run folder is kept."""

import datetime
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.store import lease
from prefixflow.pipeline.store.folder import LOCK, MANIFEST
from prefixflow.pipeline.store.mirror import Mirror
from prefixflow.pipeline.templates.paths import locate
from prefixflow.pipeline.urls import Url


class LocalPlace:
    """A folder on this machine."""

    def __init__(self, path: Path) -> None:
        self.path = self.shown = path
        self.name = str(self.path)

    def contains(self, file: Path | Url) -> bool:
        return isinstance(file, Path) and file.resolve().is_relative_to(self.path.resolve())

    @contextmanager
    def opened(self) -> Iterator[None]:
        """While this is entered, `path` has the run's files."""
        yield

    def sync(self) -> None:
        """Make what is in `path` last."""


class RemotePlace:
    """A folder in an object store. The run works in a temporary folder that mirrors it."""

    def __init__(self, url: Url) -> None:
        self.shown, self.name = url, str(url)
        scratch = Path(tempfile.mkdtemp(prefix=f"{lease.SCRATCH}{uuid.uuid4().hex}"))
        self._remove_copy = weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        self.path = scratch / "run"
        self.path.mkdir()
        self._lease, self._mirror = lease.Lease(url, scratch), Mirror(url, self.path)

    def contains(self, file: Path | Url) -> bool:
        return isinstance(file, Url) and self.shown.contains(file)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Takes the lease and downloads the run that is there. Raises `JobError`."""
        url = self.shown
        try:
            with url.reaching("write to"):
                names = {name for name in url.names() if not name.startswith(lease.PREFIX)}
                if url.is_file() or not (names <= {LOCK} or names >= {LOCK, MANIFEST}):
                    raise JobError(f"{url} exists and is not a run folder: choose another with --output")
            with self._lease.held():
                with url.reaching("read"):
                    self._mirror.download()
                (self.path / LOCK).touch()
                yield
        finally:
            self._remove_copy()

    def sync(self) -> None:
        """Raises `OSError` if the store cannot be reached."""
        self._lease.confirm()
        self._mirror.upload()


Place = LocalPlace | RemotePlace


def open_place(name: str, date: datetime.date) -> Place:
    located = locate(name, date)
    return RemotePlace(located) if isinstance(located, Url) else LocalPlace(located)
