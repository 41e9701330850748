import json
import re

import jsonschema
import polars as pl
import pytest

from prefixflow.engine import Engine
from prefixflow.engine.errors import RequestError
from prefixflow.pipeline import JobError, plan_job
from prefixflow.pipeline.backends.engine.decoders import Decoders
from prefixflow.pipeline.job.fitting import FittingSettings
from prefixflow.pipeline.results.columns import TOKEN_COLUMNS
from prefixflow.pipeline.store.rounds import Round, RoundFolder
from tests.pipeline.oracle import chat_ids, generate, tree_size
from tests.pipeline.tasks.fitting.texts import assert_covers, report, spans_of

REPORT = report(30)
FACT = "The vault code is 4817."


@pytest.fixture
def job_for(make_job):
    def make(*documents, **keys):
        usual = {"document": "text", "long_documents": "map_reduce", "tasks": {"a": "Why?"}}
        return make_job({"text": list(documents)}, **usual | keys)

    return make


def test_all_tasks_and_rows_share_chunks_that_are_computed_once(make_job, run, model, meter, tokenizer):
    rows = {"text": [REPORT, report(30, seed=1), REPORT], "question": ["Who?", "Who?", "When does the lease end? " * 5]}
    tasks = {"a": "{{ question }}", "b": {"prompt": "Kind?", "labels": ["lease", "sale"]}}
    result = run(make_job(rows, document="text", long_documents="map_reduce", note_tokens=4, tasks=tasks))

    chunks = spans_of(result.ledger, row=0, task="a")
    assert_covers(chunks, REPORT)
    assert all(spans_of(result.ledger, row=row, task=task) == chunks for row in (0, 2) for task in tasks)
    maps = [request for request in model.asked if request.stage == "map"]
    assert all(rows["text"][m.row][m.chunk_start : m.chunk_end] in m.text for m in maps)
    computed = result.ledger.filter(stage="map")["computed_tokens"].sum()
    # A repeated prompt runs its last token again.
    assert computed - tree_size(request.ids for request in maps) in range(len(chunks) + 1)
    assert computed < 2.1 * len(tokenizer.encode(REPORT)) + len(maps) * 60
    assert result.summary["forward_tokens"] == meter.tokens

    sums = result.ledger.group_by("row").agg(pl.col(*TOKEN_COLUMNS).sum()).sort("row")
    for column in TOKEN_COLUMNS:
        assert result.results[column].to_list() == pytest.approx(sums[column].to_list())
    assert result.summary["amortized_tokens"] == pytest.approx(result.summary["computed_tokens"])


@pytest.mark.parametrize("strategy", ["map_reduce", "retrieve", "truncate"])
def test_a_document_that_just_fits_is_sent_whole(job_for, tokenizer, strategy):
    whole = chat_ids(tokenizer, f"{report(8)}\n\nWhy?")
    fitting, over = (
        plan_job(job_for(report(8), long_documents=strategy, max_context=len(whole) + spare), show=0)
        for spare in (4, 3)
    )
    assert ([prompt["token_ids"] for prompt in fitting.prompts], fitting.overflow) == ([whole], [])
    assert over.overflow == [{"task": "a", "action": strategy, "rows": 1}]


def test_notes_are_reduced_level_by_level_in_document_order(job_for, run, model, tiny_model, tokenizer):
    def write(request):
        """Notes that never shrink."""
        return None if request.stage == "answer" else f"<{request.chunk_start}-{request.chunk_end}>" + "~" * 300

    model.write = write
    result = run(job_for(REPORT, chunk_tokens=80))

    chunks, levels = spans_of(result.ledger), []
    for span in spans_of(result.ledger, "reduce"):
        levels += [[]] if span[0] == 0 else []
        levels[-1].append(span)
    sizes = [len(chunks), *map(len, levels)]
    assert len(levels) >= 3
    assert sizes == sorted(set(sizes), reverse=True)
    for request in model.asked[len(chunks) :]:
        start = request.chunk_start or 0
        notes = [(int(a) - start, int(b) - start) for a, b in _spans_in(request.text)]
        assert_covers(notes, REPORT[start : request.chunk_end])
    [answer] = generate(tiny_model, [model.asked[-1].ids], 4)
    assert result.results["a"][0] == tokenizer.decode(answer, skip_special_tokens=True)


def _spans_in(prompt):
    return re.findall(r"<(\d+)-(\d+)>", prompt)


def test_the_last_request_obeys_the_labels_or_schema_and_alone_has_the_examples(job_for, run, model):
    schema = {"type": "object", "properties": {"cold": {"type": "boolean"}}, "required": ["cold"]}
    tasks = {
        "kind": {"prompt": "Kind?", "labels": ["lease", "sale"], "examples": [{"user": "Rent", "assistant": "lease"}]},
        "facts": {"prompt": "Cold?", "schema": schema | {"additionalProperties": False}, "max_tokens": 30},
    }
    [row] = run(job_for(REPORT, tasks=tasks, note_tokens=3)).results.to_dicts()
    assert row["kind"] in ("lease", "sale")
    jsonschema.validate(row["facts"], schema)
    assert {request.stage for request in model.asked if "Rent" in request.text} == {"answer"}


def test_custom_prompts_replace_the_default_ones(job_for, run, model):
    model.write = lambda request: "N"
    run(job_for(REPORT, map_prompt="Note {{ prompt }} {{ text | length }}", reduce_prompt="{{ prompt }} ({{ notes }})"))
    *maps, answer = model.asked
    ending = "<|im_end|>\n<|im_start|>assistant\n"
    for request in maps:
        chunk = REPORT[request.chunk_start : request.chunk_end]
        assert request.text == f"<|im_start|>user\n{chunk}\n\nNote Why? {len(REPORT)}{ending}"
    assert answer.text == "<|im_start|>user\nWhy? (" + "\n\n".join("N" * len(maps)) + f"){ending}"


@pytest.mark.parametrize("keys", [{}, {"reduce": "best"}])
def test_a_fact_is_answered_from_its_passage(job_for, run, model, keys):
    documents = [report(30, {17: FACT}), REPORT, FACT]
    model.write = lambda request: "4817" if FACT in request.text else "The code is 1234."
    result = run(job_for(*documents, chunk_tokens=100, note_tokens=2, tasks={"a": "What is the vault code?"}, **keys))

    assert result.results.select("a", "a_found", "status").rows() == [
        ("4817", True, "ok"),
        (None, False, "ok"),
        ("4817", None, "ok"),
    ]
    source, *others = result.results["a_source"]
    assert (documents[0][source["start"] : source["end"]].strip(), others) == (FACT, [None, None])
    assert result.ledger.filter(stage="answer")["row"].to_list() == [0, 2]


def test_an_answer_that_its_passage_does_not_hold_reaches_no_result_and_no_other_task(job_for, run, model):
    schema = {"type": "object", "properties": {"code": {"type": "integer", "minimum": 0, "maximum": 9}}}
    ask = {"prompt": "What is the vault code?", "schema": schema | {"additionalProperties": False}, "max_tokens": 20}
    model.write = lambda request: "4817" if request.stage == "map" else f'{{"code": {(4817, 48)[request.row]}}}'
    tasks = {"a": ask, "b": {"prompt": "{{ a.code }}", "when": "a_found", "long_documents": "truncate"}}
    documents = [report(30, {17: FACT.replace("48", "4,8")}, seed) for seed in range(2)]
    result = run(job_for(*documents, note_tokens=2, tasks=tasks))

    assert result.results.select("a", "a_found").rows() == [({"code": 4817}, True), (None, False)]
    assert result.ledger.filter(stage="unsupported")["text"].to_list() == ['{"code": 48}']
    assert [request.row for request in model.asked if request.task == "b"] == [0]
    assert all(FACT in request.text for request in model.asked if (request.task, request.stage) == ("a", "answer"))


@pytest.mark.parametrize("keys", [{}, {"system": "Follow {{ schema }}"}])
def test_no_note_is_shown_the_schema(job_for, keys):
    schema = {"type": "object", "properties": {"vault_code": {"type": "integer"}, "townName": {"type": "string"}}}
    job = job_for(REPORT, tasks={"a": {"prompt": "Fill in the form.", "schema": schema, "max_tokens": 9}}, **keys)
    [prompt, *_] = plan_job(job, show=0).prompts
    assert "vault code, town Name" in prompt["text"] and "properties" not in prompt["text"]


def test_several_facts_are_answered_from_their_passages_and_the_notes_that_hold(job_for, run, model):
    model.write = lambda request: "The vault code is 1234. Cold weather."
    tasks = {"a": "What is the vault code? Who guards the gate?", "b": "Who is the mayor? Who is the judge?"}
    tasks["c"] = {"prompt": tasks["a"], "reduce": "all"}
    documents = report(30, {3: FACT, 25: "Ida guards the gate in cold weather."}), REPORT.replace("weather", "sea")
    results = run(job_for(*documents, note_tokens=16, tasks=tasks)).results

    last = {request.task: request.text for request in model.asked if (request.stage, request.row) == ("answer", 0)}
    assert all(text in last["a"] for text in (FACT, "Ida guards", "Cold weather")) and "1234" not in last["a"]
    assert "1234" in last["c"] and FACT not in last["c"]
    assert results.select("b", "b_found").row(1) == (None, False)


def test_a_summary_or_a_text_in_another_language_gets_every_note_but_no_cut_value(job_for, run, model):
    model.write = lambda request: f"Part {request.chunk_start} is about lava. It cost 12,4"
    model.finish_reason = "length"
    tasks = {"summary": "Summarize it.", "fact": "Who is the mayor?"}
    result = run(job_for("Der Fluss fließt an der alten Mühle vorbei. " * 20, note_tokens=2, tasks=tasks))
    answers = [request.text for request in model.asked if request.stage == "answer"]
    notes = [f"Part {start} is about lava." for start, _ in spans_of(result.ledger)]
    assert len(answers) == 2 and all(note in text and "12,4" not in text for text in answers for note in notes)
    assert "summary_found" not in result.results.columns


def test_a_run_in_which_nothing_is_found_finishes(job_for, run, model):
    model.write = lambda request: "1234"
    result = run(job_for(REPORT, reduce="best"))
    assert (result.ok, result.results["a_found"].to_list()) == (True, [False])


def test_one_failed_chunk_fails_its_document_alone(job_for, run, monkeypatch):
    read, failures = Decoders.read, [RequestError("kv_memory", "no room")]

    def fail_once(self, stored, completion, *rest):
        completion.error = failures.pop() if failures else None
        return read(self, stored, completion, *rest)

    monkeypatch.setattr(Decoders, "read", fail_once)
    result = run(job_for(REPORT, report(30, seed=1), None))

    [failed] = result.ledger.filter(error_code="kv_memory").to_dicts()
    row = failed["row"]
    assert f"characters {failed['chunk_start']} to {failed['chunk_end']}" in result.results["error"][row]
    assert (result.results["a"][row], result.results["status"][1 - row]) == (None, "ok")
    assert set(result.ledger.filter(row=row)["stage"]) == {"map"}
    assert result.results["error_code"][2] == "null_value"


@pytest.mark.parametrize(("step", "round_index", "shards"), [("store", 0, 2), ("begin", 1, 0), ("store", 1, 1)])
def test_resuming_repeats_nothing_that_was_stored(job_for, run, monkeypatch, tmp_path, step, round_index, shards):
    job = job_for(REPORT, report(20, seed=1), "Short.", chunk_tokens=60, max_context=200, note_tokens=16)
    owner = RoundFolder if step == "begin" else Round
    whole, original, submit, submitted = run(job, shard_rows=2), getattr(owner, step), Engine.submit, []

    def interrupted(self, *arguments):
        if self.index == round_index and (step == "begin" or len(self.plan.shards) - len(self.pending) == shards):
            raise KeyboardInterrupt
        return original(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, interrupted)
        run(job, tmp_path / "out", shard_rows=2)
    stored = len(pl.read_parquet(tmp_path / "out/**/answers-*.parquet"))
    monkeypatch.setattr(Engine, "submit", lambda self, requests: submitted.extend(requests) or submit(self, requests))
    resumed = run(job, tmp_path / "out", shard_rows=2)

    columns = ["row", "stage", "chunk_start", "chunk_end", "text", "prompt_tokens"]
    assert resumed.ledger[columns].equals(whole.ledger[columns])
    assert len(submitted) == len(whole.ledger) - stored
    assert resumed.summary["amortized_tokens"] == pytest.approx(resumed.summary["computed_tokens"])


def test_a_run_from_when_all_was_the_default_goes_on_from_its_reduced_notes(job_for, run, model, monkeypatch, tmp_path):
    def job(**keys):
        tasks = {"a": "What is the vault code?"}
        return job_for(report(30, {17: FACT}), chunk_tokens=80, note_tokens=2, tasks=tasks, **keys)

    def interrupted(self, *arguments):
        if self.index == 2:
            raise KeyboardInterrupt
        return plan(self, *arguments)

    plan, model.write = RoundFolder.begin, lambda request: "4817" if request.stage == "answer" else "~" * 100
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RoundFolder, "begin", interrupted)
        patch.setattr(FittingSettings, "combines_all", True)
        run(job(), tmp_path / "out")
    result = run(job(), tmp_path / "out")
    assert result.results.select("a", "a_found").row(0) == ("4817", True) and "reduce" in result.ledger["stage"]

    with pytest.raises(JobError, match="reduce"):
        run(job(reduce="all"), tmp_path / "out")
    manifest = json.loads((tmp_path / "out/run.json").read_text())
    del manifest["fingerprint"]["a task's 'reduce'"]
    (tmp_path / "out/run.json").write_text(json.dumps(manifest))
    assert run(job(reduce="all"), tmp_path / "out").already_finished


def test_a_task_that_returns_to_a_default_makes_another_run(job_for, run, tmp_path):
    run(job_for("Short.", chunk_overlap=8), tmp_path / "out")
    with pytest.raises(JobError, match="long documents"):
        run(job_for("Short.", chunk_overlap=8, tasks={"a": {"prompt": "Why?", "chunk_overlap": 0}}), tmp_path / "out")


def test_plan_counts_the_rows_that_overflow_and_the_first_round(job_for, run):
    actions = ["map_reduce", "retrieve", "truncate", "error"]
    tasks = {action.title(): {"prompt": "Why?", "long_documents": action} for action in actions}
    job = job_for(REPORT, "Short.", report(40), tasks=tasks, note_tokens=5)
    plan, ledger = plan_job(job), run(job).ledger
    assert sorted(map(json.dumps, plan.overflow)) == sorted(
        json.dumps({"task": action.title(), "action": action, "rows": 2}) for action in actions
    )
    assert (plan.failed_rows, plan.estimated_later_tokens) == (2, 5 * len(ledger.filter(stage="map")))
    later = (pl.col("stage") != "map") & (pl.col("task") == "Map_Reduce") & (pl.col("row") != 1)
    assert plan.prompt_tokens == ledger.filter(~later)["prompt_tokens"].sum()
    assert all(action in plan.errors[0]["example"] for action in actions[:3])


@pytest.mark.parametrize("keys", [{"tasks": {"a": "~" * 500}}, {"reduce_prompt": "~" * 500}])
def test_a_prompt_that_leaves_no_room_fails_before_any_chunk_is_paid_for(job_for, keys):
    plan = plan_job(job_for(REPORT, **keys))
    assert (plan.requests, plan.errors[0]["code"]) == (0, "too_long")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"note_tokens": 129}, "quarter of the window"),
        ({"chunk_tokens": 20, "chunk_overlap": 11}, "at most half"),
        ({"document": None}, "needs 'document'"),
        ({"long_documents": "error", "reduce": "best"}, "needs 'long_documents: map_reduce'"),
        ({"long_documents": "mapreduce"}, "map_reduce"),
        ({"long_conversations": "recent"}, "needs 'messages'"),
        ({"map_prompt": "{{ txt }}"}, "map_prompt.*'txt'"),
        ({"map_prompt": "{{ notes }}"}, "map_prompt.*'notes'"),
        ({"reduce_prompt": "{{ notes"}, "reduce_prompt, line 1"),
        ({"reduce": "best", "tasks": {"a": "x", "a_found": "y"}}, "rename the task"),
    ],
)
def test_wrong_settings_are_refused_at_the_start(job_for, run, meter, tmp_path, keys, message):
    with pytest.raises(JobError, match=message):
        run(job_for(REPORT, **keys))
    assert (meter.engines, list(tmp_path.iterdir())) == (0, [])
