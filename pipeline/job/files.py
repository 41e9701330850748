"""The files that a job names, beside its input."""

import hashlib
from pathlib import Path

from prefixflow.pipeline.errors import JobError


class JobFiles:
    """Reads them relative to the job, and remembers their contents for the fingerprint."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.digests: dict[Path, str] = {}

    def text(self, name: str, key: str) -> str:
        path = self._folder / Path(name).expanduser()
        try:
            text = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise JobError(f"{key}: cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            raise JobError(f"{key}: {path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
        self.digests[path] = hashlib.sha256(text.encode()).hexdigest()
        return text
