import random

import polars as pl
import pytest

from prefixflow.pipeline import plan_job, report_runs
from tests.pipeline.oracle import chat_ids, prefixes, turns
from tests.pipeline.tasks.fitting.texts import report


@pytest.mark.parametrize("seed", range(3))
def test_tenants_share_the_jobs_own_text_and_nothing_more(notes, run, show, tokenizer, seed):
    chance = random.Random(seed)
    rows = [(owner, report(2, seed=doc), text) for owner in "abc" for doc in range(2) for text in ("Who?", "When?")]
    chance.shuffle(rows)
    columns = dict(zip(("owner", "doc", "text"), map(list, zip(*rows, strict=True)), strict=True))
    job, open_job = (notes(columns, system="Be kind.", document="doc", tenant=key) for key in ("owner", None))
    result = run(job, shard_rows=chance.choice([1, 5, 99]))

    fixed = len(tokenizer.encode("<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\n"))
    asked = [turns(("system", "Be kind."), ("user", f"{doc}\n\nNote: {text}")) for _, doc, text in rows]
    prompts = [chat_ids(tokenizer, messages) for messages in asked]
    assert prompts[0] == show(job)["token_ids"]
    tree = {(len(p) > fixed and row[0], p) for row, prompt in zip(rows, prompts, strict=True) for p in prefixes(prompt)}
    assert result.summary["computed_tokens"] == plan_job(job).computed_tokens == len(tree)
    assert result.results["gist"].equals(run(open_job).results["gist"])
    assert result.ledger["tenant"].to_list() == columns["owner"]


def test_tenant_column_of_a_request_table_parts_duplicates_and_costs(make_job, cached):
    result = cached(make_job({"prompt": ["Hello there."] * 4, "tenant": [1, 2, 1, None]}))
    assert [layer == "duplicate" for layer in result.results["cache"]] == [False, False, True, False]
    assert result.results["error_code"].to_list() == [None, None, None, "null_value"]
    page = report_runs([result.folder], hourly_price=3600).read_text()
    costs = pl.read_parquet(result.folder / "costs.parquet").drop_nulls("tenant")
    assert costs["tenant"].to_list() == ["1", "2"]
    assert costs["usd"].sum() == pytest.approx(result.summary["seconds"]["total"])
    assert "By tenant" in page and "the same as another in this run" in page


def test_sensitive_rows_are_answered_and_never_stored(notes, cached):
    texts = ["Write to ana@example.org", "Call +44 20 7946 0958", "Card 4111 1111 1111 1111", "Case K-77", "Private"]
    texts += ["On 2024-01-15 we paid 1,200.50 @ noon"]
    columns = {"text": texts, "secret": ["no", None, "", "0", "Yes", "FALSE"]}
    job = notes(columns, sensitive={"column": "secret", "patterns": ["email", "phone", "card", r"K-\d+"]})
    first, second = cached(job), cached(notes(texts))
    assert second.results["gist"].equals(first.results["gist"])
    assert [layer == "exact" for layer in second.results["cache"]] == [False] * 5 + [True]


def test_id_that_looks_like_a_phone_number_does_not_make_its_row_sensitive(notes, cached):
    job = notes({"text": ["Due."], "ticket": [2024011500017]}, id="ticket", sensitive=["phone"])
    assert [cached(job).results["cache"][0] for _ in range(2)] == ["none", "exact"]


def test_patterns_are_searched_in_the_keys_of_an_object(make_job, cached, tmp_path):
    (path := tmp_path / "owed.jsonl").write_text('{"text": {"ana@example.org": 12}}\n')
    job = make_job(str(path), tasks={"gist": "Note: {{ text }}"}, sensitive=["email"])
    assert [cached(job).results["cache"][0] for _ in range(2)] == ["none", "none"]
