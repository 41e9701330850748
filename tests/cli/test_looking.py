"""`show`, `diff`, `status` and `--sample`."""

import json
import shutil
from functools import partial
from pathlib import Path

import polars as pl
import pytest
from scipy.stats import binomtest

from prefixflow.pipeline import Job, read_run, run_job
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.run.steps import open_run
from tests.tiny import SENTENCES

RELEASE = Path(__file__).parents[1] / "releases/457fd3c"
HOSTILE = "\x1b[2J\x9b31m\u202e"
TEXTS = [f"{HOSTILE}{number} {SENTENCES[number % 8][number % 30 :]}" for number in range(40)]
TABLE = pl.DataFrame({"key": [f"k{n}" for n in range(40)], "text": TEXTS, "truth": ["a", "b"] * 20})
run = partial(run_job, cache="prefix", kv_memory="4MB")


@pytest.fixture
def job(tiny_model):
    def make(prompt="{{ text }}", table=TABLE, more=(), **keys):
        tasks = {"kind": {"prompt": prompt, "labels": ["a", "b"], "expected": "truth"}, **dict(more)}
        return Job(model=tiny_model, input=table, tasks=tasks, max_tokens=2, **keys)

    return make


@pytest.fixture
def ask(prefixflow):
    def ask(*arguments):
        status, out, err = prefixflow(*arguments, "--json")
        assert status == 0, err
        assert not set(HOSTILE) - set("[2J31m") & set(out + prefixflow(*arguments).out)
        return list(map(json.loads, out.splitlines()))

    return ask


def test_show_picks_rows_and_gives_their_input_and_prompts(job, ask, prefixflow, bucket):
    table = TABLE.with_columns(pl.when(pl.col("key") != "k3").then("text"))
    more = {"each": {"prompt": "{{ text }} {{ item }}", "for_each": ["x", "y"]}}
    results = run(job(table=table, id="key", more=more), bucket.url("run")).results
    show = partial(ask, "show", bucket.url("run"))
    wrong = show("--wrong")
    assert [row["row"] for row in wrong] == results.filter(pl.col("kind").ne_missing(TABLE["truth"]))["row"].to_list()
    assert all(row["input"] == {"text": table["text"][row["row"]]} and row["key"] == f"k{row['row']}" for row in wrong)
    assert [(row["row"], row["kind_expected"]) for row in show("--failed")] == [(3, "b")]
    middle = results["kind_probability"].median()
    assert len(show("--below", middle, "--task", "kind")) == (results["kind_probability"] < middle).sum()
    [one] = show("--row", 7)
    assert [prompt["text"].count(TEXTS[7]) for prompt in one["prompts"]] == [1, 1, 1]
    assert ask("status", bucket.url("run"))[0]["state"] == "finished"
    for arguments, cause in [(("--row", 40), "no answered row 40"), (("--task", "kin"), "It has: kind, each")]:
        status, _, err = prefixflow("show", bucket.url("run"), *arguments)
        assert status == 2 and cause in err
    assert "not a run folder" in prefixflow("status", "nowhere").err


@pytest.mark.parametrize("id", ["key", None])
def test_diff_pairs_rows_and_tests_the_change(job, ask, id):
    before, after = run(job(id=id), "before"), run(job("{{ text }} river", id=id), "after", sample=30)
    rows = [TEXTS.index(row["input"]["text"]) for row in ask("show", "after")]
    assert len(rows) == 30 and rows == sorted(rows) != list(range(30))
    old, new, truth = before.results["kind"][rows], after.results["kind"], TABLE["truth"][rows]
    names = after.results[id or "row"]
    [found] = ask("diff", "before", "after")
    assert found["changed"] == names.filter(old != new).to_list() != []
    assert found["fixed"] == names.filter((old != truth) & (new == truth)).to_list()
    assert found["broken"] == names.filter((old == truth) & (new != truth)).to_list()
    assert found["tasks"][0]["p_value"] == pytest.approx(binomtest(len(found["fixed"]), len(found["changed"])).pvalue)
    assert {change["key"] for change in found["job"]} == {"tasks.kind.prompt", "--sample"}
    assert (found["only_before"], found["only_after"]) == (10, 0)


def test_a_run_is_read_while_it_runs_and_once_it_has_stopped(job, ask):
    table = pl.concat([TABLE, TABLE[:1].with_columns(key=pl.lit("twin"))])
    schema = {
        "type": "object",
        "properties": {"x": {"type": "boolean"}},
        "required": ["x"],
        "additionalProperties": False,
    }
    more = {"form": {"prompt": "{{ text }}", "schema": schema, "max_tokens": 40}}
    more["rare"] = {"prompt": "{{ text }}?", "labels": ["a", "b"], "expected": "truth", "when": "key == 'k0'"}
    own = job(table=table, id="key", more=more)
    with open_run(own, Options.of(output="run", shard_rows=60, kv_memory="4MB")) as running:
        assert ask("status", "run")[0]["rows"] is None
        assert ask("show", "run") == []
        running.answer(*next(running.shards()))
        [status] = ask("status", "run")
        assert status["state"] == "running" and 1 <= status["answered_rows"] <= 41
    assert ask("status", "run")[0]["state"] == "stopped"
    so_far, wrong = read_run("run").results, ask("show", "run", "--wrong")
    whole = run(own, "whole").results
    assert so_far["kind"].equals(whole["kind"][so_far["row"]]) and len(so_far) == status["answered_rows"]
    assert [row["key"] for row in wrong] == [
        r["key"] for r in ask("show", "whole", "--wrong") if r["row"] in so_far["row"]
    ]
    assert ask("diff", "run", "whole")[0]["changed"] == []


def test_sensitive_rows_are_withheld(job, ask, prefixflow):
    table = TABLE.with_columns(text=pl.lit("secret ") + pl.col("text"), sensitive=True)
    run(job(table=table, id="key"), "a"), run(job("{{ text }} river", table, id="key"), "b")
    table[:3].write_parquet("rows.parquet")
    run(job(more={"shots": {"prompt": "{{ text }}", "examples": "rows.parquet", "expected": "truth"}}), "c")
    looks = [("show", "a"), ("show", "a", "--row", 1), ("show", "c", "--row", 2)]
    for arguments in [*looks, ("diff", "a", "b"), ("diff", "a", "b", "--json"), ("report", "a")]:
        status, out, _ = prefixflow(*arguments)
        assert status == 0 and "secret" not in out and "k1" not in out
    assert "secret" not in Path("a/report.html").read_text()


@pytest.mark.parametrize("folder", sorted(RELEASE.glob("[fh]*/*")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_runs_of_the_first_release(ask, folder):
    shutil.copytree(folder, "run")
    [status], rows = ask("status", "run"), ask("show", "run")
    assert status["state"] == ("stopped" if folder.parent.name == "half" else "finished")
    assert len(rows) == status["answered_rows"] == len(read_run("run").results)
    if rows:
        assert ask("diff", "run", "run")[0]["paired"] == len(rows)


def test_without_its_work_folder_a_run_is_judged_by_its_unchanged_input(job, ask, prefixflow):
    TABLE.write_parquet("rows.parquet")
    run(job(table="rows.parquet"), "run")
    wrong = ask("show", "run", "--wrong")
    shutil.rmtree("run/work")
    assert [row["row"] for row in ask("show", "run", "--wrong")] == [row["row"] for row in wrong]
    TABLE.reverse().write_parquet("rows.parquet")
    assert "has changed or is gone" in prefixflow("show", "run").err
