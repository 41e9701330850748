import json
from pathlib import Path

import polars as pl
import pytest

from prefixflow.pipeline import JobError, plan_job
from tests.pipeline.oracle import tree_size
from tests.tiny import SENTENCES

SAMPLE_JOBS = sorted((Path(__file__).parents[3] / "sample_jobs").glob("*/job.yaml"))
DESCRIBED = "labels:\n- yes: it is\n- 007: an agent"
LABEL_FILES = {
    "labels.txt": ("yes\n\n007\n", "labels: yes, 007"),
    "labels.yaml": ("yes: it is\n007: an agent", DESCRIBED),
    "labels.json": ('[{"yes": "it is"}, {"007": "an agent"}]', DESCRIBED),
    "described.jsonl": ('{"label": "yes", "description": "it is"}\n{"label": "007"}', "labels:\n- yes: it is\n- 007"),
    "bare.jsonl": ('{"label": "yes"}\n{"label": "007"}', "labels: yes, 007"),
}


@pytest.fixture
def shown(make_job, show):
    return lambda **task: show(make_job({"text": ["a"]}, tasks={"t": {"prompt": "Which?", **task}}))["text"]


@pytest.mark.parametrize("name", LABEL_FILES)
def test_labels_come_from_any_kind_of_file(shown, tmp_path, name):
    contents, listing = LABEL_FILES[name]
    (tmp_path / name).write_text(contents)
    assert f"{listing}<|im_end|>" in shown(labels=tmp_path / name)


def test_a_template_that_places_the_labels_or_the_schema_shows_them_once(shown):
    pairs = {"yes": "it is", "007": "an agent"}
    assert shown(labels=pairs, prompt="Pick from these labels:\n{{ labels }}").count(DESCRIBED) == 1
    assert shown(labels=pairs, prompt="{{ labels | join('/') }}").startswith("<|im_start|>user\nyes/007<")
    assert shown(schema={"type": "null"}, prompt="As {{ schema }}").startswith('<|im_start|>user\nAs {"type": "null"}<')


def test_a_schema_comes_from_a_file(shown, tmp_path):
    (tmp_path / "schema.yaml").write_text("type: string\nmaxLength: 3")
    assert '{"type": "string", "maxLength": 3}' in shown(schema=tmp_path / "schema.yaml")


def test_a_changed_label_file_is_another_run(make_job, run, tmp_path):
    job = make_job({"text": ["a"]}, tasks={"t": {"prompt": "?", "labels": tmp_path / "labels.txt"}})
    (tmp_path / "labels.txt").write_text("a\nb")
    run(job, tmp_path / "out")
    (tmp_path / "labels.txt").write_text("a\nc")
    with pytest.raises(JobError, match="overwrite"):
        run(job, tmp_path / "out")


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"labels": ["a"], "schema": {}}, "not both"),
        ({"labels": ["a"], "temperature": 1.0}, "temperature would do nothing"),
        ({"labels": "a, b"}, "expected a list"),
        ({"labels": "missing.txt"}, "cannot read"),
        ({"scores": True}, "needs 'labels'"),
        ({"schema": {}, "stop": "}"}, "cut the JSON"),
        ({"examples": 3}, "examples"),
        ({"examples": [{"user": "a"}]}, "assistant"),
    ],
)
def test_keys_that_do_not_fit_are_refused(shown, task, cause):
    with pytest.raises(JobError, match=cause):
        shown(**task)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_each_row_of_a_request_table_may_have_labels_or_a_schema(make_job, run, tmp_path, suffix):
    def fixed(key):
        return {"type": "object", "properties": {key: {"const": "x"}}, "required": [key]}

    own = [{"labels": ["a"]}, {"labels": ["b"]}, {"schema": fixed("c")}, {"schema": fixed("d")}, {"max_tokens": 1}]
    own += [{"labels": ["a", "a"]}, {"schema": {"type": "text"}}, {"labels": ["a"], "schema": fixed("c")}]
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": "Which?", **keys}) for keys in own))
    pl.read_ndjson(path).write_parquet(path.with_suffix(".parquet"))
    results = run(make_job(path.with_suffix(f".{suffix}"), max_tokens=None)).results
    assert results["error_code"].to_list() == [None] * 5 + ["invalid_labels", "invalid_schema", "invalid_setting"]
    assert results["output"][:4].to_list() == ["a", "b", '{"c": "x"}', '{"d": "x"}']
    assert results["output_probability"].is_not_null().to_list() == [True] * 2 + [False] * 6


def test_three_tasks_with_their_own_examples_compute_their_document_once(make_job, run, meter, tokenizer):
    tasks = {
        "kind": {"prompt": "Kind?", "labels": ["lease", "sale"], "examples": [{"user": "Rent", "assistant": "lease"}]},
        "paid": {"prompt": "Paid?", "schema": {"type": "boolean"}, "examples": [{"user": "Due", "assistant": False}]},
        "gist": {"prompt": "Gist?", "examples": [{"user": "A long text", "assistant": "Short"}]},
    }
    documents = [" ".join(SENTENCES[3:5]), " ".join(SENTENCES[6:8])]
    job = make_job({"text": documents}, document="text", tasks=tasks, max_tokens=8)
    result = run(job)
    prompts = [prompt["token_ids"] for row in range(2) for prompt in plan_job(job, show=row).prompts]
    assert result.ok
    assert result.summary["computed_tokens"] == tree_size(prompts)
    assert result.summary["forward_tokens"] == meter.tokens
    for document, cached in zip(documents, result.results["cached_tokens"], strict=True):
        assert cached >= 2 * len(tokenizer.encode(document))


@pytest.mark.parametrize("path", SAMPLE_JOBS, ids=lambda path: path.parent.name)
def test_a_sample_job_plans_without_error_and_shows_reuse(path):
    plan = plan_job(path)
    assert not plan.errors
    assert plan.computed_tokens < 0.7 * plan.prompt_tokens
