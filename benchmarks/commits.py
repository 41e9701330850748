"""Runs a Python program on another commit's prefixflow, for a comparison in one run."""

import os
import subprocess
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.errors import BenchmarkError

_ROOT = Path(__file__).parent.parent
_PACKAGES = ("cli", "flows", "pipeline", "engine")


@contextmanager
def environment_of(commit: str) -> Iterator[dict[str, str]]:
    """The variables under which `import prefixflow` finds that commit. The libraries are those installed here."""
    command = ["git", "archive", "--prefix=prefixflow/", commit, *_PACKAGES]
    archive = subprocess.run(command, cwd=_ROOT, capture_output=True, check=False)
    if archive.returncode:
        raise BenchmarkError(f"cannot check out {commit}: {archive.stderr.decode().strip()}")
    with TemporaryDirectory() as folder, tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
        yield os.environ | {"PYTHONPATH": folder}
