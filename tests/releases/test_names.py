"""A program that uses the names in a release's docs finds them in this one."""

import json
import re
import signal
from pathlib import Path
from pkgutil import resolve_name

import pytest

from prefixflow.pipeline import RunError
from tests.releases.record import job_keys, members

ROOT = Path(__file__).parents[2]


@pytest.fixture
def names(recorded):
    return json.loads((recorded / "names.json").read_text())


def test_python_names(names):
    for path, shown in names["python"].items():
        module, _, name = path.rpartition(".")
        assert name in resolve_name(module).__all__
        assert set(members(getattr(resolve_name(module), name))) >= set(shown), path


def test_commands_and_options(names, prefixflow):
    for command, options in names["options"].items():
        status, help_text, _ = prefixflow(*command.split(), "--help")
        assert status == 0 and set(re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", help_text)) >= set(options), command


def test_job_keys(names, prefixflow):
    assert set(job_keys(json.loads(prefixflow("schema").out))) >= set(names["job_keys"])


def test_error_codes(names):
    source = "".join(file.read_text() for package in ("pipeline", "engine") for file in (ROOT / package).rglob("*.py"))
    assert [code for code in names["error_codes"] if f'"{code}"' not in source] == []


def test_exit_statuses(names, release, prefixflow, monkeypatch):
    def status(table, output):
        options = ("--model", "model", "--no-prefect", "--cache", "prefix", "--kv-memory", "4MB", "--max-tokens", 2)
        return prefixflow("run", table, "-o", output, *options).status

    def stopped_by(stop):
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        monkeypatch.setattr("prefixflow.pipeline.run_job", lambda *_, **__: stop(), raising=False)
        try:
            return status("jobs/requests.jsonl", "stopped")
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def fail():
        raise RunError("the disk is full")

    Path("null.jsonl").write_text('{"prompt": "a"}\n{"prompt": null}\n')
    assert names["exit_statuses"] == {
        "finished": status("jobs/requests.jsonl", "good"),
        "wrong job": status("absent.jsonl", "wrong"),
        "failed rows": status("null.jsonl", "failed"),
        "run failed": stopped_by(fail),
        "SIGINT": stopped_by(lambda: signal.raise_signal(signal.SIGINT)),
        "SIGTERM": stopped_by(lambda: signal.raise_signal(signal.SIGTERM)),
    }
