import json
import weakref

import polars as pl
import pyarrow.parquet as pq
import pytest

from prefixflow.engine.kv import LayerKV
from prefixflow.pipeline import Job, JobError, plan_job, run_job
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.run.steps import open_run
from tests.pipeline.oracle import chat_ids, generate, nested_prompts, tree_size
from tests.tiny import save_model


def test_each_answer_sits_on_its_own_row(make_job, run, tiny_model, tokenizer):
    prompts = nested_prompts()
    prompts += [prompts[0], prompts[1][:60]]
    limits = [1 + index % 6 for index in range(len(prompts))]
    answers = generate(tiny_model, [chat_ids(tokenizer, prompt) for prompt in prompts], 6)
    expected = [tokenizer.decode(a[:n], skip_special_tokens=True) for a, n in zip(answers, limits, strict=True)]
    assert len(set(expected)) > 8
    for column, failing in ((prompts, prompts[0] * 9), (limits, 2), (expected, None)):
        column.insert(5, failing)

    results = run(make_job({"prompt": prompts, "max_tokens": limits}), shard_rows=4).results

    assert results["row"].to_list() == list(range(len(prompts)))
    assert results["output"].to_list() == expected
    assert results["status"].to_list() == ["error" if text is None else "ok" for text in expected]


def test_shared_prefix_is_charged_once_as_the_model_counts_it(make_job, run, meter):
    prompts = ["~" * 100 + mark * 10 for mark in "@#^"]
    result = run(make_job({"prompt": prompts}, max_tokens=1), raw=True)
    totals = [result.summary[f"{kind}_tokens"] for kind in ("prompt", "computed", "cached", "decode", "forward")]
    assert totals == [330, 130, 200, 0, 130]
    assert meter.tokens == 130
    assert result.results["amortized_tokens"].to_list() == pytest.approx([100 / 3 + 10] * 3)
    assert sorted(result.results.select("computed_tokens", "shared_tokens", "cache").rows()) == [
        (10, 0, "prefix"),
        (10, 0, "prefix"),
        (110, 100, "none"),
    ]


@pytest.mark.parametrize(("order", "shard_rows"), [(0, None), (1, 1), (2, 5)])
def test_computes_exactly_the_tree_in_any_order_and_shard_size(make_job, run, tokenizer, meter, order, shard_rows):
    prompts = nested_prompts(order)
    job = make_job({"prompt": prompts})
    summary = run(job, shard_rows=shard_rows).summary
    tree = tree_size(chat_ids(tokenizer, prompt) for prompt in prompts)
    assert summary["computed_tokens"] == plan_job(job).computed_tokens == tree
    assert summary["forward_tokens"] == meter.tokens


def test_cache_off_gives_the_same_answers_and_reuses_nothing(make_job, run, meter):
    job = make_job({"prompt": nested_prompts()})
    off = run(job, cache="off")
    assert off.summary["computed_tokens"] == off.summary["prompt_tokens"] == plan_job(job, cache="off").computed_tokens
    assert off.summary["forward_tokens"] == meter.tokens
    assert off.results.select("cached_tokens", "shared_tokens", "cache").unique().rows() == [(0, 0, "none")]
    assert run(job, cache="prefix").results["output"].equals(off.results["output"])


def test_too_long_a_row_fails_alone_and_the_window_is_exact(make_job, run):
    job = make_job({"prompt": ["~" * length for length in (5, 508, 509, 7, 9)]})
    result = run(job, raw=True)
    assert result.results["error_code"].to_list() == [None, None, "too_long", None, None]
    assert all(part in result.results["error"][2] for part in ("'output'", "row 2", "509", "512"))
    assert result.results["prompt_tokens"].to_list() == [5, 508, 0, 7, 9]
    assert (result.summary["failed_rows"], result.ok) == (1, False)


def test_default_answer_takes_what_the_window_leaves(make_job, run):
    results = run(make_job({"prompt": ["~" * 17, "~" * 20, ""]}, max_tokens=None, max_context=20), raw=True).results
    assert results.select("completion_tokens", "output_finish_reason", "error_code").rows() == [
        (3, None, "answer_cut_off"),
        (0, None, "too_long"),
        (0, None, "empty_prompt"),
    ]


def test_row_too_big_for_the_pool_fails_alone(make_job, run):
    results = run(make_job({"prompt": ["~" * 10, "~" * 400]}), raw=True, kv_memory=30_000).results
    assert results["error_code"].to_list() == [None, "kv_memory"]
    assert "--kv-memory" in results["error"][1]


@pytest.mark.parametrize(("max_failed", "ok"), [(0, False), (1, True), ("24%", False), ("25%", True)])
def test_max_failed_decides_whether_the_run_is_ok(make_job, run, max_failed, ok):
    assert run(make_job({"prompt": ["a", None, "b", "c"]}), max_failed=max_failed).ok is ok


def test_no_rows_or_only_errors_keep_the_schema_and_load_no_weights(make_job, run, meter):
    table = pl.DataFrame({"key": [7, 8], "text": [None, "a"]})
    keys = {"id": "key", "tasks": {"answer": "{{ text }}"}}
    empty, none, failed = (
        run(make_job(table.clear(), **keys)),
        run(make_job(table, **keys), limit=0),
        run(make_job(table.head(1), **keys)),
    )
    assert meter.engines == 0
    assert [(len(r.results), len(r.ledger), r.ok) for r in (empty, none, failed)] == [(0, 0, True)] * 2 + [
        (1, 1, False)
    ]
    assert failed.summary["errors"][0]["code"] == "null_value"
    schema = pq.read_schema(run(make_job(table, **keys)).results_path)
    assert all(pq.read_schema(result.results_path) == schema for result in (empty, none, failed))


def test_default_folder_is_named_for_the_job_and_its_fingerprint(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pl.DataFrame({"prompt": ["a"]}).write_parquet("tickets.parquet")
    first, second = (run_job("tickets.parquet", model=tiny_model, max_tokens=n, kv_memory="1MB") for n in (1, 2))
    assert first.folder != second.folder
    assert str(first.folder).startswith("runs/tickets-")
    assert json.loads((first.folder / "summary.json").read_text()) == first.summary


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"tasks": {"a": "{{ txt }}"}}, {}, "'txt'.*Did you mean 'text'.*text, status"),
        ({"tasks": {"a": "{{ text"}}, {}, "tasks.a.prompt, line 1"),
        ({"system": "{{ tone }}"}, {}, "system names the column 'tone'"),
        ({"document": "body"}, {}, "document names the column 'body'"),
        ({"id": "key"}, {}, "id names the column 'key'"),
        ({"context": "absent.txt"}, {}, "context: cannot read"),
        ({"keep": ["status"]}, {}, "'status' cannot be kept"),
        ({"keep": {"a": "text"}}, {}, "column of task 'a'"),
        ({"id": "text", "keep": {"text": "status"}}, {}, "id column"),
        ({"tasks": {"error": "x"}}, {}, "rename the task"),
        ({"tasks": {"a": "x", "a_finish_reason": "y"}}, {}, "rename the task"),
        ({"tasks": {}}, {}, "needs 'prompt' or 'messages'.*text, status"),
        ({"max_context": 513}, {}, "window is 512"),
        ({"model": None}, {}, "no model"),
        ({"model": "./absent"}, {}, "no folder"),
        ({"system": "\ud83d"}, {}, "system.*surrogate"),
        ({"tools": [{"name": "\ud83d"}]}, {}, "tools.*surrogate"),
        ({"chat_template_options": {"tokenize": True}}, {}, "chat_template_options"),
        ({}, {"kv_memory": "lots"}, "--kv-memory"),
        ({}, {"max_failed": "101%"}, "--max-failed"),
        ({}, {"dtype": "int3"}, "int3"),
        ({}, {"cach": "off"}, "Did you mean 'cache'"),
    ],
)
def test_wrong_job_loads_no_weights_and_writes_nothing(make_job, run, meter, tmp_path, keys, options, message):
    with pytest.raises(JobError, match=message):
        run(make_job([{"text": "a", "status": "new"}], **{"tasks": {"a": "{{ text }}"}, **keys}), **options)
    assert meter.engines == 0
    assert not list(tmp_path.iterdir())


def test_plan_needs_no_weights(tmp_path, tokenizer):
    folder = save_model(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    job = Job(model=folder, input={"text": ["a", None, "b"]}, tasks={"x": "{{ text }}", "y": "{{ text }}?"})
    plan = plan_job(job)
    prompts = [chat_ids(tokenizer, text) for text in ("a", "a?", "b", "b?")]
    assert (plan.rows, plan.requests, plan.failed_rows) == (3, 4, 1)
    assert (plan.prompt_tokens, plan.computed_tokens) == (sum(map(len, prompts)), tree_size(prompts))
    with pytest.raises(JobError, match="no row 3; the input has 3 rows"):
        plan_job(job, show=3)


def test_a_run_that_is_still_referred_to_frees_its_pool(make_job, monkeypatch, tmp_path):
    layers, start = weakref.WeakSet(), LayerKV.__init__
    monkeypatch.setattr(LayerKV, "__init__", lambda self, *rest: (layers.add(self), start(self, *rest))[1])
    with open_run(make_job([{"prompt": "The river"}]), Options(output=tmp_path / "run")) as run:
        run.prepare()
        assert layers
    assert not layers
