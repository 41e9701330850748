"""Where a run folder is kept."""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefixflow.pipeline.store.remote import RemotePlace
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

    def publish(self) -> None:
        """Make what is in `path` last."""


Place = LocalPlace | RemotePlace


def open_place(name: str, date: datetime.date) -> Place:
    located = locate(name, date)
    return RemotePlace(located) if isinstance(located, Url) else LocalPlace(located)
