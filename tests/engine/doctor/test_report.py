import json
import subprocess
import sys
from pkgutil import resolve_name

import pytest

from prefixflow.engine.doctor import report
from prefixflow.engine.doctor.checks import CHECKS
from prefixflow.engine.doctor.findings import Subject
from tests.engine.doctor.stand_ins import checks, crashes, falls_back, hangs, passes, raises, tells_secrets


def test_a_check_that_raises_crashes_or_hangs_hides_no_other(monkeypatch, capsys):
    listed = [*checks(passes, raises, crashes), *checks(hangs, seconds=1), *checks(falls_back)]
    monkeypatch.setattr(report, "CHECKS", listed)
    assert not report.print_report(Subject(), as_json=True)
    printed = json.loads(capsys.readouterr().out)
    first, raised, crashed, hung, last = printed["checks"]
    assert [check["status"] for check in printed["checks"]] == ["ok", "failed", "failed", "failed", "slower"]
    assert not printed["passed"] and first["figures"]["pid"] != last["figures"]["pid"]
    assert raised["lines"][0] == "RuntimeError: an illegal memory access"
    assert all(words in " ".join(crashed["lines"]) for words in ("SIGSEGV", "the driver's last words", "in crashes"))
    assert hung["lines"][0] == "no result in 1 s"
    assert last["lines"][-1] == "The kernel is broken. Using another."


@pytest.mark.parametrize("as_json", [False, True])
def test_nothing_private_is_printed(as_json, monkeypatch, capfd, tmp_path):
    for name, value in {"HOME": str(tmp_path / "home"), "LOGNAME": "a_user", "HF_TOKEN": "dummy-value"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(report, "CHECKS", checks(tells_secrets))
    report.print_report(Subject(str(tmp_path / "client" / "tuned")), as_json)
    printed, errors = capfd.readouterr()
    assert "OSError: tuned/config.json ~/x /scratch/USER *** https://hub/m" in printed
    assert "sig=" not in printed and str(tmp_path) not in printed and not errors


def test_a_device_that_is_not_there_is_said_once(monkeypatch, capsys):
    monkeypatch.setattr(report, "run_check", lambda check, subject: resolve_name(check.function)(subject))
    assert not report.print_report(Subject(device="gpu"), as_json=True)
    machine, *others = json.loads(capsys.readouterr().out)["checks"]
    assert machine["status"] == "failed" and "unknown device 'gpu'" in machine["lines"][-1]
    assert {check["status"] for check in others} == {"skipped"}


def test_every_check_names_a_function():
    assert all(callable(resolve_name(check.function)) for check in CHECKS)


def test_the_module_runs_without_torch_in_its_own_process(pytestconfig):
    code = """
import runpy, sys
from prefixflow.engine.doctor import report
from tests.engine.doctor.stand_ins import checks, passes, raises
report.CHECKS = checks(passes, raises)
try:
    runpy.run_module("prefixflow.engine.doctor", run_name="__main__")
finally:
    print("torch" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", code, "--model", "m", "--device", "d"],
        capture_output=True,
        text=True,
        cwd=pytestconfig.rootpath,
    )
    assert done.returncode == 1 and done.stdout.endswith("False\n")
    assert "m on d" in done.stdout and "Failed: raises." in done.stdout


@pytest.mark.gpu
def test_a_card_passes_every_check(capsys):
    assert report.print_report(Subject(), as_json=False), capsys.readouterr().out
