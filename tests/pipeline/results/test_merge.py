from collections import Counter

import pytest

from prefixflow.pipeline.planning import requests
from prefixflow.pipeline.results.columns import TOKEN_COLUMNS
from prefixflow.pipeline.store import answer_files
from prefixflow.pipeline.tables import source
from tests.pipeline.oracle import chat_ids, generate, nested_prompts, prefixes


def test_each_token_is_divided_among_the_requests_that_used_it(make_job, run, tokenizer):
    texts = nested_prompts()
    prompts = [chat_ids(tokenizer, text) for text in texts]
    users = Counter(prefix for prompt in prompts for prefix in prefixes(prompt))
    results = run(make_job({"prompt": texts}), shard_rows=5).results
    for prompt, row in zip(prompts, results.iter_rows(named=True), strict=True):
        assert row["amortized_tokens"] == pytest.approx(sum(1 / users[prefix] for prefix in prefixes(prompt)))
        assert row["shared_tokens"] == sum(users[prefix] > 1 for prefix in prefixes(prompt)[row["cached_tokens"] :])


def test_rows_ledger_and_summary_add_up_across_batches(make_job, run, meter, monkeypatch):
    monkeypatch.setattr(source, "BATCH_ROWS", 5)
    monkeypatch.setattr(requests, "_BATCH_REQUESTS", 7)
    monkeypatch.setattr(answer_files, "_BUCKET_REQUESTS", 9)
    table = {
        "key": list(range(100, 115)),
        "text": nested_prompts() + nested_prompts()[:3],
        "ask": ["Who?", None, ""] * 5,
    }
    result = run(make_job(table, id="key", document="text", tasks={"a": "When?", "b": "{{ ask }}"}), shard_rows=4)
    results, ledger, summary = result.results, result.ledger, result.summary

    assert results["key"].to_list() == table["key"]
    assert ledger.select("row", "task").rows() == [(row, task) for row in range(15) for task in "ab"]
    for frame in (results, ledger):
        assert frame["prompt_tokens"].equals(
            frame["computed_tokens"] + frame["cached_tokens"] + frame["skipped_tokens"]
        )
        assert set(frame["run_id"]) == {summary["run_id"]}
    for column in TOKEN_COLUMNS:
        assert results[column].to_list() == pytest.approx(ledger[column].to_numpy().reshape(15, 2).sum(1).tolist())
        assert summary[column] == pytest.approx(results[column].sum())
    assert summary["amortized_tokens"] == pytest.approx(summary["computed_tokens"])
    assert summary["forward_tokens"] == summary["computed_tokens"] + summary["decode_tokens"] == meter.tokens
    assert (summary["rows"], summary["failed_rows"], summary["resumed_rows"]) == (15, 5, 0)


def test_failed_task_is_null_and_the_rows_other_answers_stay(make_job, run, tiny_model, tokenizer):
    rows = [{"key": "007", "status": "new", "text": None}]
    job = make_job(rows, id="key", keep=[{"was": "status"}, "text"], tasks={"a": "{{ text }}", "b": "Who?"})
    results = run(job).results
    [answer] = generate(tiny_model, [chat_ids(tokenizer, "Who?")], 4)
    assert list(results.row(0, named=True).items())[1:11] == [
        ("row", 0),
        ("key", "007"),
        ("was", "new"),
        ("text", None),
        ("a", None),
        ("a_finish_reason", None),
        ("b", tokenizer.decode(answer, skip_special_tokens=True)),
        ("b_finish_reason", "length"),
        ("status", "error"),
        ("error_code", "null_value"),
    ]
