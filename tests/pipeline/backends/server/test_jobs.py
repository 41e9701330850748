import json

import polars as pl
import pytest

from prefixflow.pipeline import Job, JobError, plan_job, report_runs, run_job

TEXTS = pl.DataFrame({"text": ["My parcel is late.", "I paid twice.", "My parcel is late."], "team": list("aab")})
SCHEMA = {"type": "object", "properties": {"days": {"type": "integer"}}, "required": ["days"]}
LABEL = {"prompt": "What is this about? {{ text }}", "labels": ["delivery", "payment"]}


@pytest.mark.parametrize("model", ["own", "gpt-4o-mini", "claude-sonnet-4-5"])
def test_every_kind_of_task_runs(serve, tmp_path, model):
    stand_in, keys = serve(model)
    tasks = {
        "topic": LABEL,
        "facts": {"prompt": "List the facts of {{ text }}", "schema": SCHEMA},
        "reply": {"prompt": "Reply to this {{ topic }} ticket: {{ text }}"},
    }
    run = run_job(Job(input=TEXTS, tasks=tasks, **keys), tmp_path / "run")
    results, ledger = run.results, run.ledger
    assert run.summary["failed_rows"] == 0
    assert set(results["topic"]) <= {"delivery", "payment"}
    assert results["facts"].struct["days"].null_count() == 0
    assert f"Reply to this {results['topic'][0]} ticket" in json.dumps(stand_in.bodies)
    assert set(ledger["model"]) == {model}
    assert ledger.filter(cache="duplicate")["usd"].to_list() == [0, 0, 0]
    parts = ledger["computed_tokens"] + ledger["cached_tokens"] + ledger["skipped_tokens"]
    assert (ledger["prompt_tokens"] == parts).all()
    assert run.summary["server"]["expected"]["requests"] == stand_in.counts["billed"] == 6
    assert "On the server" in report_runs(run.folder, price="openai:gpt-4o-mini").read_text()


def test_tasks_on_one_document_share_it_at_a_provider_whatever_their_schemas(serve, questions, tmp_path):
    stand_in, keys = serve("claude-sonnet-4-5")
    stand_in.answer = lambda text, _: '```json\n{"days": 3}\n```' if "facts" in text else "**Payment**."
    tasks = {"topic": LABEL | {"prompt": "Topic?"}, "facts": {"prompt": "List the facts.", "schema": SCHEMA}}
    run = run_job(Job(input=questions(keys, each=1).input, document="text", tasks=tasks, **keys), tmp_path / "run")
    assert run.results.select("topic", "facts").unique().rows() == [("payment", {"days": 3})]
    assert (run.ledger["cached_tokens"] > 1024).sum() == 5


def test_tenants_get_their_own_salt_and_sensitive_rows_are_not_stored(serve, tmp_path):
    stand_in, keys = serve()
    job = Job(input=TEXTS.with_columns(secret=True), tenant="team", sensitive="secret", tasks={"topic": LABEL}, **keys)
    for name in ("first", "second"):
        run_job(job, tmp_path / name)
    assert len(stand_in.bodies) == 6
    assert len({body["cache_salt"] for body in stand_in.bodies}) == 2


def test_a_batch_file_runs_on_a_server(serve, tmp_path):
    stand_in, keys = serve()
    body = {"model": "own", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}
    body |= {"n": 2, "temperature": 0.8}
    lines = [{"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body} for name in "ab"]
    (tmp_path / "batch.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run_job(tmp_path / "batch.jsonl", tmp_path / "run", server=keys["server"]["url"])
    replies = map(json.loads, (tmp_path / "run/output.jsonl").read_text().splitlines())
    for reply in replies:
        assert [choice["message"]["content"][:5] for choice in reply["response"]["body"]["choices"]] == ["reply"] * 2
    assert len({body["seed"] for body in stand_in.bodies}) == 4


def test_each_task_has_its_own_model_here_or_there(serve, tmp_path, tiny_model):
    stand_in, keys = serve()
    tasks = {"topic": LABEL | {"model": tiny_model}, "reply": {"prompt": "Reply about {{ topic }}: {{ text }}"}}
    run = run_job(Job(input=TEXTS[:2], tasks=tasks, **keys), tmp_path / "run")
    assert run.ok
    assert dict(run.ledger.select("task", "model").rows()) == {"topic": str(tiny_model), "reply": "own"}
    assert stand_in.counts["billed"] == 2
    assert run.results["usd"].sum() == pytest.approx(stand_in.usd)
    assert "On the server" in report_runs(run.folder).read_text()


def test_a_plan_without_a_tokenizer_is_an_estimate():
    plan = plan_job(Job(input=TEXTS, tasks={"topic": LABEL}, model="any", server="http://127.0.0.1:9/v1"))
    assert (plan.tokenizer, plan.server["requests"], plan.server["usd"]) == ("estimate", 2, None)


@pytest.mark.parametrize(
    ("job", "task", "options", "words"),
    [
        ({}, {"scores": True}, {}, "cannot take 'scores'"),
        ({"adapter": "some/lora"}, {}, {}, "'adapter' cannot be used with a server"),
        ({}, {}, {"raw": True}, "--raw cannot be used"),
        ({}, {}, {"dtype": "bfloat16"}, "--dtype is for a model that runs here"),
        ({}, {}, {"max_cost": 1}, "needs the rates"),
        ({"document": "text", "long_documents": "map_reduce"}, {"prompt": "Topic?"}, {}, "set max_context"),
        ({"server": "http://me:secret@127.0.0.1:9/v1"}, {}, {}, "holds no login"),
        ({"server": {"url": "openai", "api_key_env": "HOME"}}, {}, {}, "PREFIXFLOW_"),
        ({"server": {"url": "http://127.0.0.1:9", "batch": True}}, {}, {}, "for openai and anthropic"),
    ],
)
def test_what_a_server_cannot_do_is_refused_before_any_request(serve, tmp_path, job, task, options, words):
    stand_in, _ = serve()
    keys = {"input": TEXTS, "model": "own", "server": stand_in.url, "tasks": {"topic": LABEL | task}} | job
    with pytest.raises(JobError, match=words) as raised:
        run_job(Job(**keys), tmp_path / "run", **options)
    assert "secret" not in str(raised.value)
    assert not stand_in.counts["calls"]


def test_unsure_rows_escalate_to_a_server(serve, tiny_model, tmp_path):
    stand_in, keys = serve("gpt-4o-mini")
    task = LABEL | {"labels": ["a", "b"], "escalate": {"below": 1, **keys}}
    run = run_job(Job(model=tiny_model, input=TEXTS, tasks={"topic": task}), tmp_path / "run", kv_memory="4MB")
    assert set(run.results["topic_model"]) == {"gpt-4o-mini"}
    assert stand_in.counts["billed"] == 2
    assert run.summary["escalation"]["topic"]["second"]["usd"] == pytest.approx(run.summary["usd"])
