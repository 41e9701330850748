import json

from prefixflow.engine.doctor import report
from tests.engine.doctor.stand_ins import checks, falls_back, passes, raises


def test_a_slower_path_is_named_and_is_no_failure(prefixflow, monkeypatch):
    monkeypatch.setattr(report, "CHECKS", checks(passes, falls_back))
    status, out, _ = prefixflow("doctor", "--model", "team/model", "--device", "cpu")
    assert status == 0
    assert "team/model on cpu" in out and "On a slower path: falls_back." in out


def test_a_failed_check_gives_exit_status_1(prefixflow, monkeypatch):
    monkeypatch.setattr(report, "CHECKS", checks(raises, passes))
    status, out, _ = prefixflow("doctor", "--json")
    assert status == 1
    assert [check["status"] for check in json.loads(out)["checks"]] == ["failed", "ok"]
