import pyarrow as pa
import pytest

from prefixflow.pipeline import JobError, plan_job
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.run.checked_job import check_job
from prefixflow.pipeline.tables.table import Table

NAMES = {
    " Customer  Name\xa0": "customer_name",
    "Cafe\u0301": "cafe",
    "Price ($)": "price",
    "2024 total": "_2024_total",
    "_id": "_id",
    "True": "true_",
    "#": "number_sign",
    "हिंदी": "हिंदी",
}


def test_any_column_can_be_written_in_a_template(make_job, show):
    table = pa.table({column: [str(number)] for number, column in enumerate(NAMES)})
    prompt = "".join(f"{{{{ {name} }}}}" for name in [*NAMES.values(), "Café"])
    assert "012345671" in show(make_job(table, tasks={"a": prompt}))["text"]


def test_keys_take_any_spelling_and_results_use_the_jobs(make_job, run):
    rows = [{"ID ": n, "Full Text": "Long", "Org": "x", "Sent At": f"day {n}", "Sensitive": "no"} for n in (1, 2)]
    keys = {"id": "id", "keep": ["full text"], "document": "FULL_TEXT", "tenant": "org", "cache_ignore": "Sent At"}
    job = make_job(rows, tasks={"a": "On {{ sent_at }}"}, **keys)
    results = run(job, cache="all").results
    assert results.select("id", "full text", "cache").rows() == [(1, "Long", "none"), (2, "Long", "duplicate")]
    checked = check_job(job, Options())
    assert [checked.privacy.is_sensitive(row) for row in checked.input.rows()] == [False, False]
    assert checked.privacy.columns == ["org", "sensitive"]
    assert plan_job(job, input=checked.input.select([1])).requests == 1


def test_columns_that_would_collide_are_refused(tmp_path):
    with pytest.raises(JobError, match="'Full Text' and 'full_text'"):
        Table(pa.table({"Full Text": [1], "full_text": [2]}), tmp_path)


def test_files_may_spell_a_column_differently(tmp_path):
    (tmp_path / "1.csv").write_text("Text\na")
    (tmp_path / "2.jsonl").write_text('{"text ": "b"}')
    assert [batch["TEXT"].to_pylist() for batch in Table(tmp_path, tmp_path).batches(["TEXT"])] == [["a"], ["b"]]


def test_a_missing_column_says_how_the_header_was_read(make_job, tmp_path):
    (tmp_path / "a.csv").write_text("id:prompt\n1:Hi")
    with pytest.raises(JobError, match=r"Line 1 of a\.csv .*'separator'"):
        plan_job(make_job(tmp_path / "a.csv"))
