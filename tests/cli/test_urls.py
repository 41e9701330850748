import io
import json

import polars as pl
import pytest

from prefixflow.pipeline import Job, JobError, report_runs, run_job
from prefixflow.pipeline.store.place import RemotePlace

PROMPTS = [f"Question {number}?" for number in range(6)]
ROWS = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS)


@pytest.fixture
def options(tiny_model):
    return {"model": tiny_model, "max_tokens": 3, "kv_memory": "4MB", "shard_rows": 2}


def test_a_table_in_a_bucket_is_run_into_it_and_reported_on(prefixflow, bucket, tiny_model):
    bucket.put("in/2026-01-31.jsonl", ROWS)
    table, output = bucket.url("in/{{ date }}.jsonl"), bucket.url("out/{{ date }}")
    flags = ["--model", tiny_model, "--max-tokens", 2, "--kv-memory", "4MB", "--date", "2026-01-31"]
    ran = prefixflow("run", table, "-o", output, "--no-prefect", *flags)
    reported = prefixflow("report", bucket.url("out/2026-01-31"), "--price", "openai:gpt-4o-mini")
    assert "Cost at openai:gpt-4o-mini" in reported.out
    compared = prefixflow("compare", table, "-o", output, *flags)

    folder, files = f"s3://{bucket.name}/out/2026-01-31", bucket.files()
    assert (ran.status, reported.status, compared.status) == (0, 0, 2)
    assert "Row 0" in ran.out and f"Results: {folder}/results.parquet\n" in ran.out
    assert reported.out.endswith(f"Report: {folder}/report.html\n") and "out/2026-01-31/report.html" in files
    assert pl.read_parquet(io.BytesIO(files["out/2026-01-31/results.parquet"]))["row"].to_list() == list(range(6))
    assert json.loads(files["out/2026-01-31/summary.json"])["input"] == [f"s3://{bucket.name}/in/2026-01-31.jsonl"]
    assert "dummy" not in f"{ran}{reported}{compared}{files}"


def test_a_stopped_run_resumes_from_the_bucket_alone(bucket, options, tmp_path, monkeypatch):
    bucket.put("in.jsonl", ROWS)
    bucket.put("examples.jsonl", json.dumps({"user": "Why?", "assistant": "Because."}))
    bucket.put("labels.txt", "yes\nno\n")
    bucket.put("facts/a.md", "Facts.")
    reply = {"prompt": "{{ prompt }}", "examples": bucket.url("examples.jsonl")}
    tasks = {"reply": reply, "label": {"prompt": "{{ prompt }}", "labels": bucket.url("labels.txt")}}
    job, output = Job(input=bucket.url("in.jsonl"), context=bucket.url("facts"), tasks=tasks), bucket.url("run")
    sync, calls = RemotePlace.sync, iter(range(100))

    def publish_a_few(place):
        if next(calls) == 7:
            raise KeyboardInterrupt
        sync(place)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RemotePlace, "sync", publish_a_few)
        run_job(job, output, **options)
    resumed, local = run_job(job, output, **options), run_job(job, tmp_path / "local", **options)

    assert resumed.summary["resumed_rows"] > 0 and resumed.ledger.height == 12
    assert resumed.results.select("reply", "label").equals(local.results.select("reply", "label"))
    assert "dummy" not in f"{bucket.files()}{resumed}"
    assert run_job(job, resumed.folder, **options).already_finished
    assert report_runs(resumed.folder, tmp_path / "report").exists()
    with pytest.raises(JobError, match=f"s3://{bucket.name}/run holds another run"):
        run_job(job, output, **options, limit=1)
    again = Job(input=resumed.results_path, tasks={"again": "{{ reply }}"})
    with pytest.raises(JobError, match="holds the input"):
        run_job(again, output, **options, overwrite=True)
    assert run_job(job, output, **options, limit=1, overwrite=True).results.height == 1
