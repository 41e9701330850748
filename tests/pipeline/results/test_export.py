import csv
import datetime
import json
import sys
from decimal import Decimal

import openpyxl
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.utils.escape import unescape

from prefixflow.pipeline import JobError
from prefixflow.pipeline.results import export

DAY, MOMENT = datetime.date(2026, 1, 31), datetime.datetime(2026, 1, 31, 8, 30)
# A column's one value, and what JSON Lines, CSV and xlsx make of it.
VALUES = {
    "id": (["007"], "007", "007", "007"),
    "text": (['é 日本 "a",\nb'], *['é 日本 "a",\nb'] * 3),
    "markup": (["<r>a & b</r>"], *["<r>a & b</r>"] * 3),
    "null": (pa.array([None], pa.string()), None, "", None),
    "negative": ([-5], -5, "-5", -5),
    "big": ([2**63 - 1], 2**63 - 1, str(2**63 - 1), str(2**63 - 1)),
    "nan": ([float("nan")], "NaN", "nan", "NaN"),
    "largest": ([sys.float_info.max], sys.float_info.max, *["1.7976931348623157e+308"] * 2),
    "flag": ([True], True, "true", True),
    "price": ([Decimal("-1.50")], "-1.50", "-1.50", -1.5),
    "exact": ([Decimal("0.12345678901234567890")], *["0.12345678901234567890"] * 3),
    "day": ([DAY], "2026-01-31", "2026-01-31", datetime.datetime(2026, 1, 31)),
    "old": ([datetime.date(1850, 1, 1)], *["1850-01-01"] * 3),
    "moment": ([MOMENT], "2026-01-31T08:30:00", "2026-01-31T08:30:00", MOMENT),
    "zoned": ([MOMENT.replace(tzinfo=datetime.UTC)], *["2026-01-31T08:30:00+00:00"] * 3),
    "bytes": ([b"\xff\x00"], *["base64:/wA="] * 3),
    "unannotated": (["é".encode()], "é", "é", "é"),
    "category": (pa.array(["a"]).dictionary_encode(), "a", "a", "a"),
    "nested": ([{"on": [DAY, None]}], {"on": ["2026-01-31", None]}, *['{"on": ["2026-01-31", null]}'] * 2),
    "json": (pa.array([r'["\ud800"]'], pa.json_()), ["\ud800"], *[r'["\ud800"]'] * 2),
    "not_json": (pa.array(["{oops"], pa.json_()), *["{oops"] * 3),
    "not_utf8": (pa.array([b"\xff"]).view(pa.string()).cast(pa.json_()), *["base64:/w=="] * 3),
}
FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1"]


@pytest.fixture
def exported(tmp_path):
    def exported(columns, kind):
        pq.write_table(pa.table(columns), tmp_path / "results.parquet")
        export.export_results(tmp_path / "results.parquet", tmp_path / f"results.{kind}", kind)
        return tmp_path / f"results.{kind}"

    return exported


def records(file):
    if file.suffix == ".jsonl":
        return list(map(json.loads, file.read_bytes().splitlines()))
    if file.suffix == ".csv":
        with file.open(encoding="utf-8-sig", newline="") as lines:
            return list(csv.DictReader(lines))
    header, *rows = openpyxl.load_workbook(file).active.values
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize(("place", "kind"), list(enumerate(["jsonl", "csv", "xlsx"], 1)))
def test_values_survive_as_well_as_the_format_allows(exported, place, kind):
    file = exported({name: forms[0] for name, forms in VALUES.items()}, kind)
    assert records(file) == [{name: forms[place] for name, forms in VALUES.items()}]


def test_csv_tells_excel_its_encoding_and_a_null_from_an_empty_text(exported):
    assert exported({"n": [1, 2], "a": ["", None]}, "csv").read_bytes() == b'\xef\xbb\xbf"n","a"\n1,""\n2,\n'
    assert exported({"a": pa.array([], pa.string())}, "csv").read_bytes() == b'\xef\xbb\xbf"a"\n'


def test_text_is_never_a_formula(exported):
    assert records(exported({"=A1": FORMULAS}, "csv")) == [{"'=A1": f"'{text}"} for text in FORMULAS]
    texts = [*FORMULAS, "{=A1}", "https://example.com", "\x00\x1b"]
    [cells] = openpyxl.load_workbook(exported({"=A1": texts}, "xlsx")).active.columns
    assert [(unescape(cell.value), cell.data_type) for cell in cells] == [(text, "s") for text in ["=A1", *texts]]


def test_a_text_too_long_for_a_cell_is_marked_and_named(exported, caplog):
    fits, cut = (row["a"] for row in records(exported({"a": ["x" * 32_767, "x" + "😀" * 16_384]}, "xlsx")))
    assert fits == "x" * 32_767
    assert cut.endswith("😀 [cut: see results.parquet]") and len(cut.encode("utf-16-le")) <= 2 * 32_767
    assert "'a' is cut to a cell's limit of 32,767 characters, and marked, in 1 of its rows" in caplog.text


def test_rows_beyond_a_sheet_continue_on_the_next(exported, monkeypatch, caplog):
    monkeypatch.setattr(export, "SHEET_ROWS", 3)
    book = openpyxl.load_workbook(exported({"n": [1, 2, 3, 4]}, "xlsx"))
    assert [[value for (value,) in sheet.values] for sheet in book] == [["n", 1, 2], ["n", 3, 4]]
    assert "has 2 sheets" in caplog.text


def test_a_finished_run_is_exported_without_weights_and_no_export_outlives_its_results(run, make_job, meter, tmp_path):
    job, folder = make_job([{"prompt": "One."}, {"prompt": None}]), tmp_path / "out"
    run(job, folder)
    again = run(job, folder, export=["csv", "jsonl", "csv"])
    assert again.already_finished and meter.engines == 1
    assert again.exports == (folder / "results.csv", folder / "results.jsonl")
    assert records(again.exports[1]) == again.results.to_dicts()
    run(job, folder, retry_failed=True, export="xlsx")
    assert {file.name for file in folder.glob("results.*")} == {"results.parquet", "results.xlsx"}
    run(job, folder, overwrite=True, limit=0)
    assert [file.name for file in folder.glob("results.*")] == ["results.parquet"]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "xlsx"])
def test_an_edited_export_goes_only_with_overwrite(run, make_job, kind):
    job = make_job([{"prompt": "One."}, {"prompt": None}])
    folder = run(job, export=kind).folder
    [file] = run(job, folder, export=kind).exports
    if kind == "xlsx":
        book = openpyxl.load_workbook(file)
        book.active["Z2"] = "checked"
        book.save(file)
    else:
        file.write_bytes(file.read_bytes().replace(b"null_value", b"seen_by_me"))
    edited = file.read_bytes()
    for options in ({}, {"retry_failed": True}):
        with pytest.raises(JobError, match=f"results.{kind} has been edited"):
            run(job, folder, export=kind, **options)
    (folder / "results.parquet").unlink()
    run(job, folder)
    assert file.read_bytes() == edited
    run(job, folder, export=kind, overwrite=True)
    assert file.read_bytes() != edited


def test_exports_reach_and_leave_an_object_store(run, make_job, bucket):
    job = make_job([{"prompt": "One."}])
    run(job, bucket.url("run"), export="csv")
    assert pl.read_csv(bucket.files()["run/results.csv"])["status"].to_list() == ["ok"]
    run(job, bucket.url("run"), overwrite=True, limit=0)
    assert "run/results.csv" not in bucket.files()


def test_an_unknown_format_is_refused_before_the_run(run, make_job):
    with pytest.raises(JobError, match=r"--export: .*'jsonl', 'csv' or 'xlsx'"):
        run(make_job([{"prompt": "One."}]), export="xls")
