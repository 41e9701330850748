import json
from pathlib import Path

import polars as pl
import pytest

from prefixflow.pipeline import Job, JobError, compare_job, report_runs
from prefixflow.pipeline.commands.compare import _same_answers
from prefixflow.pipeline.results.result import RunResult


def test_both_runs_are_real_and_agree(comparison):
    off, on = comparison["off"], comparison["on"]
    assert (off["cache"], off["cached_tokens"], off["computed_tokens"]) == ("off", 0, on["prompt_tokens"])
    assert on["computed_tokens"] < off["computed_tokens"] / 2
    assert comparison["speedup"] == off["seconds"]["engine"] / on["seconds"]["engine"]
    assert (comparison["same_answers"], comparison["extrapolated"], comparison["ok"]) == (1.0, None, False)
    assert json.loads(Path(comparison["folder"], "compare.json").read_text()) == comparison


def test_engine_seconds_divide_into_prefill_and_decode(comparison):
    seconds = comparison["on"]["seconds"]
    assert min(seconds["prefill"], seconds["decode"]) > 0
    assert seconds["prefill"] + seconds["decode"] == pytest.approx(seconds["engine"], abs=2e-4)


def test_one_differing_answer_makes_its_row_differ(tmp_path):
    def run(name, texts):
        (tmp_path / name).mkdir()
        status = ["ok" if text else "error" for text in texts]
        ledger = {"row": [0, 0, 1, 2, 3], "task": [*"abaaa"], "stage": "answer", "status": status, "text": texts}
        pl.DataFrame(ledger | {"item": 0, "choice": 0}).write_parquet(tmp_path / name / "ledger.parquet")
        return RunResult(folder=tmp_path / name, summary={}, ok=True, already_finished=False)

    assert _same_answers(run("off", ["x", "y", "z", "w", None]), run("on", ["x", "?", "z", None, None])) == 1 / 3


def test_a_sample_keeps_whole_groups_and_says_what_it_extrapolates(tiny_model, tmp_path):
    rows = [{"text": f"{number} " * 60, "question": question} for question in "abcd" for number in range(10)]
    tasks = {"reply": "{{ question }}"}
    job = Job(model=tiny_model, input=pl.DataFrame(rows), keep=["text"], document="text", max_tokens=2, tasks=tasks)
    comparison = compare_job(job, tmp_path, sample=10, kv_memory="4MB")
    assert pl.read_parquet(tmp_path / "on/results.parquet")["text"].value_counts()["count"].to_list() == [4, 4, 4]
    assert comparison["extrapolated"]["rows"] == 40 and not comparison["extrapolated"]["has_later_rounds"]
    assert comparison["extrapolated"]["off_seconds"] > 2 * comparison["off"]["seconds"]["engine"]
    assert "Extrapolated, not measured" in (tmp_path / "report.html").read_text()


def test_a_sample_of_a_chain_does_not_give_the_first_rounds_reuse_as_the_jobs(make_job, tmp_path):
    rows = [{"text": f"{number} " * 40} for number in range(4)]
    job = make_job(rows, document="text", max_tokens=1, tasks={"first": "What?", "then": "Why {{ first }}?"})
    assert compare_job(job, tmp_path / "both", sample=2, kv_memory="1MB")["extrapolated"]["has_later_rounds"]
    assert "In the whole job's first round" in (tmp_path / "both/report.html").read_text()


def test_a_comparison_stays_until_one_with_overwrite_is_finished(job, tmp_path):
    def stop(*_):
        raise KeyboardInterrupt

    first = compare_job(job, tmp_path, limit=2, kv_memory="4MB")
    with pytest.raises(JobError, match="holds a comparison: replace it with --overwrite"):
        compare_job(job, tmp_path)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("prefixflow.pipeline.run.steps.Run.answer", stop)
        compare_job(job, tmp_path, overwrite=True, kv_memory="4MB")
    assert json.loads((tmp_path / "compare.json").read_text()) == first and (tmp_path / "report.html").exists()
    second = compare_job(job, tmp_path, limit=2, kv_memory="4MB", overwrite=True)
    assert first["on"]["run_id"] != second["on"]["run_id"]


def test_a_report_replaces_no_page_but_its_own(comparison, tmp_path):
    (tmp_path / "report.html").write_text("<title>Mine</title>")
    with pytest.raises(JobError, match="is not a report of prefixflow"):
        report_runs(comparison["folder"], tmp_path)


def test_mistakes_are_refused_before_any_weights_load(job, tmp_path, meter):
    with pytest.raises(JobError, match="unknown provider"):
        compare_job(job, tmp_path, price="nobody:model")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(JobError, match="not a comparison"):
        compare_job(job, tmp_path)
    assert meter.engines == 0


def test_a_sample_of_one_large_group_is_spread_over_it_and_of_the_size_asked(tiny_model, tmp_path):
    table = pl.DataFrame({"text": [f"{number:03}" for number in range(80)]})
    tasks = {name: {"prompt": "{{ text }}", "examples": [{"user": name * 60, "assistant": "x"}]} for name in "ab"}
    compare_job(Job(model=tiny_model, input=table, id="text", max_tokens=1, tasks=tasks), tmp_path, sample=20)
    picked = pl.read_parquet(tmp_path / "on/results.parquet")["text"].cast(int)
    assert len(picked) == 20
    assert picked.max() - picked.min() > 40


def test_a_sample_does_not_hide_that_every_row_fails(tiny_model, tmp_path):
    job = Job(model=tiny_model, input=pl.DataFrame({"prompt": [None] * 5}, schema={"prompt": pl.String}))
    comparison = compare_job(job, tmp_path, sample=2)
    assert (comparison["ok"], comparison["on"]["failed_rows"]) == (False, 5)


def test_a_warning_is_given_once_and_never_for_the_warm_up(make_job, tmp_path, caplog):
    rows = [{"prompt": text} for text in ("The river runs past the old mill.", "Un café très chaud, señor.")]
    compare_job(make_job(rows), tmp_path / "compared", raw=True, kv_memory="1MB")
    assert caplog.text.count("little_reuse") == 1
