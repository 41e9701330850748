"""A file or folder in an object store, through pyarrow's file systems, or a database's address."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from shutil import copyfileobj
from typing import Self
from urllib.parse import parse_qsl, quote, unquote

import pyarrow as pa
from pyarrow.fs import FileSelector, FileSystem, FileType

from prefixflow.pipeline.errors import JobError

# Not urlsplit: a secret key may hold a slash, and a glob a question mark.
_URL = re.compile(
    r"(?!file://)(?P<scheme>[a-z][a-z0-9+]+)://(?:(?P<login>[^/:@]*:[^@?]*)@)?(?P<location>.*?)(?:\?(?P<query>\w+=.*))?",
    re.DOTALL,
)
_DATABASE = re.compile(
    r"(?P<scheme>postgres(?:ql)?)(?:\+\w+)?://(?:(?P<login>(?:(?!\?\w+=).)*)@)?(?P<location>.*?)(?:\?(?P<query>.*))?",
    re.DOTALL,
)
"""A password may hold an @, and a database's name hardly does."""
_PLAIN_SETTINGS = {"endpoint_override", "region", "retry_limit_seconds", "scheme", "host", "port", "sslmode"}
_WITHOUT_FOLDERS = {"abfs", "gcs", "s3"}
_CHUNK_BYTES = 8 << 20
_GCS_RETRY_SECONDS = 10
"""pyarrow takes wrong credentials for a fault that may pass, and by default tries for 15 minutes."""
_connect = lru_cache(maxsize=16)(FileSystem.from_uri)


@dataclass(frozen=True, repr=False)
class Url:
    """Prints without its login and its query, which may hold credentials. Its operations raise `OSError`."""

    scheme: str
    location: str
    login: str = ""
    query: str = ""

    @classmethod
    def parse(cls, name: object) -> Self | None:
        """None for anything else, such as a local path."""
        if isinstance(name, cls):
            return name
        if isinstance(name, str) and (match := _DATABASE.fullmatch(name) or _URL.fullmatch(name)):
            return cls(match["scheme"], match["location"].rstrip("/"), match["login"] or "", match["query"] or "")
        return None

    def __repr__(self) -> str:
        return f"{self.scheme}://{self.location}"

    def __truediv__(self, name: str) -> Self:
        return replace(self, location=f"{self.location}/{name}")

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, location=self.location.rpartition("/")[0])

    @property
    def is_database(self) -> bool:
        return self.scheme in ("postgres", "postgresql")

    @property
    def in_full(self) -> str:
        login = quote(self.login, safe=":%") if self.is_database else self.login
        return f"{self.scheme}://{login and f'{login}@'}{self.location}{self.query and f'?{self.query}'}"

    @property
    def may_hold_credentials(self) -> bool:
        return bool(":" in self.login or {key for key, _ in parse_qsl(self.query)} - _PLAIN_SETTINGS)

    @property
    def without_password(self) -> Self:
        """Of a database."""
        query = "&".join(pair for pair in self.query.split("&") if "password" not in pair.partition("=")[0])
        return replace(self, login=self.login.partition(":")[0], query=query)

    def contains(self, other: "Url") -> bool:
        return f"{other}/".startswith(f"{self}/")

    def is_file(self) -> bool:
        store, path = self._resolve()
        return store.get_file_info(path).type == FileType.File

    def age(self) -> float:
        """The seconds since the file was written, by this machine's clock."""
        store, path = self._resolve()
        return time.time() - (store.get_file_info(path).mtime_ns or 0) / 1e9

    def names(self, recursive: bool = False) -> list[str]:
        """What is in this folder, if there is one. A folder's name ends with a slash."""
        store, path = self._resolve()
        # On GCS, pyarrow lists a folder only if it has a marker object, and most tools write none.
        is_deep = recursive or store.type_name == "gcs"
        found = store.get_file_info(FileSelector(path, allow_not_found=True, recursive=is_deep))
        names = {info.path.removeprefix(f"{path}/") + "/" * (info.type == FileType.Directory) for info in found}
        if not recursive:
            names = {"".join(name.partition("/")[:2]) for name in names}
        # A key may spell a path that would lead out of the folder that it is copied to.
        return sorted(name for name in names if not name.startswith("/") and ".." not in name.split("/"))

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def open(self) -> pa.NativeFile:
        store, path = self._resolve()
        return store.open_input_file(path)

    def write_bytes(self, content: bytes) -> None:
        with self._create() as file:
            file.write(content)

    def download(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self.open() as source, target.open("wb") as file:
            copyfileobj(source, file, _CHUNK_BYTES)

    def upload(self, source: Path) -> None:
        with source.open("rb") as file, self._create() as target:
            copyfileobj(file, target, _CHUNK_BYTES)

    def move_to(self, target: "Url") -> None:
        """A reader there finds the old file or this one, whole."""
        (store, path), (_, new) = self._resolve(), target._resolve()
        if store.type_name in _WITHOUT_FOLDERS:
            store.copy_file(path, new)
            self.delete()
        else:
            store.move(path, new)

    def delete(self) -> None:
        store, path = self._resolve()
        try:
            store.delete_file(path)
        except OSError:
            # It may be gone already. And pyarrow goes on to write a marker for its folder, which some servers refuse.
            if self.is_file():
                raise

    @contextmanager
    def reaching(self, verb: str) -> Iterator[None]:
        """Turns a fault of the store into a `JobError`."""
        try:
            yield
        except OSError as error:
            raise JobError(f"cannot {verb} {self}: {self.cause(error)}") from None

    def cause(self, error: Exception) -> str:
        """The store's own words, which may quote the URL."""
        message = str(error)
        passwords = [value for key, value in parse_qsl(self.query) if "password" in key]
        for secret in filter(None, [self.query, *passwords, *self.login.split(":", 1)[self.is_database :]]):
            for spelling in (quote(unquote(secret), safe=""), secret, unquote(secret)):
                message = message.replace(spelling, "...")
        return message

    def _create(self) -> pa.NativeFile:
        store, path = self._resolve()
        if store.type_name not in _WITHOUT_FOLDERS:
            store.create_dir(path.rpartition("/")[0])
        return store.open_output_stream(path, compression=None)

    def _resolve(self) -> tuple[FileSystem, str]:
        try:
            if self.scheme == "hf" or self.scheme.startswith("fsspec+"):
                return FileSystem.from_uri(self.in_full)
            # One client serves a whole bucket, and a key needs no escaping.
            bucket, _, key = self.location.partition("/")
            login = quote(unquote(self.login), safe=":")
            query = self.query
            if self.scheme in ("gs", "gcs") and "retry_limit_seconds=" not in query:
                query = f"{query}&retry_limit_seconds={_GCS_RETRY_SECONDS}".lstrip("&")
            store, root = _connect(replace(self, location=bucket, login=login, query=query).in_full)
        except (ImportError, ValueError, pa.ArrowNotImplementedError) as error:
            raise JobError(f"cannot use {self}: {self.cause(error)}") from None
        return store, "/".join(filter(None, [root.rstrip("/"), key]))


def without_credentials(name: str) -> str:
    url = Url.parse(name)
    return str(url) if url and url.may_hold_credentials else name
