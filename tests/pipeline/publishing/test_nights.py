import datetime
import random
import sqlite3

import polars as pl
import pyarrow as pa
import pytest

from prefixflow.pipeline import JobError, Session, compare_job, plan_job
from tests.pipeline.publishing.conftest import QUOTED
from tests.postgres import execute
from tests.tiny import SENTENCES
from tests.trials import trials

WORDS, LABELS = " ".join(SENTENCES[1:5]).split(), ["a", "b", "c"]
TASKS = {
    "kind": {"prompt": "{{ text }}", "labels": LABELS},
    "why?": {"prompt": "{{ text }} {{ kind }}", "labels": LABELS},
}


def day(number):
    return str(datetime.date(2030, 1, 1) + datetime.timedelta(number))


@pytest.fixture(scope="module")
def session():
    with Session() as session:
        yield session


@pytest.fixture
def night(make_job, session, tmp_path):
    def night(texts, date=0, options=(), **keys):
        table = pl.DataFrame(list(texts.items()), {"key": pl.Int64, "text": pl.String}, orient="row")
        job = make_job(table, **{"id": "key", "keep": "text", "tasks": TASKS, "template_date": "2030-01-01"} | keys)
        folder = tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}"
        return session.run(
            job, **{"output": folder, "date": day(date), "kv_memory": "4MB", "max_failed": "100%"} | dict(options)
        )

    return night


@pytest.mark.parametrize("mode", ["replace", "merge"])
def test_after_each_random_night_the_table_is_that_of_a_fresh_run(night, target, tmp_path, mode):
    rng, rows, corrections, before, file = random.Random(mode + target.kind), {}, {}, {}, tmp_path / "corrections.csv"
    for date in range(trials(4, 6)):
        old, new_keys = dict(rows), range(10 * date, 10 * date + rng.randint(2, 5))
        edited = rng.sample(sorted(rows), len(rows) // 4)
        rows |= {key: None if rng.random() < 0.1 else " ".join(rng.choices(WORDS, k=4)) for key in [*new_keys, *edited]}
        for key in rng.sample(sorted(old), len(old) // 5 * (mode == "replace")):
            del rows[key]
        fixed = rng.choice(sorted(rows))
        corrections[fixed] = rng.choice(LABELS)
        file.write_text("key,kind\n1,\n" + "".join(f"{key},{label.upper()}\n" for key, label in corrections.items()))
        tonight = rows if mode == "replace" else {key: rows[key] for key in {*new_keys, *edited, fixed}}
        keys = {"corrections": file, "publish": target.keys | {"mode": mode}}
        result = night(tonight, date, **keys)
        fresh = night(rows, date, {"cache": "prefix"}, corrections=file).results.rows_by_key(
            "key", named=True, unique=True
        )
        table = target.read()
        assert table.keys() == rows.keys()
        assert not any(name.endswith("_tokens") for name in table[fixed])
        for key, row in table.items():
            assert row == pytest.approx({name: fresh[key].get(name, row[name]) for name in row}, abs=1e-4)
            assert (
                (row["kind"], True) == (corrections[key], row["kind_corrected"])
                if key in corrections
                else not row["kind_corrected"]
            )
        differ = {
            key
            for key in table.keys() & before.keys()
            if any(table[key][n] != before[key][n] for n in ("kind", "why?", "status"))
        }
        assert {key for key, row in table.items() if row["answered_on"] == day(date)} == differ | set(new_keys)
        edits = {key for key in rows.keys() & old.keys() if rows[key] != old[key]}
        changes = {
            "new": set(new_keys),
            "edited": edits,
            "removed": old.keys() - rows.keys(),
            "changed_answer": differ - edits,
        }
        assert list(result.summary["changes"].values()) == list(map(len, changes.values()))
        assert set(pl.read_parquet(result.folder / "changes.parquet").rows()) == {
            (key, kind) for kind, own in changes.items() for key in own
        }
        assert result.ledger.filter(task="kind", row=list(tonight).index(fixed)).is_empty()
        if rng.random() < 0.5:
            assert night(tonight, date, {"output": result.folder}, **keys).summary == result.summary
        else:
            assert night(dict.fromkeys(tonight, "an older text"), date - 1, **keys).ok
        assert target.read() == table
        before = table


def test_a_bad_night_or_a_trial_leaves_the_table(night, target, tmp_path):
    rows, publish = dict(enumerate(WORDS[:12])), target.keys
    night(rows, publish=publish)
    table, other = target.read(), {"kind": TASKS["kind"] | {"labels": ["x", "y"]}}
    bad = {
        "min_rows: the input has 0": night({}, 1, publish=publish),
        "needs 20": night(rows | {99: "a"}, 1, publish=publish, checks={"min_rows": 20}),
        "12 of the 12 unedited rows": night(rows, 1, publish=publish, tasks=other, checks={"max_changed": "10%"}),
        "8.3% right": night(
            rows | {0: "x"},
            1,
            publish=publish,
            tasks={"kind": {"prompt": "{{ key }}", "labels": ["x"], "expected": "text"}},
            checks={"min_accuracy": 0.9},
        ),
    }
    for cause, result in bad.items():
        assert not result.ok and cause in result.summary["failed_checks"][0]
    assert not night({0: None}, 1, {"max_failed": 0}, publish=publish).ok
    assert night({}, 1, publish=publish, checks={"min_rows": 0}).ok and night(rows, 1, {"limit": 2}, publish=publish).ok
    assert target.read() == table

    form = {"prompt": "{{ text }}", "schema": {"type": "array", "items": {"const": 1}, "maxItems": 1}, "max_tokens": 30}
    night({1: "\0'"}, 2, publish=publish | {"mode": "merge"}, tasks=TASKS | {"form": form})
    assert (len(merged := target.read()), merged[2]["form"], merged[1]["status"]) == (12, None, "ok")
    night(rows, 3, publish=publish, tasks=other)
    assert "why?" not in target.read()[1]


def test_a_correction_reaches_a_row_that_only_the_table_has(night, target, tmp_path, caplog):
    publish = target.keys | {"mode": "merge"}
    label = min(set(LABELS) - set(night({1: "one", 2: "two"}, publish=publish).results["kind"]))
    pl.DataFrame({"key": [1, 2, 404], "kind": [label, None, "a"]}).write_excel(file := tmp_path / "fixes.xlsx")
    for date in (1, 2):
        changes = night({3: "three"}, date, publish=publish, corrections=file).summary["changes"]
        row = target.read()[1]
        assert (row["kind"], row["kind_corrected"], row["why?"], row["answered_on"]) == (label, True, None, day(1))
        assert changes["changed_answers"] == (date == 1)
    assert "'404'" in caplog.text and "'1'" not in caplog.text


def test_a_table_of_other_origin_is_refused(night, target, tmp_path, request):
    if target.kind == "parquet":
        pl.DataFrame({"key": [1]}).write_parquet(target.keys["to"])
    elif target.kind == "s3":
        request.getfixturevalue("bucket").put("t.parquet", "mine")
    elif target.kind == "sqlite":
        sqlite3.connect(target.keys["to"]).execute(f"CREATE TABLE {QUOTED} (key)").connection.close()
    else:
        execute(target.keys["to"], f"CREATE TABLE {QUOTED} (key int PRIMARY KEY)")
    with pytest.raises(JobError, match="prefixflow did not make it"):
        night({1: "one"}, publish=target.keys)


@pytest.mark.parametrize(
    ("times", "keys", "outcome"),
    [
        (["9", "10", "1"], {"newest": "at"}, "y"),
        (["2030-01-01T10:00+00:00", "2030-01-01T11:00+02:00", None], {"newest": "at"}, "x"),
        (["1", "2", "3"], {}, "rows 0 and 1 have the same one"),
        (["1", "1", "3"], {"newest": "at"}, "rows 0 and 1 differ"),
        (["01/02/2030", "02/01/2030", None], {"newest": "at"}, "a number or an ISO time"),
        (
            ["1", "2", "3"],
            {"newest": "at", "corrections": "key,kind\n2,d"},
            "task 'kind' of '2': 'd' is not one of the labels",
        ),
        (["1", "2", "3"], {"newest": "at", "corrections": "key,kind\n2,a\n2,b"}, "contradicts row 0"),
    ],
)
def test_ids_and_corrections_are_checked(make_job, run, tmp_path, times, keys, outcome):
    if "corrections" in keys:
        (tmp_path / "fixes.csv").write_text(keys["corrections"])
        keys = keys | {"corrections": tmp_path / "fixes.csv"}
    rows = {"key": [1, 1, 2], "text": list("xyz"), "at": times}
    job = make_job(rows, id="key", keep="text", tasks=TASKS, publish=tmp_path / "t.parquet", **keys)
    if len(outcome) == 1:
        run(job)
        assert pl.read_parquet(tmp_path / "t.parquet")["text"].to_list() == [outcome, "z"]
    else:
        with pytest.raises(JobError, match=outcome):
            plan_job(job)


def test_plan_counts_tonights_rows_and_names_a_change_and_compare_publishes_nothing(make_job, run, tmp_path):
    def job(rows, prompt="{{ text }}"):
        return make_job(
            {"key": range(rows), "text": WORDS[:rows]}, id="key", tasks={"a": prompt}, publish=tmp_path / "t.parquet"
        )

    compare_job(job(2), tmp_path / "compared", kv_memory="4MB")
    assert not (tmp_path / "t.parquet").exists()
    run(job(4), cache="all")
    grown, changed = plan_job(job(6)), plan_job(job(6, "{{ text }}?"))
    assert (grown.computed_rows, grown.job_changes, changed.computed_rows, changed.job_changes) == (
        2,
        [],
        6,
        ["tasks.a.prompt"],
    )
    assert 0 < grown.own_cost["usd"] < changed.own_cost["usd"]


def test_nights_of_other_types_late_versions_and_torn_lines(make_job, session, target, tmp_path):
    def night(table, mode="merge"):
        job = make_job(
            table, id="key", keep="zip", newest="at", tasks={"a": "{{ zip }}"}, publish=target.keys | {"mode": mode}
        )
        return session.run(job, tmp_path / "run", kv_memory="4MB", overwrite=True, max_failed=1)

    def lines(*rows):
        (tmp_path / "in.csv").write_text("\n".join(["key,zip,at", *rows]))
        return tmp_path / "in.csv"

    night({"key": [7.0, 12345678901.0], "zip": [1, 2], "at": [10, 10]})
    night(lines("007,01234,1", "7,late,9"))
    night(pa.table({"key": pa.array(["12345678901"] * 2, pa.string_view()), "zip": ["old", "new"], "at": [11, 12]}))
    table = {key: row["zip"] for key, row in target.read().items()}
    assert table == {"7": "1", "007": "01234", "12345678901": "new"}
    assert not night(lines("007,1,1", "7,1,1,torn", "12345678901,1,1"), "replace").ok and len(target.read()) == 3
