import json

import pytest

from prefixflow.pipeline import RunError
from prefixflow.pipeline.run.steps import Run

HOSTILE = "[/bold] :smile: \x1b[2J\x9b0m\u202e"
SHOWN = r"[/bold] :smile: \x1b[2J\x9b0m\u202e"


@pytest.fixture
def run(prefixflow, tiny_model):
    return lambda job, *options: prefixflow("run", job, "--model", tiny_model, "--no-prefect", "-o", "out", *options)


def test_a_run_ends_with_its_first_rows_its_savings_and_its_path(run, request_table, tmp_path):
    table = request_table(*(f"Say the number {number}." for number in range(5)))
    status, out, _ = run(table)
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert status == 0
    assert "Row 2" in out and "Row 3" not in out
    assert ["saved", f"{summary['cached_tokens']:,}"] in [line.split()[:2] for line in out.splitlines()]
    assert out.endswith("results.parquet\nNext:\n  prefixflow show out\n  prefixflow report out\n")
    again = run(table, "--export", "csv", "--export", "xlsx").out
    assert "already finished" in again
    assert again.splitlines()[-5:-3] == ["Exported: out/results.csv", "Exported: out/results.xlsx"]


def test_failed_rows_exit_3_unless_they_are_allowed(run, request_table):
    table = request_table("One.", None, "Three.")
    status, out, err = run(table)
    assert status == 3
    assert "Failed rows" in out and "1 of 3 rows failed" in err
    assert run(table, "--max-failed", "50%").status == 0


def test_a_failed_run_exits_1(run, request_table, monkeypatch):
    def fail(*_):
        raise RunError("The disk is full.")

    monkeypatch.setattr(Run, "answer", fail)
    status, out, err = run(request_table("One."))
    assert (status, out) == (1, "")
    assert err.endswith("error: The disk is full.\n")


@pytest.mark.parametrize(
    "mistake",
    [
        ("--kv-memory", "plenty"),
        ("--cache", "sometimes"),
        ("--date", "soon"),
        ("--limit", "few"),
        ("--max-failed", "200x"),
        ("--dtype", "float3"),
        ("--device", "abacus"),
        ("--isolate", "maybe"),
        ("--isolate", "off", "--workers", "2"),
    ],
    ids=" ".join,
)
def test_a_wrong_option_exits_2_and_is_named(run, request_table, mistake):
    status, out, err = run(request_table("One."), *mistake)
    assert (status, out) == (2, "")
    assert mistake[0].lstrip("-") in err.replace("_", "-")


def test_a_users_text_is_never_markup_or_a_terminal_escape(run, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": HOSTILE}))
    (tmp_path / "job.yaml").write_text("input: rows.jsonl\nkeep: [text]\ntasks: {echo: {prompt: Hi, max_tokens: 1}}")
    assert SHOWN in run("job.yaml").out

    status, _, err = run(f"{HOSTILE}.yaml")
    assert status == 2
    assert "\x1b" not in err and "[/bold]" in err


def test_quality_is_shown_with_fields_and_confusions(run, tmp_path):
    rows = [{"topic": topic, "terms": {"city": "Bath", "rent": 7}} for topic in ("bill", "bug", "bug", HOSTILE, None)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    schema = {"properties": {"city": {"const": "Bath"}, "rent": {"const": 8}}, "required": ["city", "rent"]}
    tasks = {
        "label": {"prompt": "Which?", "labels": ["bill"], "expected": "topic"},
        "lease": {"prompt": "Which?", "schema": {"type": "object", **schema}, "expected": "terms"},
    }
    (tmp_path / "job.yaml").write_text(json.dumps({"input": "rows.jsonl", "tasks": tasks}))
    shown = " ".join(run("job.yaml").out.split())
    assert "Quality of label, on 4 rows accuracy 25.0% 95% interval: 4.6% to 69.9% macro_f1 13.3%" in shown
    assert f"Commonest confusions expected answer rows bug bill 2 {SHOWN} bill 1" in shown
    assert "Quality of lease, on 5 rows accuracy 0.0% 95% interval: 0.0% to 43.4% city 100.0% rent 0.0%" in shown


def test_quality_of_a_mixed_request_table_is_shown_by_kind(run, tmp_path):
    rows = [{"prompt": "A", "labels": ["x"], "expected": "x"}, {"prompt": "B", "max_tokens": 1, "expected": "x y z"}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shown = " ".join(run("rows.jsonl").out.split())
    assert "Quality of output (labels), on 1 row accuracy 100.0%" in shown
    assert "Quality of output (text), on 1 row exact_match 0.0%" in shown
