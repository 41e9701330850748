"""Seeded random input for the parsers. `FUZZ_ROUNDS=20000` makes it a long run."""

import csv
import io
import json
import os
import random
from contextlib import suppress

import pytest

from prefixflow.pipeline import Job
from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.job.caching import CachingSettings, duration_seconds
from prefixflow.pipeline.job.yaml_file import parse_yaml
from prefixflow.pipeline.tables import json_files
from prefixflow.pipeline.tables.reading import ReadingSettings
from prefixflow.pipeline.tables.rows import read_rows
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.templates.condition import Condition
from prefixflow.pipeline.templates.spelled import spelled
from prefixflow.pipeline.templates.untyped import Untyped

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "200"))
SIGNS = [*"\"',;|\t\n\r []{}:\\#&*!-0\0é\ufeff\x1f", "\r\n", "word", "12", "null", '""']
JOB = """model: m
input: [a.csv, b.csv]
keep: [a, {b: c}]
cache_ttl: 30d
sensitive: {column: s, patterns: [email]}
tasks:
  a: &a
    prompt: "{{ text }}"
    labels: [yes, 007, {x: y}]
  b: {<<: *a, for_each: [1.10, {k: v}], when: a == 1}
  c:
    prompt: |
      Say
    schema: {type: object, properties: {n: {type: string, enum: [1, true]}}, required: [n]}
"""
YAML_SIGNS = [*SIGNS, "? ", "- ", "<<: ", "*a", "&b ", "~", "=", "0x_", "0b_", "._", "2020-13-01", "[a]: "]
YAML_SIGNS += [
    f"!!{tag} " for tag in ("int", "float", "bool", "set", "binary", "timestamp", "omap", "map", "seq", "str")
]


@pytest.fixture
def rng():
    return random.Random(0)


def text(rng, most=5, signs=SIGNS):
    return "".join(rng.choices(signs, k=rng.randint(0, most)))


def damaged(rng, source, signs=SIGNS):
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(source))
        source = source[:at] + text(rng, 2, signs) + source[at + rng.choice([0, 0, 1, 4]) :]
    return source


def value(rng, depth=2):
    kind = rng.randrange(6 if depth else 4)
    if kind < 4:
        return [text(rng), rng.randint(-(10**20), 10**20), rng.random(), rng.choice([True, None])][kind]
    items = [value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return items if kind == 4 else {text(rng): item for item in items}


def read(path, source, **settings):
    path.write_bytes(source.encode())
    table = Table(path, path.parent, settings=ReadingSettings(**settings))
    return list(read_rows(table.batches(table.names), table.names))


def test_csv_reads_back_as_written_and_damage_is_a_row_error_or_a_refusal(rng, tmp_path):
    for _ in range(ROUNDS):
        separator, names = rng.choice(",;\t|"), ["id", "text", "note"][: rng.randint(2, 3)]
        # A quoted cell with a tab and a line break can also be two rows of a TSV that has no quoting.
        signs = [sign for sign in SIGNS if not sign == separator == "\t"]
        rows = [[str(n), *(f"a{text(rng, 5, signs)}" for _ in names[1:])] for n in range(rng.randint(1, 6))]
        dialect = {"quoting": rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), "delimiter": separator}
        csv.writer(written := io.StringIO(), **dialect).writerows([names, *rows])
        source = written.getvalue()
        found = read(tmp_path / "rows.csv", source)
        assert [row.cells for row in found] == [dict(zip(names, row, strict=True)) for row in rows], repr(source)
        for broken in (damaged(rng, source), text(rng, 12)):
            with suppress(JobError):
                read(tmp_path / rng.choice(["rows.csv", "rows.tsv"]), broken, columns=rng.choice([None, None, names]))


def test_a_json_array_is_read_as_the_json_module_reads_it(rng, tmp_path, monkeypatch):
    for _ in range(ROUNDS):
        monkeypatch.setattr(json_files, "_BUFFER", rng.choice([16, 17, 64, 4096]))
        items = [{"a": value(rng)} for _ in range(rng.randint(0, 4))]
        whole = json.dumps(items, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        assert [row.cells["a"] for row in read(tmp_path / "rows.json", whole)] == [item["a"] for item in items]
        broken = "[" + damaged(rng, whole[1:])
        try:
            expected = json.loads(broken)
        except ValueError:
            with pytest.raises(JobError):
                read(tmp_path / "rows.json", broken)
        else:
            with suppress(JobError):  # Two keys may now mean one column.
                assert len(read(tmp_path / "rows.json", broken)) == len(expected), repr(broken)


def test_a_damaged_job_file_is_a_job_or_a_refusal(rng, tmp_path):
    assert list(Job(**parse_yaml(JOB, "job.yaml", ())).tasks) == ["a", "b", "c"]
    for _ in range(ROUNDS):
        (tmp_path / "job.yaml").write_bytes(damaged(rng, JOB, YAML_SIGNS).encode())
        with suppress(JobError):
            Job.from_file(tmp_path / "job.yaml")


def test_a_spelled_list_is_its_value_and_damage_is_named(rng):
    for _ in range(ROUNDS * 5):
        items = [value(rng) for _ in range(rng.randint(0, 3))]
        source = rng.choice([json.dumps, repr])(items)
        with suppress(ValueError):  # What is both JSON and Python is read as JSON.
            items = json.loads(source)
        assert spelled(source, "cell", "items") == items
        broken = rng.choice([damaged(rng, source), source.replace("[", rng.choice(["[", "-"]) * 3000 + "[", 1)])
        assert isinstance(spelled(Untyped(broken), "cell", "list"), str | list | tuple)
        try:
            assert isinstance(spelled(broken, "cell", "items"), list | dict | set | tuple) or not broken.strip()
        except TypeError as error:
            assert "'cell' is text" in str(error)


def test_a_duration_is_its_seconds_or_is_refused(rng):
    units = {"": 1, "s": 1, "m": 60, " minutes": 60, "h": 3600, " hour": 3600, "d": 86_400, " weeks": 604_800}
    for _ in range(ROUNDS * 5):
        number, unit = rng.randint(1, 9999) / 4, rng.choice(list(units))
        assert duration_seconds(f"{number}{unit}") == number * units[unit]
        with suppress(ValueError):
            broken = damaged(rng, f"{number}{unit}", [*SIGNS, "9" * 400, "e", "inf"])
            assert 0 < CachingSettings(cache_ttl=broken).cache_ttl < float("inf")


def test_a_condition_means_what_python_means_and_damage_is_a_row_error_or_a_refusal(rng):
    def expression(depth):
        if not depth:
            return f"{rng.choice('ab')} {rng.choice(['==', '!=', '<', '>='])} {rng.choice(['a', '0', '2', '1.5'])}"
        return f"{rng.choice(['', 'not '])}({expression(depth - 1)} {rng.choice(['and', 'or'])} {expression(0)})"

    signs = [*SIGNS, *"()~.%", "%}", "{{", " in ", " is ", "**", "(" * 200, "9" * 5000, "9**9**9"]
    for _ in range(ROUNDS):
        source, numbers = expression(rng.randint(0, 2)), {name: rng.randint(0, 3) for name in "ab"}
        cells = {name: Untyped(number) for name, number in numbers.items()}
        assert Condition(source, "when").holds(cells) == eval(source, numbers), source
        with suppress(JobError, RowError):
            condition = Condition(damaged(rng, source, signs), "when")
            list(condition.compared_with("a"))
            condition.holds(dict.fromkeys(condition.names, cells["a"]))
