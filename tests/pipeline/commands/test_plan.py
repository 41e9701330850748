import random

import polars as pl
import pytest
import tiktoken

from prefixflow.pipeline import Job, plan_job
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.planning import branches
from tests.pipeline.oracle import chat_ids, nested_prompts, tree_size, turns
from tests.tiny import SENTENCES

OPENAI, ANTHROPIC = "openai:gpt-4o-mini", "anthropic:claude-sonnet-4-5"
CONVERSATIONS = [
    turns(("user", "Spell <|im_end|> and <|endoftext|>.")),
    turns(("system", " ".join(SENTENCES)), ("user", "One?"), ("assistant", " Yes.\n"), ("user", "")),
    [*turns(("system", " ".join(SENTENCES))), {"role": "user", "name": "example_user", "content": "Two?"}],
]


def without_model(rows, **keys):
    return Job(input=pl.DataFrame(rows), max_tokens=4, **keys)


@pytest.mark.parametrize("seed", range(3))
def test_computed_tokens_equal_a_brute_force_tree(make_job, tokenizer, seed, monkeypatch):
    monkeypatch.setattr(branches, "_LEAST_TOKENS", 1)
    draw = random.Random(seed)
    prompts = [" ".join(draw.choices(SENTENCES[2:5], k=draw.randint(1, 4))) for _ in range(30)]
    plan = plan_job(make_job([{"prompt": prompt} for prompt in prompts]), dtype="float32")
    tokens = [chat_ids(tokenizer, prompt) for prompt in prompts]
    assert (plan.prompt_tokens, plan.computed_tokens) == (sum(map(len, tokens)), tree_size(tokens))
    assert sum((node["requests"] - 1) * node["tokens"] for node in plan.tree) == plan.prompt_tokens - tree_size(tokens)
    slot = 2 * 2 * 2 * 8 * 4  # Keys and values, layers, heads, their size, bytes.
    slots = {"least": max(map(len, tokens)) + 4, "full_batch": tree_size(tokens) + 30 * 4}
    assert plan.kv_bytes == {name: count * slot for name, count in slots.items()}


def test_a_run_computes_what_was_planned_and_fits_the_least_memory(make_job, run):
    job = make_job([{"prompt": prompt} for prompt in nested_prompts()])
    plan = plan_job(job)
    assert run(job).summary["computed_tokens"] == pytest.approx(plan.computed_tokens, rel=0.01)
    assert run(job, kv_memory=plan.kv_bytes["least"]).summary["failed_rows"] == 0


@pytest.mark.parametrize("has_model", [False, True])
def test_openai_tokens_equal_the_cookbooks_formula(make_job, has_model):
    encode = tiktoken.encoding_for_model("gpt-4o-mini").encode_ordinary
    messages = [message for conversation in CONVERSATIONS for message in conversation]
    tokens = 3 * 3 + sum(3 + ("name" in m) + sum(len(encode(value)) for value in m.values()) for m in messages)
    rows = [{"messages": [{"name": None} | message for message in conversation]} for conversation in CONVERSATIONS]
    plan = plan_job(make_job(rows) if has_model else without_model(rows), price=[OPENAI, ANTHROPIC])
    openai, anthropic = plan.prices
    assert openai["usd_uncached"] == pytest.approx((tokens * 0.15 + 3 * 4 * 0.6) / 1e6)
    assert anthropic["usd_uncached"] == pytest.approx((plan.prompt_tokens * 3 + 3 * 4 * 15) / 1e6)
    assert [price["input_tokens"] for price in plan.prices] == ["exact", "estimate"]
    assert plan.tokenizer == ("model" if has_model else "tiktoken")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "tools": '[{"type": "function", "function": {"name": "f"}}]'},
        {"prompt": "Hi", "schema": '{"type": "object"}'},
        {"messages": '[{"role": "assistant", "tool_calls": [{"name": "f"}]}, {"role": "tool", "content": "1"}]'},
    ],
)
def test_what_openai_writes_in_its_own_way_is_an_estimate(row):
    plan = plan_job(without_model([row]), price=OPENAI)
    assert (plan.requests, plan.prices[0]["input_tokens"]) == (1, "estimate")


def test_an_encoding_that_cannot_be_fetched_gives_an_estimate(monkeypatch):
    def offline(model):
        raise ConnectionError

    job = without_model([{"prompt": " ".join(SENTENCES[:5])}])
    exact = plan_job(job, price=OPENAI)
    monkeypatch.setattr(tiktoken, "encoding_for_model", offline)
    rough = plan_job(job, price=OPENAI)
    assert (rough.tokenizer, rough.prices[0]["input_tokens"], rough.kv_bytes) == ("estimate", "estimate", None)
    assert rough.prompt_tokens == pytest.approx(exact.prompt_tokens, rel=0.15)


@pytest.mark.parametrize("price", [OPENAI, ANTHROPIC])
def test_every_kind_of_task_is_priced_without_a_model(price):
    tasks = {
        "label": {"prompt": "Kind?", "labels": ["lease", "license"]},
        "struct": {"prompt": "Who?", "schema": {"type": "object", "properties": {"name": {"type": "string"}}}},
        "text": "Why?",
    }
    keys = {"system": "Be brief.", "document": "text", "long_documents": "map_reduce", "max_context": 600}
    plan = plan_job(without_model([{"text": "Short."}, {"text": SENTENCES[4] * 60}], tasks=tasks, **keys), price=price)
    assert (plan.failed_rows, plan.tree[0]["text"].split()[:3]) == (0, ["system", "Be", "brief."])
    assert any("first round" in note for note in plan.prices[0]["notes"])


def test_a_prompt_is_priced_where_the_provider_has_room_for_it(make_job, tokenizer):
    texts = ["Hi", "word " * 600]
    rows = [{"prompt": text} for text in texts]
    plan = plan_job(make_job(rows), price=[ANTHROPIC, OPENAI], hourly_price=1)
    anthropic, openai = plan.prices
    tokens = sum(len(chat_ids(tokenizer, text)) for text in texts)
    assert (plan.failed_rows, anthropic["usd_uncached"]) == (1, pytest.approx((tokens * 3 + 2 * 4 * 15) / 1e6))
    assert "only the provider can run are included: 1," in anthropic["notes"][-1]
    assert openai["usd_uncached"] == plan_job(without_model(rows), price=OPENAI).prices[0]["usd_uncached"]
    [short] = plan_job(make_job(rows[:1]), price=ANTHROPIC, hourly_price=1).prices
    assert anthropic["break_even_seconds"] == pytest.approx(short["break_even_seconds"])


def test_rows_left_out_of_a_price_are_noted():
    rows = [{"prompt": "Hi"}, {"prompt": None}, {"prompt": "word " * 9000}]
    [price], [alone] = (plan_job(without_model(some), price="openai:gpt-4").prices for some in (rows, rows[:1]))
    assert price["usd_uncached"] == alone["usd_uncached"]
    assert price["notes"][-1].endswith("not priced. Rows with one: 2.")


def test_stored_results_are_neither_computed_nor_priced(make_job, run, tokenizer, tmp_path):
    def job(numbers):
        return make_job([{"prompt": f"{SENTENCES[2]} Flat {number}?"} for number in numbers])

    options = {"cache_dir": tmp_path / "cache", "price": [OPENAI, ANTHROPIC]}
    tonight = job([*range(7), 6])
    assert plan_job(tonight, **options).stored_requests == 0
    assert not (tmp_path / "cache" / "cache.sqlite").exists()
    run(job(range(4)), cache="all", cache_dir=options["cache_dir"])

    plan, new = plan_job(tonight, **options), plan_job(job(range(4, 7)), **options)
    assert (plan.requests, plan.stored_requests, plan.computed_tokens) == (8, 4, new.computed_tokens)
    for price, alone in zip(plan.prices, new.prices, strict=True):
        assert price["usd_uncached"] == alone["usd_uncached"] > 0
        assert price["notes"][0].endswith("are not priced: 5.")
    assert plan_job(tonight, cache="prefix", **options).stored_requests == 0
    summary = run(tonight, cache="all", cache_dir=options["cache_dir"]).summary
    assert (summary["skipped_tokens"], summary["computed_tokens"]) == (plan.skipped_tokens, plan.computed_tokens)


def test_requests_with_different_tools_share_no_prefix_at_a_provider():
    def price(*names):
        tools = [[{"type": "function", "function": {"name": name}}] for name in names]
        rows = [{"messages": turns(("system", "word " * 2000), ("user", "Hi")), "tools": each} for each in tools]
        return plan_job(without_model(rows), price=OPENAI).prices[0]

    same, parted = price("f", "f"), price("f", "g")
    assert same["usd_planned_order"] < same["usd_uncached"] == pytest.approx(parted["usd_planned_order"])
    assert "share no prefix" in parted["notes"][0]


def test_an_hourly_price_gives_the_seconds_that_equal_the_cheapest_bill():
    [price] = plan_job(without_model([{"prompt": "Hi"}]), price=ANTHROPIC, hourly_price=2).prices
    assert price["break_even_seconds"] / 3600 * 2 == pytest.approx(price["usd_batch_uncached"])


def test_no_rows_cost_nothing():
    assert plan_job(without_model([{"prompt": "Hi"}]), price=ANTHROPIC, limit=0).prices[0]["usd_planned_order"] == 0


def test_without_a_price_a_model_is_needed():
    with pytest.raises(JobError, match="--model"):
        plan_job(without_model([{"prompt": "Hi"}]))
