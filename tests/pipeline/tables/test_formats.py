"""Every format gives the same table."""

import csv
import datetime
import gzip
import json
import lzma
import zipfile

import openpyxl
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefixflow.pipeline import JobError, plan_job
from prefixflow.pipeline.tables.reading import ReadingSettings
from prefixflow.pipeline.tables.rows import read_rows
from prefixflow.pipeline.tables.table import Table

HEADER = ["id", "text"]
ROWS = [["007", 'Café, "tea";\nand | more'], ["NA", " null "], ["1e3", "=1+1"]]
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def rows_of(path, **settings):
    table = Table(path, path.parent, settings=ReadingSettings(**settings))
    return list(read_rows(table.batches(table.names), table.names))


def read(path, **settings):
    return [row.fault or row.cells for row in rows_of(path, **settings)]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def write_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_sheets(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    book.save(path)
    return path


def test_every_format_gives_the_same_results(make_job, run, tmp_path):
    table, lines = pa.Table.from_pylist(OBJECTS), "\n".join(map(json.dumps, OBJECTS))
    plain = write_csv(tmp_path / "a.csv", [HEADER, *ROWS], "utf-8-sig")
    for name, writer in (("a.feather", pa.ipc.new_file), ("a.arrow", pa.ipc.new_stream)):
        with writer(tmp_path / name, table.schema) as file:
            file.write_table(table, max_chunksize=2)
    write(tmp_path / "a.CSV.GZ", gzip.compress(plain.read_bytes()))
    write(tmp_path / "a.csv.zst", pa.compress(plain.read_bytes(), "zstd", asbytes=True))
    write_csv(tmp_path / "a.tsv", [HEADER, *ROWS], delimiter="\t")
    write(tmp_path / "a.jsonl.xz", lzma.compress(lines.encode()))
    write(tmp_path / "lines.json", lines)
    write(tmp_path / "a.json", json.dumps(OBJECTS, indent=2, ensure_ascii=False).encode("utf-8-sig"))
    write(tmp_path / "a.json.xz", lzma.compress(json.dumps(OBJECTS).encode()))
    workbook = write_sheets(tmp_path / "a.xlsx", rows=[["Title"], [], HEADER, ROWS[0], [], *ROWS[1:]])
    for path in tmp_path.glob("*.*"):
        assert read(path) == OBJECTS, path.name
    runs = [run(make_job(given, id="id", tasks={"a": "{{ text }}"})).results for given in (table, plain, workbook)]
    assert runs[0].drop("run_id").rows() == runs[1].drop("run_id").rows() == runs[2].drop("run_id").rows()


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("end", ["\r\n", "\r"])
@pytest.mark.parametrize("above", [[], [["Export of May"], []], [["Title", ""], ["By us", ""], ["", ""]]])
def test_csv_dialects_titles_and_empty_rows(tmp_path, separator, end, above):
    rows = [*above, HEADER, ROWS[0], [], ["", ""], *ROWS[1:], []]
    path = write_csv(tmp_path / "a.csv", rows, delimiter=separator, lineterminator=end, quoting=csv.QUOTE_ALL)
    assert read(path) == OBJECTS


def test_a_column_without_a_name_does_not_turn_the_header_into_a_title(tmp_path, caplog):
    rows = [[*HEADER, None], *([*row, "seen"] for row in ROWS)]
    expected = [each | {"column_3": "seen"} for each in OBJECTS]
    assert read(write_csv(tmp_path / "a.csv", rows)) == read(write_sheets(tmp_path / "a.xlsx", a=rows)) == expected
    assert not caplog.text


def test_unquoted_separators_in_most_rows_fail_those_rows(tmp_path):
    *bad, good = read(write(tmp_path / "a.csv", "id,text\n1,Hello, you\n2,Yes, sir\n3,No, thanks\n4,Fine"))
    assert [fault[:14] for fault in bad] == ["it has 3 cells"] * 3 and good == {"id": "4", "text": "Fine"}


def test_rows_above_the_header_are_never_left_out_in_silence(tmp_path, caplog):
    rows = [["Title"], ["By us"], HEADER, *ROWS]
    for path in (write_csv(tmp_path / "a.csv", rows), write_sheets(tmp_path / "a.xlsx", a=rows)):
        caplog.clear()
        assert read(path) == OBJECTS
        assert f"{path.name} is read as the header" in caplog.text and "2 row(s) above it" in caplog.text


def test_a_tsv_file_is_split_at_tabs_alone(tmp_path):
    assert read(write(tmp_path / "a.tsv", "text\na, b\nc, d")) == [{"text": "a, b"}, {"text": "c, d"}]


def test_one_json_object_with_nested_values_is_one_row(tmp_path):
    for row in ({"body": {"a": 1}}, {"a": {"x": 1}, "b": {"y": 2}}, {"a": {"0": 1}, "b": 2}):
        assert read(write(tmp_path / "a.json", json.dumps(row))) == [row]


def test_large_values_survive_exactly(tmp_path):
    rows = [{"id": f"{n:06}", "text": f'NA\r\n"{n}", é\n' * 20} for n in range(9000)]
    rows.insert(1, {"id": "007", "text": "word, é\n" * 650_000})
    assert read(write_csv(tmp_path / "a.csv", [HEADER, *map(dict.values, rows)], "utf-8-sig")) == rows
    assert read(write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))) == rows
    assert read(write(tmp_path / "a.json", json.dumps(rows[:3]))) == rows[:3]
    assert max(map(len, Table("a.csv", tmp_path).batches(HEADER))) <= 1024


def test_one_column_is_not_split_at_its_punctuation(tmp_path):
    prompts = ["Wait; then go", "a | b", "Yes, please", "Stop; now"]
    assert read(write_csv(tmp_path / "a.csv", zip(["prompt", *prompts]))) == [{"prompt": p} for p in prompts]


def test_an_empty_cell_is_null_and_a_quoted_one_is_text(tmp_path):
    path = write(tmp_path / "a.csv", ',b,c\n"x""y",,""\nx"y,"",\n')
    assert [list(row.values()) for row in read(path)] == [['x"y', None, ""], ['x"y', "", None]]
    assert list(read(path)[0]) == ["column_1", "b", "c"]


def test_a_blank_after_every_separator_is_no_part_of_the_values(tmp_path):
    path = write(tmp_path / "a.csv", 'a, b, c\n1, "x, y", z\n2, "", \n3, y, " z"\n')
    assert [list(row.values()) for row in read(path)] == [["1", "x, y", "z"], ["2", "", None], ["3", "y", " z"]]
    assert read(write(path, "a, b\n1,x\n2, y"))[1] == {"a": "2", " b": " y"}


def test_a_row_of_another_width_fails_alone_with_its_line(tmp_path):
    rows = rows_of(write(tmp_path / "a.csv", 'a,b\n1,"x\ny"\n2,so, yes\n3\na,b\n4,z\n5,z\n'))
    faults = [(row.place, row.fault[:14]) for row in rows if row.fault]
    causes = ["it has 3 cells", "it has 1 cells", "it repeats the"]
    assert faults == [(f"row {n} (a.csv, line {n + 3})", cause) for n, cause in enumerate(causes, 1)]
    assert rows[4].cells == {"a": "4", "b": "z"}


@pytest.mark.parametrize(
    ("name", "data", "message", "settings"),
    [
        ("a.csv", "a,b\né,2".encode("cp1252"), "'encoding'", {"encoding": "cp1252"}),
        ("a.tsv", "a\tb\né\t2".encode("utf-16"), "'encoding'", {"encoding": "utf-16"}),
        ("a.jsonl", '{"a": "é", "b": "2"}'.encode("utf-16"), "'encoding'", {"encoding": "utf-16"}),
        ("a.json", '[{"a": "é", "b": "2"}]'.encode("cp1252"), "'encoding'", {"encoding": "cp1252"}),
        ("a.csv", "a;b,c\né;2,3", "',' or ';'; set 'separator'", {"separator": ";"}),
        ("a.txt", "\ufeffa\tb\né\t2", "'separator'", {"separator": "tab", "encoding": "UTF8"}),
    ],
)
def test_what_a_file_leaves_open_is_refused_and_the_key_settles_it(tmp_path, name, data, message, settings):
    path = write(tmp_path / name, data)
    with pytest.raises(JobError, match=f"{name}: .*{message}"):
        read(path)
    assert read(path, **settings)[0]["a"] == "é"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", 'a,b\n1,2\n3,"open\n4,5\n', "line 3 opens with a quote"),
        ("a.csv.gz", gzip.compress(b"a,b\n1,2\n" * 50, mtime=0)[:-12], "cannot read"),
        ("a.csv.xz", b"a,b\n1,2\n" * 5, "cannot read"),
        ("a.json", '[{"a": 1}, {"a": ', "not valid JSON after 1 items"),
        ("a.json", '{\n"data": []\n}', "expected an array of objects"),
        ("a.json", '[{"a": 1}]\n[{"a": 2}]', "goes on after"),
        ("a.json", '{"id":{"0":1,"1":2},"text":{"0":"a","1":"b"}}', "orient='records'"),
        ("a.json", '{"text":{"0":"a","1":"b"}}', "orient='records'"),
        ("a.xlsx", "a,b", "not a workbook"),
        ("a.arrow", "a,b\n1,2\n", "cannot read"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, name, data, message):
    with pytest.raises(JobError, match=message):
        read(write(tmp_path / name, data))


def test_a_json_array_keeps_nested_values_as_written(tmp_path):
    body = {"z": [1, 1.0, 2**70, None, "\ud83d"], "a": {}}
    (first, second) = read(write(tmp_path / "a.json", json.dumps([{"body": body}, 7])))
    assert (json.dumps(first["body"]), second) == (json.dumps(body), "it is not a JSON object")


@pytest.mark.parametrize("items", [[], OBJECTS])
def test_a_json_array_is_read_in_pieces_that_may_end_anywhere(tmp_path, monkeypatch, items):
    path = write(tmp_path / "a.json", json.dumps(items, indent=1))
    for size in range(4, 40):
        monkeypatch.setattr("prefixflow.pipeline.tables.json_files._BUFFER", size)
        assert read(path) == items


def test_a_sheet_is_chosen_by_name_or_position_and_keeps_its_types(tmp_path):
    rows = [["n", "mixed", "on", "ok"], [3, 42, datetime.date(2026, 1, 31), True], [None, "007", None, False]]
    path = write_sheets(tmp_path / "a.xlsx", Notes=[["a"], ["b"]], Data=rows)
    with pytest.raises(JobError, match=r"set 'sheet' .* Notes, Data"):
        read(path)
    with pytest.raises(JobError, match=r"'sheet' is 'x'.*Notes, Data"):
        read(path, sheet="x")
    assert read(path, sheet="data") == read(path, sheet=3)
    assert repr(read(path, sheet="Data")[0]) == repr({"n": 3, "mixed": "42", "on": "2026-01-31", "ok": True})


def test_partition_folders_give_columns_and_are_part_of_the_digest(tmp_path):
    top = tmp_path / "seed=1"
    for folder in ("day=01/city=S%C3%A3o%20Paulo", "day=02/city=__HIVE_DEFAULT_PARTITION__"):
        (top / folder).mkdir(parents=True)
        pq.write_table(pa.table({"n": [1]}), top / folder / "0.parquet")
    expected = [{"n": 1, "day": "01", "city": "São Paulo"}, {"n": 1, "day": "02", "city": None}]
    assert read(top) == read(top / "**/*.parquet") == expected
    table = Table(top, tmp_path)
    assert [day for batch in table.batches(["day"]) for day in batch["day"].to_pylist()] == ["01", "02"]
    before = table.digest(["day"])
    (top / "day=02").rename(top / "day=03")
    assert Table(top, tmp_path).digest(["day"]) != before


def test_a_folder_of_texts_has_a_row_for_each(tmp_path):
    files = {"a.txt": "\ufeffOne\r\n", "b/_c.md": "Two", "d.txt": b"caf\xe9", "e.odt": "", ".f.md": "", "g.md": "\n"}
    for name, data in files.items():
        write(tmp_path / name, data)
    *good, undecodable, other, empty = read(tmp_path)
    assert good == [{"path": "a.txt", "text": "One\r\n"}, {"path": "b/_c.md", "text": "Two"}]
    assert undecodable.startswith("d.txt: it is not UTF-8") and other.startswith("e.odt: among texts")
    assert empty == "g.md: it is empty"
    before = Table(tmp_path, tmp_path).digest([])
    (tmp_path / "a.txt").rename(tmp_path / "a2.txt")
    assert Table(tmp_path, tmp_path).digest([]) != before


def test_what_describes_a_folder_of_tables_is_not_input(tmp_path, caplog):
    write(tmp_path / "README.md", "About")
    with pytest.raises(JobError, match="holds no table"):
        read(tmp_path)
    write(tmp_path / "rows.csv", "a\n1")
    for name in ("~$open.xlsx", "dataset_info.json", "state.json", "cache-1f.arrow", "_SUCCESS", "job.yaml"):
        write(tmp_path / name, "tasks: {}")
    assert read(tmp_path) == read(tmp_path / "*") == [{"a": "1"}] and not caplog.text
    write(tmp_path / "tail.json", '[{"a": "2"}]')
    assert read(tmp_path) == [{"a": "1"}, {"a": "2"}]
    write(tmp_path / "rows.orc", "")
    with pytest.raises(JobError, match=r"other files, such as rows.orc. Pick one kind with a glob such as \*\*/\*.csv"):
        read(tmp_path)


def test_an_object_store_serves_texts_and_compressed_partitions(bucket, tmp_path):
    bucket.put("texts/a/b.md", "One")
    bucket.client.put_object(Bucket=bucket.name, Key="in/day=1/a.csv.gz", Body=gzip.compress(b"a;b\n1;2"))
    for name, row in (("texts", {"path": "a/b.md", "text": "One"}), ("in/", {"a": "1", "b": "2", "day": "1"})):
        table = Table(bucket.url(name), tmp_path)
        assert [each.cells for each in read_rows(table.batches(table.names), table.names)] == [row]


def test_a_header_alone_is_a_run_without_rows(make_job, run, tmp_path):
    empty = run(make_job(write(tmp_path / "a.csv", "id,prompt\n"), id="id")).results
    failed = run(make_job(write(tmp_path / "b.csv", "id,prompt\n1,\n"), id="id")).results
    assert (len(empty), failed["error_code"].to_list(), empty.schema) == (0, ["null_value"], failed.schema)


def test_settings_and_messages_may_be_text(make_job, run, tmp_path):
    turns = [{"role": "user", "content": "Hi"}]
    typed = [
        {"prompt": "One", "messages": None, "max_tokens": 2, "temperature": 0.5, "seed": 1, "stop": ["zz", "["]},
        {"prompt": None, "messages": turns, "max_tokens": None, "temperature": None, "seed": None, "stop": None},
    ]
    header = ["Prompt ", "MESSAGES", "Max tokens", "Temperature", "seed", "stop"]
    rows = [header, ["One", "", "2.0", "0.5", "1", '["zz", "["]'], ["", json.dumps(turns), "", "", "", ""]]
    results = run(make_job(write_csv(tmp_path / "a.csv", rows, quoting=csv.QUOTE_ALL))).results
    assert results["completion_tokens"].to_list() == [2, 4]
    assert results.drop("run_id").rows() == run(make_job(pl.DataFrame(typed))).results.drop("run_id").rows()


def test_side_tables_and_expected_labels_may_come_from_a_spreadsheet(make_job, run, show, tmp_path):
    labels = write(tmp_path / "labels.csv", "Label;Description\ntrue;It holds\n1;The first")
    examples = write_sheets(tmp_path / "shots.xlsx", a=[["User", "Assistant"], ["Sky is blue", True]])
    task = {"prompt": "{{ text }}", "labels": labels, "examples": examples, "expected": "Right answer"}
    job = make_job(write(tmp_path / "in.csv", "text,right_answer\na,TRUE\nb,1.0\nc,"), tasks={"a": task})
    assert "- true: It holds" in show(job)["text"] and "Sky is blue" in show(job)["text"]
    result = run(job)
    answers, metrics = result.results["a"].to_list(), result.summary["metrics"]["a"]
    assert (metrics["rows"], metrics["accuracy"]) == (2, ((answers[0] == "true") + (answers[1] == "1")) / 2)
    write(labels, "label\né".encode("cp1252"))
    with pytest.raises(JobError, match=r"tasks\.a\.labels: .*for the input alone"):
        plan_job(job)


def test_reading_options_override_the_job_and_are_in_the_fingerprint(make_job, run, show, tmp_path):
    job = make_job(write(tmp_path / "a.csv", b"prompt\ncaf\xe9"), encoding="cp1251")
    assert "cafй" in show(job)["text"] and "café" in show(job, encoding="cp1252")["text"]
    run(job, output=tmp_path / "out", encoding="cp1252")
    with pytest.raises(JobError, match="--encoding"):
        run(job, output=tmp_path / "out")


@pytest.mark.parametrize("key", [{"encoding": "ansi-x"}, {"encoding": "hex"}, {"separator": ";;"}, {"separator": ""}])
def test_a_wrong_reading_key_is_refused(make_job, key):
    with pytest.raises(JobError, match=f"^{next(iter(key))}: "):
        make_job("a.csv", **key)


@pytest.mark.parametrize("noted", [[0], [2], [4], [1, 3]])
def test_a_note_beside_one_column_is_not_the_header(tmp_path, noted):
    rows = [["text", None], *([text, "seen" if n in noted else None] for n, text in enumerate("abcde"))]
    for path in (write_csv(tmp_path / "a.csv", rows), write_sheets(tmp_path / "a.xlsx", a=rows)):
        assert [row["text"] for row in read(path)] == list("abcde")


def test_a_title_stays_one_above_a_column_that_is_still_empty(tmp_path):
    path = write_sheets(tmp_path / "a.xlsx", a=[["Open tickets"], ["text", "label"], ["a"], ["b"]])
    assert read(path) == [{"text": text, "label": None} for text in "ab"]


def test_an_opendocument_sheet_is_read(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>" for row in [HEADER, ROWS[2]])
    with zipfile.ZipFile(path := tmp_path / "a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="a">{rows}</table:table>')
    assert read(path) == OBJECTS[2:]


@pytest.mark.parametrize(
    ("name", "way"), [("a.db", "give the job a 'query'"), ("a.zip", "unpack"), ("a.xls", "workbook")]
)
def test_a_file_that_is_no_table_is_refused_with_the_cause(tmp_path, name, way):
    with pytest.raises(JobError, match=way):
        read(write(tmp_path / name, "x"))


def test_an_array_may_have_the_ending_of_lines(tmp_path):
    for indent in (None, 2):
        assert read(write(tmp_path / "a.jsonl", json.dumps(OBJECTS, indent=indent))) == OBJECTS
    assert read(write(tmp_path / "a.jsonl", '[{"a": 1}]\n{"a": 2}')) == ["it is not a JSON object", {"a": 2}]
