import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefixflow.pipeline import JobError, plan_job

COLUMNS = {"key": ["007", "NA", "é"], "text": ["One\nline", None, "你好"]}
KEYS = {"id": "key", "tasks": {"a": "{{ text }}"}}


def write_lines(path, *rows):
    path.write_bytes(b"\n".join(row if isinstance(row, bytes) else json.dumps(row).encode() for row in rows))
    return path


def test_every_kind_of_table_gives_the_same_results(make_job, run, tmp_path):
    frame, table = pl.DataFrame(COLUMNS), pa.table(COLUMNS)
    inputs = [frame.lazy(), frame.cast(pl.Categorical), table, pd.DataFrame(COLUMNS, index=[5, 3, 9])]
    inputs.append(write_lines(tmp_path / "rows.jsonl", *frame.to_dicts()))
    for number, kind in enumerate(
        [pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string()), pa.string_view()]
    ):
        inputs.append(tmp_path / f"{number}.parquet")
        pq.write_table(table.set_column(1, "text", pa.array(COLUMNS["text"], kind)), inputs[-1], row_group_size=2)
    expected = run(make_job(frame, **KEYS)).results
    assert expected.select("key", "status").rows() == [("007", "ok"), ("NA", "error"), ("é", "ok")]
    for given in inputs:
        results = run(make_job(given, **KEYS)).results.select(expected.columns)  # Without a pandas index.
        assert results.drop("run_id", "error").rows() == expected.drop("run_id", "error").rows(), given


def test_bad_json_line_fails_alone_with_its_line_number(make_job, run, tmp_path):
    bad = [{"prompt": "\ud83d"}, {"prompt": 7}, b"[1]", b'{"prompt": "caf\xe9"}', {"other": 1}, b'{"prompt": "cut']
    results = run(make_job(write_lines(tmp_path / "rows.jsonl", {"prompt": "a"}, b"", *bad))).results
    codes = [None, "invalid_text", "invalid_text", "unreadable_row", "unreadable_row", "null_value", "unreadable_row"]
    assert results["error_code"].to_list() == codes
    for line, error in enumerate(results["error"][1:], 3):
        assert f"(rows.jsonl, line {line})" in error


@pytest.mark.parametrize("rows", [[{"prompt": "b"}, {"prompt": 7}], [{"prompt": 7}]])
def test_bad_value_in_one_of_several_files_fails_only_its_row(make_job, rows, tmp_path):
    write_lines(tmp_path / "1.jsonl", {"prompt": "a"})
    write_lines(tmp_path / "2.jsonl", *rows)
    pl.DataFrame({"prompt": ["c"]}).write_parquet(tmp_path / "3.parquet")
    plan = plan_job(make_job(tmp_path))
    assert (plan.requests, plan.failed_rows) == (len(rows) + 1, 1)
    assert f"2.jsonl, line {len(rows)}" in plan.errors[0]["example"]


def test_bytes_that_are_not_text_fail_their_row(make_job, run):
    column = pa.array([b"a", b"caf\xe9"])
    for prompts in (column, column.view(pa.string())):
        assert run(make_job(pa.table({"prompt": prompts}))).results["error_code"].to_list() == [None, "invalid_text"]


def test_date_that_python_cannot_hold_is_printed_as_text(make_job, run, show):
    days = pa.array([0, 2_932_897], pa.date32())
    table = pa.table(
        {"day": days, "log": pa.ListArray.from_arrays([0, 1, 2], pa.StructArray.from_arrays([days], ["on"]))}
    )
    job = make_job(table, tasks={"a": "{{ day }} and {{ log[0].on }}"})
    assert "10000-01-01 and 10000-01-01" in show(job, 1)["text"]
    assert run(job).ok


def test_files_may_differ_in_column_order_and_width(make_job, run, tmp_path):
    folder = tmp_path / "rows"
    folder.mkdir()
    pq.write_table(pa.table({"key": pa.array([1], pa.int8()), "text": ["a"], "unused": [1]}), folder / "1.parquet")
    pq.write_table(pa.table({"text": ["b"], "more": [0.5], "key": [2**40], "unused": ["x"]}), folder / "2.parquet")
    (folder / "_unfinished.parquet").touch()
    for given in (folder, str(folder / "?.parquet"), [folder / "1.parquet", folder / "2.parquet"]):
        results = run(make_job(given, keep="more", **KEYS)).results
        assert results.select("key", "more", "status").rows() == [(1, None, "ok"), (2**40, 0.5, "ok")]


def test_kept_columns_keep_their_types(make_job, run):
    kept = {
        "when": pa.array([1, None], pa.timestamp("ns", "UTC")),
        "price": pa.array([1, 2], pa.decimal128(5, 2)),
        "tags": pa.array([[{"name": "a"}], []]),
        "blob": pa.array([b"\xff", b""]),
    }
    result = run(make_job(pa.table({"prompt": ["a", "b"], **kept}), keep=list(kept)))
    assert pq.read_table(result.results_path, columns=list(kept)).to_pydict() == pa.table(kept).to_pydict()


def test_kept_json_of_mixed_types_can_be_read_back(make_job, run, tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", {"prompt": "a", "key": 1}, {"prompt": "b", "key": "1"})
    assert list(map(json.loads, run(make_job(path, id="key")).results["key"])) == [1, "1"]


def test_task_that_reads_no_column_still_runs_for_each_row(make_job, tmp_path):
    pl.DataFrame(COLUMNS).write_parquet(tmp_path / "rows.parquet")
    for given in (COLUMNS, tmp_path / "rows.parquet"):
        assert plan_job(make_job(given, tasks={"a": "Who?"})).requests == 3
        assert plan_job(make_job(given, tasks={"a": "Who?"}), limit=2).requests == 2


def test_file_without_lines_is_a_run_without_rows(make_job, run, tmp_path):
    assert run(make_job(write_lines(tmp_path / "rows.jsonl"), **KEYS)).results.is_empty()


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent.parquet", "does not exist"), ("notes.txt", "known endings"), ("broken.parquet", "cannot read .*broken")],
)
def test_unreadable_input_is_refused(make_job, tmp_path, name, message):
    for present in ("notes.txt", "broken.parquet"):
        (tmp_path / present).write_text("text")
    with pytest.raises(JobError, match=message):
        plan_job(make_job(tmp_path / name))
