import sys


def test_a_run_tells_its_first_answers_failures_and_accuracy(make_job, run, capsys, monkeypatch):
    rows = {"text": ["a", None, "c", "d", "e"], "truth": ["x", "x", "x", "x", "y"]}
    job = make_job(rows, tasks={"kind": {"prompt": "{{ text }}", "labels": ["x"], "expected": "truth"}})
    run(job)
    logged = capsys.readouterr().err
    assert "1 failed (null_value), 75% right so far" in logged and "kind: x" not in logged
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run(job)
    assert capsys.readouterr().err.count("kind: x") == 3
