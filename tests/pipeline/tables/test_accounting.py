"""Each file and each row that is given is read, is an error row, or refuses the job."""

import gzip
import json
import random
import shutil
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefixflow.pipeline import JobError, plan_job
from prefixflow.pipeline.tables.table import Table
from tests.pipeline.tables.test_formats import read, rows_of, write, write_csv, write_sheets

PIECES = ["kettle", "so, yes", 'a 12"', '"Best', '"Quiet" it is', "x; y", "a | b", "é", "two\nlines", "007"]
TABLES = [".csv", ".tsv", ".bare.tsv", ".jsonl", ".jsonl.gz", ".json", ".parquet", ".xlsx"]


def write_table(path, rows):
    objects = [{"key": key, "text": text} for key, text in rows]
    lines, rows = "\n".join(map(json.dumps, objects)), [["key", "text"], *rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    {
        ".csv": lambda: write_csv(path, rows),
        ".tsv": lambda: write_csv(path, rows, delimiter="\t"),
        ".bare.tsv": lambda: write(path, "\n".join(map("\t".join, rows))),
        ".jsonl": lambda: write(path, lines),
        ".jsonl.gz": lambda: write(path, gzip.compress(lines.encode())),
        ".json": lambda: write(path, json.dumps(objects)),
        ".parquet": lambda: pq.write_table(pa.Table.from_pylist(objects), path),
        ".xlsx": lambda: write_sheets(path, a=rows),
    }["".join(path.suffixes)]()


@pytest.mark.parametrize("seed", range(4))
def test_whatever_a_folder_holds_is_accounted_for(tmp_path, seed):
    chance, outcomes = random.Random(seed), set()
    for number in range(40):
        top, given, unreadable = tmp_path / str(number), [], []
        usual = chance.choice([TABLES, TABLES, [".txt", ".md"]])
        kinds = [chance.choice(usual if chance.random() < 0.9 else [".odt", ".txt", ".csv"]) for _ in range(4)]
        for index, kind in enumerate(kinds):
            path = top / chance.choice(["", "a", "b/c"]) / f"file{index}{kind}"
            pieces = [piece for piece in PIECES if kind != ".bare.tsv" or "\n" not in piece]
            texts = [" ".join(chance.choices(pieces, k=2)) + f" {index}-{row}" for row in range(chance.randint(1, 5))]
            if kind == ".odt" or chance.random() < 0.1:
                unreadable.append(write(path, chance.choice([b"", b"\xff\xfe\xfd"])).name)
            elif kind in TABLES:
                write_table(path, [[f"k{row}", text] for row, text in enumerate(texts)])
                given += texts
            else:
                given.append(write(path, texts[0]).read_bytes().decode())
        try:
            rows = rows_of(top)
        except JobError as error:
            is_mixed = len({kind in TABLES for kind in kinds}) > 1
            assert any(name in str(error) for name in unreadable) or (is_mixed and "Pick one kind" in str(error))
            outcomes.add("refused")
            continue
        assert sorted(row.cells["text"] for row in rows if not row.fault) == sorted(given)
        faults = [row.place + row.fault for row in rows if row.fault]
        assert len(faults) == len(unreadable) and all(name in "".join(faults) for name in unreadable)
        outcomes.add("error rows" if faults else "read")
    assert outcomes == {"refused", "error rows", "read"}


def test_a_file_that_is_not_read_is_an_error_row_of_the_results(make_job, run, tmp_path):
    for name, data in {"a.txt": "One", "b.odt": "%PDF", "c.txt": ""}.items():
        write(tmp_path / "in" / name, data)
    results = run(make_job(tmp_path / "in", id="path", tasks={"a": "{{ text }}"})).results
    assert results.select("path", "error_code").rows() == [
        ("a.txt", None),
        ("b.odt", "unreadable_row"),
        ("c.txt", "unreadable_row"),
    ]


def test_a_linked_folder_is_read_once_and_a_broken_link_refuses(tmp_path):
    write(tmp_path / "elsewhere/a.csv", "n\n1")
    top = write(tmp_path / "in/b.csv", "n\n2").parent
    (top / "a").symlink_to(tmp_path / "elsewhere")
    (top / "loop").symlink_to(top)
    assert read(top) == [{"n": "1"}, {"n": "2"}]
    (top / "c.csv").symlink_to(tmp_path / "gone.csv")
    with pytest.raises(JobError, match=r"cannot read .*c\.csv"):
        read(top)


def test_texts_are_tables_where_the_job_gives_their_separator(tmp_path):
    write(tmp_path / "a.txt", "id;text\n1;Late")
    assert read(tmp_path / "*.txt", separator=";") == [{"id": "1", "text": "Late"}]


def test_a_glob_does_not_pass_over_a_table_that_is_a_folder(tmp_path):
    for name in ("a.csv", "b.csv/part-0.csv", "older/c.csv"):
        write(tmp_path / name, "n\n1")
    with pytest.raises(JobError, match=r"b\.csv is a folder"):
        read(tmp_path / "*.csv")
    assert len(read(tmp_path / "**/*.csv")) == len(read(tmp_path)) == 3


@pytest.mark.parametrize(
    ("names", "refusal"),
    [
        (["train.csv", "test.csv"], "several splits: test.csv, train.csv"),
        (["d/train-00000-of-00001-1f.csv", "d/validation-00000-of-00001-2e.csv"], "several splits"),
        (["bank_Train.csv", "bank_Test.csv"], "several splits"),
        (["train/pos/1.txt", "test/neg/1.txt"], "several splits"),
        (["part.csv", "_delta_log/0.json"], "Delta table"),
        (["index.csv", "a.txt", "b.txt"], "Pick one kind"),
        (["a.odt"], "only files such as a.odt"),
        (["train-0.csv", "train-1.csv"], None),
        (["blood_test.csv", "train_times.csv", "latest.csv"], None),
        (["train strike.txt", "test drive.txt"], None),
        (["split=train/0.csv", "split=test/0.csv"], None),
    ],
)
def test_files_that_are_not_one_table_are_not_merged(tmp_path, names, refusal):
    files = [write(tmp_path / name, "text\na") for name in names]
    if not refusal:
        assert len(read(tmp_path)) == len(names)
        return
    with pytest.raises(JobError, match=refusal):
        read(tmp_path)
    if all(file.suffix == ".csv" for file in files):
        assert sum(map(len, Table(files, tmp_path).batches(["text"]))) == 2


def test_a_run_is_not_input_whatever_was_deleted_from_it(make_job, run, tmp_path):
    top, whole = write(tmp_path / "in/rows.csv", "text\na\nb").parent, tmp_path / "whole"
    run(make_job(top, keep="text", tasks={"a": "{{ text }}"}), whole, export=["csv", "jsonl", "xlsx"])
    files, chance = sorted(file for file in whole.rglob("*") if file.is_file()), random.Random(0)
    for left in [*([file] for file in files), *(chance.sample(files, chance.randint(2, 8)) for _ in range(20))]:
        for file in left:
            write(top / "monday" / file.relative_to(whole), file.read_bytes())
        assert read(top) == read(top / "**/*") == [{"text": "a"}, {"text": "b"}], left
        shutil.rmtree(top / "monday")
    assert len(read(tmp_path / "*/results.parquet")) == 2
    write(top / "mine/results.csv", "text\nc")
    assert len(read(top)) == 3
    shutil.copy(whole / "ledger.parquet", top / "mine/ledger.parquet")
    write(top / "mine/more.csv", "text\nd")
    for folder in (whole, top):
        with pytest.raises(JobError, match="was written by a run"):
            read(folder)


@pytest.mark.parametrize(
    "texts",
    [
        ['"Never again, he said.', "It leaks.", 'It needs 12"', "Fine."],
        ['"Quiet" it is not.', "Fine."],
        ['"Never again."', 'He said "no".'],
        ['"Never closed', "Fine."],
        ['"a\nb"', "def f():\n\treturn 1", "a\tb"],
    ],
)
def test_a_tsv_file_keeps_its_rows_and_quotes_whether_or_not_it_quotes_cells(tmp_path, texts):
    rows = [["id", "text"], *([str(number), text] for number, text in enumerate(texts))]
    paths = [write_csv(tmp_path / "quoted.tsv", rows, delimiter="\t")]
    if "\n" not in texts[0]:
        paths += [write(tmp_path / name, "\n".join(map("\t".join, rows))) for name in ("bare.tsv", "bare.csv")]
    for path in paths:
        assert [row["text"] for row in read(path)] == texts, path.name


@pytest.mark.parametrize(
    "texts",
    [
        ["Hello, you", "Yes, sir", "No, thanks"],
        ["Hello, you", "Fine", "Good", "a, b, c"],
        ["red,green", "blue", "a,b,c", "d,e,f,g"],
        ["Wait; then go, please", "Stop; now, please"],
    ],
)
def test_one_column_keeps_its_header_and_its_unquoted_commas(tmp_path, caplog, texts):
    assert read(write(tmp_path / "a.csv", "\n".join(["text", *texts]))) == [{"text": text} for text in texts]
    assert not caplog.text


def test_one_column_that_passes_for_a_title_and_two_columns_is_refused_with_the_way_out(tmp_path):
    path = write(tmp_path / "a.csv", "text\nred,green\nblue,pink")
    with pytest.raises(JobError, match=r"set 'columns: \[text\]'"):
        Table(path, tmp_path).require("text", "document")
    assert read(path, columns=["text"]) == [{"text": "red,green"}, {"text": "blue,pink"}]


def test_quoted_empty_text_is_a_row_and_padding_may_skip_a_quoted_cell(tmp_path):
    assert read(write(tmp_path / "a.csv", 'text\na\n""\n\nb\n')) == [{"text": text} for text in ("a", "", "b")]
    padded = write(tmp_path / "a.csv", 'Orders\nid, name, text, n\n1, Ann,"Lost, sadly", 2\n2, Bo, Late, 3\n')
    assert [list(row.values()) for row in read(padded)] == [["1", "Ann", "Lost, sadly", "2"], ["2", "Bo", "Late", "3"]]


def test_columns_names_those_of_a_file_without_a_header(make_job, tmp_path):
    rows, names = [["a1", "Dented"], ["a2", "Late"]], ["id", "text"]
    for header in ([], [["ID", "Text"]]):
        for path in (write_csv(tmp_path / "a.csv", header + rows), write_sheets(tmp_path / "a.xlsx", a=header + rows)):
            assert read(path, columns=names) == [dict(zip(names, row, strict=True)) for row in rows]
    assert read(write(tmp_path / "b.csv", "So, no\nYes, sir"), columns=["a"]) == [{"a": "So, no"}, {"a": "Yes, sir"}]
    for picked in (["text"], ["text", "id"]):
        with pytest.raises(JobError, match="does not pick columns"):
            read(tmp_path / "a.csv", columns=picked)
    bare = write_csv(tmp_path / "c.csv", rows)
    for given in (bare, [tmp_path / "a.csv", bare]):
        with pytest.raises(JobError, match=r"c\.csv is read as the header.*columns: \["):
            plan_job(make_job(given, tasks={"a": "{{ text }}"}))


def test_a_workbook_keeps_long_integers_and_numbers(make_job, run, show, tmp_path):
    rows = [["id", "amount"], [1.23456789012345e20 / 1e3, 12], [111, 12.5], [222, 1]]
    path = tmp_path / "a.xlsx"
    sheets = write_sheets(tmp_path / "short.xlsx", other=[["id"], [1], [222]], a=rows)
    with zipfile.ZipFile(sheets) as short, zipfile.ZipFile(path, "w") as long:
        for name in short.namelist():
            data = short.read(name).replace(b">111<", b">9007199254740993123<")
            long.writestr(name, data.replace(b">222<", b">9007199254740993124<"))
    job = make_job(path, sheet="a", id="id", keep="amount", tasks={"a": "<{{ amount }}>"})
    assert "<12>" in show(job)["text"]
    assert run(job).results.select("id", "amount").rows() == [
        (123456789012345000, 12.0),
        (9007199254740993123, 12.5),
        (9007199254740993124, 1.0),
    ]


def test_a_files_rows_mean_the_same_beside_other_files(make_job, run, show, tmp_path):
    top = write(tmp_path / "in/a.csv", "id,flag,word\n007,false,0\n008,1,x").parent
    write(top / "b.jsonl", '{"id": 9, "flag": true, "word": "0", "n": 12}')
    write(top / "c.jsonl", '{"id": 10, "flag": false, "word": "false", "n": 0.5}')
    tasks = {"a": "<{{ id }} {{ 'y' if flag else 'n' }} {{ 'y' if word else 'n' }} {{ n | default('-') }}>"}
    job = make_job(top, id="id", keep="n", tasks=tasks)
    for row, text in enumerate(["<007 n n ->", "<008 y y ->", "<9 y y 12>", "<10 n y 0.5>"]):
        assert text in show(job, row)["text"]
    assert run(job).results.select("id", "n").rows() == [("007", None), ("008", None), ("9", 12.0), ("10", 0.5)]
