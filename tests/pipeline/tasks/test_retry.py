import json
from pathlib import Path

import pytest

from prefixflow.pipeline import report_runs
from prefixflow.pipeline.backends.engine.worker import Worker
from prefixflow.pipeline.store.rounds import Round

SCHEMA = {"enum": [1, 2], "not": {"const": 1}}
REASON = "The answer breaks the schema at $: 1 should not be valid under"


@pytest.fixture
def heard(monkeypatch, tokenizer):
    """The model runs, but writes 1: unless it is asked about 'easy', or is told why and is not 'stubborn'."""
    heard, answer = [], Worker._answer

    def scripted(self, request, completion):
        heard.append(prompt := tokenizer.decode(request.tokens()))
        if "json_schema" in request.decoding:
            is_right = "easy" in prompt or (REASON in prompt and "stubborn" not in prompt)
            completion.tokens[:] = tokenizer.encode("2" if is_right else "1")
        return answer(self, request, completion)

    monkeypatch.setattr(Worker, "_answer", scripted)
    return heard


def rounds(result):
    return len(list(Path(result.folder).glob("work/round-*")))


@pytest.mark.parametrize("raw", [False, True])
def test_a_wrong_answer_is_tried_once_more_and_both_tries_are_counted(make_job, run, heard, meter, raw):
    rows = [{"prompt": text, "schema": json.dumps(SCHEMA)} for text in ("easy", "hard", "stubborn", "hard")]
    result = run(make_job(rows), raw=raw, cache="all")
    assert result.results.select("output", "error_code").rows() == [
        *(("2", None), ("2", None), (None, "invalid_answer"), ("2", None))
    ]
    assert result.ledger.select("row", "stage", "text").rows() == [
        *((0, "answer", "2"), (1, "rejected", "1"), (1, "answer", "2"), (2, "rejected", "1"), (2, "answer", "1")),
        *((3, "rejected", "1"), (3, "answer", "2")),
    ]
    assert (len(heard), rounds(result), result.summary["failed_rows"]) == (5, 2, 1)
    assert result.summary["forward_tokens"] == meter.tokens
    assert result.results["prompt_tokens"].sum() == result.ledger["prompt_tokens"].sum()
    assert report_runs([result.folder], price="openai:gpt-4o-mini").exists()
    again = run(make_job(rows), result.folder, raw=raw, cache="all", retry_failed=True)
    assert again.results["output"].to_list() == result.results["output"].to_list()


def test_a_run_without_a_wrong_answer_has_one_round(make_job, run, heard):
    assert rounds(run(make_job([{"prompt": "easy", "schema": json.dumps(SCHEMA)}]))) == 1


def test_a_later_task_waits_for_the_retry_and_has_its_own(make_job, run, heard):
    tasks = {"a": {"prompt": "{{ text }}?", "schema": SCHEMA}, "b": {"prompt": "It is {{ a }}.", "schema": SCHEMA}}
    tasks["c"] = {"prompt": "{{ item }} {{ b }}", "schema": SCHEMA, "for_each": ["easy", "hard"]}
    result = run(make_job({"text": ["hard", "stubborn"]}, tasks=tasks))
    assert result.results.select("a", "b", "error_code").rows() == [(2, 2, None), (None, None, "invalid_answer")]
    assert result.ledger.filter(row=0, stage="rejected").select("task", "item").rows() == [
        *(("a", None), ("b", None), ("c", 1))
    ]
    assert not any("It is 1" in prompt for prompt in heard)


def test_each_choice_of_a_batch_line_is_tried_again(make_job, run, heard, tmp_path):
    body = {"messages": [{"role": "user", "content": "hard"}], "n": 2, "temperature": 1, "seed": 3}
    body["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    (path := tmp_path / "batch.jsonl").write_text(json.dumps({"custom_id": "a", "body": body}))
    result = run(make_job(path))
    reply = json.loads((Path(result.folder) / "output.jsonl").read_text())["response"]["body"]
    assert [choice["message"]["content"] for choice in reply["choices"]] == ["2", "2"]
    assert result.ledger.select("choice", "stage").rows() == [(n, s) for n in (0, 1) for s in ("rejected", "answer")]
    assert reply["usage"]["prompt_tokens"] == result.ledger["prompt_tokens"].sum()


@pytest.mark.parametrize("policy", ["truncate", "retrieve", "map_reduce"])
def test_a_text_that_fills_the_window_makes_room_for_the_reason(make_job, run, heard, policy):
    keys = {"document": "text", "long_documents": policy, "tasks": {"a": {"prompt": "Rate it.", "schema": SCHEMA}}}
    result = run(make_job({"text": ["The river runs. " * 300]}, max_context=500, **keys))
    assert result.results.select("a", "error").row(0) == (2, None)
    assert result.ledger["stage"][-2:].to_list() == ["rejected", "answer"]


def test_without_room_for_a_retry_the_row_keeps_its_reason(make_job, run, heard):
    results = run(make_job([{"prompt": "hard", "schema": json.dumps(SCHEMA)}], max_context=40)).results
    assert results["error_code"][0] == "invalid_answer"
    assert "should not be valid" in results["error"][0] and "no room" in results["error"][0]


def rows_of(*texts):
    return [{"prompt": text, "schema": json.dumps(SCHEMA)} for text in texts]


def test_retrying_failed_rows_runs_only_the_second_tries_that_failed(make_job, run, heard):
    first = run(job := make_job(rows_of("easy", "hard", "stubborn", "hard")))
    before = first.ledger.select("row", "stage", "text", "prompt_tokens")
    heard.clear()
    again = run(job, first.folder, retry_failed=True)
    assert [("stubborn" in prompt, REASON in prompt) for prompt in heard] == [(True, True)]
    assert again.ledger[before.columns].equals(before)


@pytest.mark.parametrize("stopped_in", [0, 1])
def test_a_run_that_stops_in_either_round_asks_nothing_twice(make_job, run, heard, tmp_path, monkeypatch, stopped_in):
    job, store = make_job(rows_of("easy", "hard", "stubborn", "harder", "hard")), Round.store

    def store_and_stop(round_, *arguments):
        store(round_, *arguments)
        if round_.index == stopped_in:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Round, "store", store_and_stop)
        run(job, tmp_path / "out", cache="all")
    assert run(job, tmp_path / "out", cache="all").results["output"].to_list() == ["2", "2", None, "2", "2"]
    assert len(heard) == len(set(heard)) == 7


def test_the_cache_serves_a_valid_second_try_and_never_a_wrong_answer(make_job, run, heard):
    first = run(job := make_job(rows_of("easy", "hard", "stubborn")), cache="all")
    heard.clear()
    assert run(job, cache="all").results["output"].equals(first.results["output"])
    assert sorted(("hard" in prompt, REASON in prompt) for prompt in heard) == [
        *((False, False), (False, True), (True, False))
    ]
