"""A marker word in sensitive rows, looked for in everything that a run writes, prints, logs or sends."""

import json
import logging
import stat

import polars as pl
import pytest

from prefixflow.cli.outcome import print_outcome
from prefixflow.flows import batch_flow
from prefixflow.pipeline import Job, RunError, plan_job, report_runs, run_job
from prefixflow.pipeline.backends.engine.worker import Worker
from prefixflow.pipeline.records import WITHHELD, Answer

MARKER, PUBLIC = "quokka", "wombat"
OWN = ("results.", "ledger.", "work")


def rows(word, is_sensitive):
    """With a shared text, a duplicate, an expected value that is no label, and errors that quote a cell."""
    texts = [f"{word} files say that " * 3 + ending for ending in ("yes", "no", "no")]
    cells = {"ticket": word, "owner": word, "truth": word, "shape": {word: 1}, "sensitive": is_sensitive}
    found = [{**cells, "text": text, "format": "%s"} for text in texts]
    found += [{**found[0], "format": f"%({word})s"}, {**found[0], "truth": "good", "shape": {"size": 1}}]
    return [row | {"ticket": f"{word}-{number}"} for number, row in enumerate(found)]


def job_file(model):
    schema = {"type": "object", "properties": {"size": {"type": "boolean"}}, "required": ["size"]}
    tasks = {
        "kind": {"prompt": "{{ text }}", "labels": ["good", "bad"], "expected": "truth"},
        "facts": {"prompt": "{{ text }}", "schema": schema, "expected": "shape", "max_tokens": 24},
        "gist": {"prompt": "{{ format | format(a=1) }} {{ text }}", "max_tokens": 2},
    }
    return {"model": str(model), "id": "ticket", "keep": ["text"], "tenant": "owner", "tasks": tasks}


def request_table(word, is_sensitive):
    prompts = [f"{word} files say that " * 3 + ending for ending in ("yes", "no")]
    labels = [f"{word} a", f"{word} b"]
    found = [{"prompt": prompt, "labels": labels, "expected": label} for prompt in prompts for label in labels]
    found[-1]["expected"] = f"{word} c"
    return [row | {"sensitive": is_sensitive} for row in [*found, {"messages": [{"role": word, "content": "Hi"}]}]]


def text_of(file):
    return repr(pl.read_parquet(file).rows()).encode() if file.suffix == ".parquet" else file.read_bytes()


@pytest.mark.parametrize("make_rows", [rows, request_table])
def test_a_marker_is_only_in_the_runs_own_files(configured, tiny_model, tmp_path, capfd, caplog, make_rows):
    caplog.set_level(logging.DEBUG, "prefixflow")
    lines = [*make_rows(MARKER, True), *make_rows(PUBLIC, False)]
    (table := tmp_path / "rows.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    job = Job(input=str(table), **job_file(tiny_model) if make_rows is rows else {"model": str(tiny_model)})
    options = {"cache_dir": tmp_path / "cache", "kv_memory": "4MB", "max_failed": "100%"}

    print(plan_job(job))
    result = batch_flow(job, output=tmp_path / "out", export=["csv", "jsonl", "xlsx"], **options)
    print_outcome(result)
    page = report_runs(result.folder, hourly_price=1).read_text()

    written = [file for file in tmp_path.glob("*/**/*") if file.is_file()]
    holders = {file.relative_to(tmp_path).as_posix() for file in written if MARKER.encode() in text_of(file)}
    assert {"out/results.parquet", "out/ledger.parquet", "out/results.csv"} <= holders
    assert not [name for name in holders if not name.removeprefix("out/").startswith(OWN)]
    assert f"cannot give, such as {WITHHELD}" in caplog.text
    assert MARKER not in "".join([*capfd.readouterr(), caplog.text])
    assert MARKER.encode() not in configured.stored_bytes()
    assert stat.S_IMODE(result.folder.stat().st_mode) == 0o700

    # The same places do show the other rows.
    summary = result.summary
    assert all(PUBLIC in json.dumps(summary[key]) for key in ("errors", "tree", "metrics")) and PUBLIC in page
    assert summary["sensitive_rows"] == 5
    assert result.ledger.filter("is_sensitive")["row"].unique().sort().to_list() == list(range(5))


def test_a_pattern_in_a_kept_cell_or_an_unreadable_line_withholds_its_row(tiny_model, tmp_path):
    lines = ['{"text": "Hello.", "from": "ana@example.org"}', '{"text": "Write to ana@example.org', '{"text": "Bye."}']
    (table := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    job = Job(model=tiny_model, input=str(table), keep=["from"], sensitive=["email"], tasks={"gist": "{{ text }}"})
    result = run_job(job, tmp_path / "out", max_tokens=1, kv_memory="4MB")
    assert result.ledger["is_sensitive"].to_list() == [True, True, False]
    assert "ana@" not in report_runs(result.folder).read_text()


def test_a_run_that_stops_early_quotes_no_sensitive_row(tiny_model, tmp_path, monkeypatch):
    def fail(self, request, completion):
        return Answer(*request.origin(), error_code="invalid_answer", error=MARKER, prompt_tokens=1)

    monkeypatch.setattr(Worker, "_answer", fail)
    monkeypatch.setattr("prefixflow.pipeline.run.early_stop._PATIENCE", 1)
    job = Job(model=tiny_model, input=pl.DataFrame({"prompt": ["a", "b"], "sensitive": True}), max_tokens=1)
    with pytest.raises(RunError, match=r"invalid_answer \(the rows are sensitive\)"):
        run_job(job, tmp_path / "out", shard_rows=1, kv_memory="4MB")
