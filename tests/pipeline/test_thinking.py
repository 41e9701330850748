import json
import re
from pathlib import Path

import polars as pl
import pytest
import torch
from anthropic.types.messages import MessageBatchIndividualResponse

from prefixflow.pipeline import Job, JobError, plan_job, report_runs
from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.store.rounds import Round
from tests.tiny import ALWAYS_THINKS, MAY_THINK, SENTENCES, build_model, build_tokenizer, save_model

TEXTS = [sentence[-40:] for sentence in SENTENCES]
SCHEMA = {"type": "object", "properties": {"late": {"type": "boolean"}}, "required": ["late"]}
THOUGHT = ["reasoning", "reasoning_tokens"]
ASSISTANT, OPEN, CLOSED = "<|im_start|>assistant\n", "<think>\n", "<think>\n\n</think>\n\n"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its closing mark is likely enough that some thoughts end within a few tokens."""
    folder, tokenizer = tmp_path_factory.mktemp("thinker"), build_tokenizer(chat_template=MAY_THINK)
    tokenizer.add_tokens(["<think>", "</think>"])
    model = build_model(vocab_size=len(tokenizer), max_position_embeddings=1024, eos_token_id=tokenizer.eos_token_id)
    with torch.no_grad():
        model.lm_head.weight[-1] *= 3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def job_with(make_job, thinker):
    return lambda texts=TEXTS, **keys: make_job(
        {"text": texts}, **{"model": thinker, "tasks": {"a": "{{ text }}"}} | keys
    )


def test_answers_are_valid_after_a_finished_thought_and_after_a_spent_budget(job_with, run, meter):
    tasks = {
        "label": {"prompt": "Kind?", "labels": ["rent", "refund"], "scores": True},
        "json": {"prompt": "Late?", "schema": SCHEMA, "max_tokens": 30},
        "fixed": {"prompt": "One?", "schema": {"const": 1}},
        "free": "Gist?",
        "quick": {"prompt": "Gist?", "thinking": False},
    }
    result = run(job_with(document="text", thinking=8, temperature=0.5, tasks=tasks))
    rows, ledger = result.results, result.ledger
    assert set(rows["status"]) == {"ok"} and set(rows["label"]) <= {"rent", "refund"}
    for task in ("label", "json"):
        tokens = ledger.filter(task=task)["reasoning_tokens"]
        assert tokens.min() < 8 < tokens.max() <= 8 + 4
    assert all(json.loads(text)["late"] in (True, False) for text in ledger.filter(task="json")["text"])
    assert set(ledger.filter(task="fixed")["text"]) == {"1"}
    assert ledger.filter(task="quick").select(THOUGHT).unique().rows() == [(None, 0)]
    assert not ledger["reasoning"].str.contains("</think>").any()
    cut = ledger.filter(task="free", finish_reason="length")
    assert set(cut["completion_tokens"] - cut["reasoning_tokens"]) == {4}
    assert result.summary["forward_tokens"] == meter.tokens
    assert not set(THOUGHT) & set(rows.columns)


@pytest.mark.parametrize("template", [MAY_THINK, ALWAYS_THINKS], ids=["switch", "always"])
def test_the_prompt_ends_in_an_open_thought_or_after_a_closed_one(job_with, tmp_path, template):
    model = save_model(tmp_path / "model", tokenizer=build_tokenizer(chat_template=template))
    job = job_with(model=model, tasks={"a": {"prompt": "{{ text }}", "thinking": 1}, "b": "{{ text }}"})
    assert [p["text"].rpartition(ASSISTANT)[2] for p in plan_job(job, show=0).prompts] == [OPEN, CLOSED]


def test_a_switch_in_the_template_options_wins_or_conflicts(job_with, show):
    options = {"enable_thinking": True}
    assert show(job_with(chat_template_options=options))["text"].endswith(ASSISTANT)
    with pytest.raises(JobError, match="'thinking' sets 'enable_thinking'"):
        job_with(chat_template_options=options, thinking=False)


def test_what_cannot_think_is_refused_before_weights_load(job_with, tiny_model, run, meter):
    with pytest.raises(JobError, match="needs a reasoning model"):
        run(job_with(model=tiny_model, thinking=True))
    with pytest.raises(JobError, match="--raw"):
        run(job_with(thinking=True), raw=True)
    with pytest.raises(JobError, match="thinking: expected true, false or a budget in tokens, not -1"):
        job_with(thinking=-1)
    assert meter.engines == 0


@pytest.mark.parametrize(("written", "value"), [("1", 1), ("500", 500), ("true", True), ("off", False), ("0", False)])
def test_a_job_file_tells_a_budget_from_a_switch(tmp_path, written, value):
    (tmp_path / "job.yaml").write_text(f"thinking: {written}")
    assert repr(Job.from_file(tmp_path / "job.yaml").thinking) == repr(value)


def test_a_request_table_thinks(make_job, thinker, run):
    rows = {"prompt": TEXTS[:2], "labels": [["yes", "no"], None]}
    ledger = run(make_job(rows, model=thinker, thinking=3)).ledger
    assert ledger["text"][0] in ("yes", "no") and ledger["reasoning_tokens"].min() > 0


def test_the_plan_counts_the_budget_with_or_without_a_model(job_with):
    def plans(**keys):
        return [plan_job(job_with(thinking=budget, **keys), price="openai:gpt-4o-mini") for budget in (100, 200)]

    small, large = plans()
    assert large.kv_bytes["least"] - small.kv_bytes["least"] == 100 * 2 * 2 * 2 * 8 * 4
    small, large = plans(model=None)
    assert large.prices[0]["usd_answers"] > 1.8 * small.prices[0]["usd_answers"]


@pytest.mark.parametrize("strategy", ["truncate", "map_reduce"])
def test_a_long_document_leaves_room_for_the_thought_and_notes_have_none(job_with, run, strategy):
    keys = {"document": "text", "long_documents": strategy, "max_context": 200, "tasks": {"a": "Gist?"}}
    ledger = run(job_with([" ".join(SENTENCES)], thinking=40, **keys)).ledger
    assert set(ledger["status"]) == {"ok"}
    assert (ledger["reasoning_tokens"] > 0).to_list() == (ledger["stage"] == "answer").to_list()


def test_duplicates_and_stored_answers_have_the_thought_of_their_budget(job_with, run):
    def ledger(**keys):
        return run(job_with([TEXTS[0]] * 2, **{"thinking": 6} | keys), cache="all").ledger

    first, again = ledger(), ledger()
    assert (first["cache"][1], *again["cache"]) == ("duplicate", "exact", "exact")
    both = pl.concat([first, again]).select("text", "completion_tokens", "finish_reason", *THOUGHT).unique()
    assert len(both) == 1 and both["reasoning"][0] and both["finish_reason"][0] == "length"
    for change in ({"thinking": 7}, {"max_tokens": 3}, {"max_tokens": 5}):
        assert "exact" not in ledger(**change)["cache"]


def test_a_sensitive_thought_is_not_stored(job_with, run):
    said = run(job_with(TEXTS[:1], thinking=6)).ledger
    thought = said["reasoning"][0]
    assert thought not in TEXTS[0] + said["text"][0]
    job = job_with(TEXTS[:1], thinking=6, sensitive=[re.escape(thought)])
    assert "exact" not in [run(job, cache="all").ledger["cache"][0] for _ in range(2)]


def test_a_decoding_without_thinking_is_stored_without_it():
    fitted = Decoding(labels=("a",)).with_thinking(False, {"temperature": 1}).with_label_tokens([(1,)])
    assert fitted.stored == '{"labels":["a"],"label_tokens":[[1]]}'


def test_a_run_resumes_and_reports(job_with, run, tmp_path, monkeypatch):
    job = job_with(TEXTS + TEXTS[:1], thinking=6, temperature=1, seed=3)
    folder, store = tmp_path / "run", Round.store

    def store_and_stop(*arguments):
        store(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Round, "store", store_and_stop)
        run(job, folder, shard_rows=3, cache="all")

    resumed, columns = run(job, folder, shard_rows=3, cache="all"), ["text", "completion_tokens", *THOUGHT]
    assert resumed.summary["resumed_rows"] >= 3
    assert resumed.ledger[columns].equals(run(job).ledger[columns])
    report_runs(folder, price="openai:gpt-4o-mini")
    assert "gpt-4o-mini" in (folder / "report.html").read_text()


def test_the_recipe_in_the_docs(thinker, run, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "reasoning.md").read_text()
    (tmp_path / "job.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    pl.DataFrame({"claim": ["A pipe burst and soaked the floor.", "The roof leaked all winter."]}).write_csv(
        tmp_path / "claims.csv"
    )
    result = run(tmp_path / "job.yaml", model=thinker)
    assert set(result.results["decision"]) <= {"covered", "not covered"}
    assert result.ledger["reasoning"].is_not_null().to_list() == [True, False] * 2
    assert result.ledger.group_by("row").agg(pl.max("cached_tokens"))["cached_tokens"].min() > 10


def test_a_batch_line_thinks_only_if_it_asks_to(thinker, run, job_with, tmp_path):
    def replies(name, key, *bodies):
        asked = {"messages": [{"role": "user", "content": TEXTS[0]}], "max_tokens": 4}
        lines = [json.dumps({"custom_id": str(n), key: asked | body}) for n, body in enumerate(bodies)]
        (tmp_path / name).write_text("\n".join(lines))
        result = run(tmp_path / name, model=thinker)
        assert set(result.results["status"]) == {"ok"}
        return [json.loads(line) for line in (result.folder / "output.jsonl").read_text().splitlines()]

    tasks = {name: {"prompt": "{{ text }}", "thinking": how} for name, how in {"a": True, "b": False, "c": 3}.items()}
    ledger = run(job_with(TEXTS[:1], tasks=tasks, max_tokens=4)).ledger
    unbounded, plain, bounded = ledger.select("reasoning", "text").rows()
    assert unbounded[0] and bounded[0] and plain[0] is None

    switches = [{"chat_template_kwargs": {"enable_thinking": is_on}} for is_on in (True, False)]
    chats = [line["response"]["body"]["choices"][0]["message"] for line in replies("a.jsonl", "body", *switches, {})]
    assert [(each.get("reasoning"), each["content"]) for each in chats] == [unbounded, plain, plain]

    budget = {"thinking": {"type": "enabled", "budget_tokens": 3}, "max_tokens": 7}
    lines = replies("b.jsonl", "params", {"thinking": {"type": "adaptive"}}, budget, {"thinking": {"type": "disabled"}})
    blocks = [MessageBatchIndividualResponse.model_validate(line).result.message.content for line in lines]
    assert [tuple(getattr(block, block.type) for block in each) for each in blocks] == [unbounded, bounded, plain[1:]]
