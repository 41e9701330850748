import polars as pl
import pytest

from prefixflow.pipeline import Job, compare_job

HOSTILE = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def rates(tmp_path_factory):
    path = tmp_path_factory.mktemp("rates") / "rates.yaml"
    path.write_text("input: 1000000\noutput: 2000000\ncache_read: 100000\ncache_write: 1250000\nbreakpoints: 4\n")
    return str(path)


@pytest.fixture(scope="module")
def job(tiny_model):
    """Four documents with three questions each, a classification beside them, and one row that fails."""
    documents = [f"{HOSTILE} {number} " + "The tenant shall pay the rent. " * 8 for number in range(4)]
    rows = [{"name": HOSTILE, "text": text, "question": question} for question in "abc" for text in documents]
    table = pl.DataFrame([*rows, {"name": "broken", "text": None, "question": "d"}]).with_columns(known=pl.lit("no"))
    tasks = {"reply": "{{ question }}", "kind": {"prompt": "?", "labels": [HOSTILE, "no"], "expected": "known"}}
    return Job(model=tiny_model, input=table, id="name", document="text", max_tokens=3, tasks=tasks)


@pytest.fixture(scope="module")
def comparison(job, rates, tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparison")
    return compare_job(job, folder, price=rates, hourly_price=3600, kv_memory="4MB")
