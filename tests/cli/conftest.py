import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from prefixflow.cli import main


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def prefixflow(capsys, monkeypatch, tmp_path) -> Callable[..., Finished]:
    """Run the command in this process, in an empty folder. An exception that escapes it fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # Or the command's own setting would outlive the test.
    logger = logging.getLogger("prefixflow")
    level = logger.level
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def command(*arguments: object) -> Finished:
        monkeypatch.setattr("sys.argv", ["prefixflow", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        logger.setLevel(level)
        return Finished(stopped.value.code or 0, *capsys.readouterr())

    return command


@pytest.fixture
def request_table(tmp_path) -> Callable[..., Path]:
    def write(*prompts: str | None) -> Path:
        path = tmp_path / "requests.jsonl"
        path.write_text("".join(json.dumps({"prompt": prompt, "max_tokens": 2}) + "\n" for prompt in prompts))
        return path

    return write
