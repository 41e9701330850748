import datetime
import json
from dataclasses import replace

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data_snapshot import get_snapshot

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.prices.bills import as_billed, bill, describe, money
from prefixflow.pipeline.prices.catalog import load_prices
from prefixflow.pipeline.prices.replay import replay
from tests.pipeline.prices.traffic import traffic_of

NOON = datetime.datetime(2026, 12, 1, 12, tzinfo=datetime.UTC)


def price_of(name):
    return load_prices([str(name)], NOON)[0]


def totals(prompts, price, output=0):
    return {scenario: dollars.sum() for scenario, dollars in bill(traffic_of(prompts, output), price).items()}


def notes(prompts, price):
    return " ".join(describe(price, totals(prompts, price), exact_tokens=False, measured=False)["notes"])


def second_request(prompts, price, output=0):
    """Its tokens read and written, and its dollars by scenario."""
    traffic = traffic_of(prompts, output)
    usage = replay(traffic, price.rules, range(len(prompts)))
    return usage.read[1], usage.written[1], {name: dollars[1] for name, dollars in bill(traffic, price).items()}


def test_openai_example_with_breakpoints():
    """developers.openai.com/api/docs/guides/prompt-caching: of 2,600 tokens, 2,000 are read and 400 written."""
    price = price_of("openai:gpt-5.6-sol")
    prompts = [[0] * 2000 + [1], *([0] * 2000 + [2] * 400 + [question] * 200 for question in (3, 4))]
    read, written, dollars = second_request(prompts, price)
    assert (read, written) == (2000, 400)
    assert dollars["planned_order"] / dollars["uncached"] == pytest.approx((2000 * 0.1 + 400 * 1.25 + 200) / 2600)


def test_openai_example_with_blocks():
    """The same guide, for earlier models: of 2,006 prompt tokens 1,920 are cached, and the answer has 300."""
    read, _, dollars = second_request([[0] * 2006] * 2, price_of("openai:gpt-4o"), 300)
    assert read == 1920
    assert dollars["planned_order"] == pytest.approx((86 * 2.5 + 1920 * 1.25 + 300 * 10) / 1e6)


def test_anthropic_example():
    """The worked example on Anthropic's pricing page, less its $0.08 of session runtime."""
    prompts = [[0] * 40_000 + [rest] * 10_000 for rest in (1, 2)]
    read, written, dollars = second_request(prompts, price_of("anthropic:claude-opus-4-7"), 15_000)
    assert (read, written) == (40_000, 0)
    assert (dollars["uncached"], dollars["planned_order"]) == pytest.approx((0.705 - 0.08, 0.525 - 0.08))
    assert dollars["batch_uncached"] == pytest.approx(dollars["uncached"] / 2)
    assert dollars["batch_planned_order"] == pytest.approx(dollars["planned_order"] / 2)


def test_ten_questions_on_one_document_cost_2_15_documents():
    price, token = price_of("anthropic:claude-sonnet-4-5"), 3e-6
    prompts = [[0] * 5000 + [question] for question in range(1, 11)]
    dollars = totals(prompts, price)
    assert dollars["uncached"] == pytest.approx((10 * 5000 + 10) * token)
    assert dollars["planned_order"] == pytest.approx((2.15 * 5000 + 10) * token)
    assert not notes(prompts, price)


def test_one_question_is_not_marked_and_a_prefix_that_expires_costs_more():
    price = price_of("anthropic:claude-sonnet-4-5")
    dollars = totals([[0] * 5000], price)
    assert dollars["planned_order"] == dollars["uncached"]
    slow, prompts = replace(price, rules=price.rules.model_copy(update={"requests_per_minute": 0.1})), [[0] * 5000] * 2
    dollars = totals(prompts, slow)
    assert dollars["planned_order"] == pytest.approx(1.25 * dollars["uncached"])
    assert "costs more" in notes(prompts, slow)


def test_free_writes_are_never_said_to_cost_more():
    price = price_of("openai:gpt-4o-mini")
    assert not any(notes([[0] * length], price) for length in range(1100, 1200))


@pytest.mark.parametrize("length", [199_999, 200_000, 200_001])
def test_a_long_request_pays_its_tier_on_every_token(length):
    usage = Usage(input_tokens=length, output_tokens=50)
    expected = calc_price(usage, "claude-sonnet-4-5", provider_id="anthropic", genai_request_timestamp=NOON)
    dollars = totals([[0] * length], price_of("anthropic:claude-sonnet-4-5"), 50)
    assert dollars["uncached"] == pytest.approx(float(expected.total_price))


def test_a_model_without_a_cached_rate_saves_nothing_and_says_so():
    price, prompts = price_of("openai:gpt-4"), [[0] * 2000] * 3
    assert totals(prompts, price)["planned_order"] == pytest.approx(6000 * 30e-6)
    assert "No price for cached tokens" in notes(prompts, price)


@pytest.mark.parametrize(
    ("name", "minimum"),
    [
        ("anthropic:claude-opus-5", 512),
        ("anthropic:claude-sonnet-5", 1024),
        ("anthropic:claude-sonnet-4-5-20250929", 1024),
        ("anthropic:claude-opus-4-7", 2048),
        ("anthropic:claude-haiku-4-5", 4096),
        ("google:gemini-2.5-flash", 2048),
        ("openai:gpt-4o-mini", 1024),
        ("openai:gpt-5.5", 2048),
    ],
)
def test_caching_starts_at_the_published_minimum(name, minimum):
    price = price_of(name)
    reads = [second_request([[0] * shared + [1], [0] * shared + [2]], price)[0] for shared in (minimum - 1, minimum)]
    assert reads == [0, minimum]
    assert price.source.startswith("https://")


def test_rules_not_on_record_are_marked_as_assumed():
    assert price_of("moonshotai:kimi-k2-thinking").source.startswith("assumed")


def test_gpt_5_5_caches_in_steps_of_2048_for_half_an_hour():
    price = price_of("openai:gpt-5.5")
    assert second_request([[0] * 6000 + [end] for end in (1, 2)], price)[0] == 4096
    assert price.rules.ttl_seconds == 1800


def test_deepseek_hits_from_the_third_request_or_where_one_has_ended():
    """The two examples of api-docs.deepseek.com/guides/kv_cache: questions on a document, and a conversation."""
    rules, text = price_of("deepseek:deepseek-flash").rules, [0] * 640
    for prompts, reads in [([[*text, end] for end in (1, 2, 3)], [0, 0, 640]), ([text, [*text, 1]], [0, 640])]:
        assert replay(traffic_of(prompts), rules, range(len(prompts))).read.tolist() == reads


@pytest.mark.parametrize(
    ("name", "measured", "prompt", "output"),
    [
        ("anthropic:claude-sonnet-4-6", True, 1000, 100),
        ("anthropic:claude-sonnet-5", True, 1300, 130),
        ("anthropic:claude-opus-4-7", False, 1300, 100),
        ("anthropic:claude-opus-5-5", True, 1300, 130 + 512),
        ("openai:o3", False, 1000, 100 + 512),
        ("openai:gpt-5-mini", False, 1000, 100 + 512),
        ("openai:gpt-6.2-sol", False, 1000, 100 + 512),
        ("openai:gpt-5.5", False, 1000, 100),
        ("google:gemini-2.5-pro", False, 1000, 100 + 512),
        ("google:gemini-3.5-flash", False, 1000, 100 + 512),
        ("google:gemini-4-argon", False, 1000, 100 + 512),
        ("google:gemini-2.5-flash", False, 1000, 100),
        ("google:grok-4.20-non-reasoning", False, 1000, 100),
        ("deepseek:deepseek-reasoner", False, 1000, 100 + 512),
    ],
)
def test_a_model_bills_its_own_tokens_and_the_thought_that_it_cannot_skip(name, measured, prompt, output):
    price = price_of(name)
    billed = as_billed(traffic_of([[0] * 1000] * 2, 100), price, measured=measured)
    assert (billed.length[1], billed.shared[1], billed.output[1]) == (prompt, prompt, output)
    said = notes([[0]], price)
    assert ("1.3 tokens" in said, "always thinks" in said) == (prompt > 1000, output > 512)


def test_every_provider_can_be_priced():
    for provider in get_snapshot().providers:
        priced = (model for model in provider.models if model.get_prices(NOON).input_mtok and model.is_match(model.id))
        if model := next(priced, None):
            assert totals([[0] * 10], price_of(f"{provider.id}:{model.id}"))["uncached"] > 0


def test_own_rates(tmp_path):
    rates = {"input": 2, "output": 8, "cache_read": 0.5, "cache_write": 3, "breakpoints": 1, "batch_discount": 0.25}
    (tmp_path / "rates.yaml").write_text(json.dumps(rates))
    dollars = totals([[0] * 100 + [1], [0] * 100 + [2]], price_of(tmp_path / "rates.yaml"), 5)
    uncached, cached = 202 * 2 + 80, 300 + 50 + 2 * 2 + 80
    assert [1e6 * usd for usd in dollars.values()] == pytest.approx(
        [uncached, cached, cached, 0.75 * uncached, 0.75 * cached]
    )


def test_own_rates_can_have_a_tokenizer_and_a_thought(tmp_path):
    (tmp_path / "rates.yaml").write_text("input: 1\noutput: 2\ntoken_ratio: 1.5\nthinking_tokens: 40")
    price = price_of(tmp_path / "rates.yaml")
    billed = as_billed(traffic_of([[0] * 100], 10), price, measured=True)
    assert bill(billed, price)["uncached"].sum() == pytest.approx((150 + 2 * (15 + 40)) / 1e6)


def test_two_rates_are_enough(tmp_path):
    (tmp_path / "rates.yml").write_text("input: 1\noutput: 2")
    dollars = totals([[0] * 100] * 2, price_of(tmp_path / "rates.yml"), 5)
    assert dollars == pytest.approx(dict.fromkeys(["uncached", "input_order", "planned_order"], 220e-6))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input: 1", "output"),
        ("input: -1\noutput: 1", "input"),
        ("input: .inf\noutput: 1", "input"),
        ("input: 1\noutput: 1\ncache_reed: 1", "cache_read"),
        ("input: 1\noutput: 1\ncache_write: 2", "cache_read"),
        ("input: 1\noutput: 1\ncache_read: 0.1\ncache_write: 0.25", "cannot be below input"),
        ("input: [", "rates.yaml"),
        ("", "rates.yaml"),
    ],
)
def test_a_wrong_rates_file_is_refused(tmp_path, text, message):
    (tmp_path / "rates.yaml").write_text(text)
    with pytest.raises(JobError, match=message):
        price_of(tmp_path / "rates.yaml")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gpt-4o", "PROVIDER:MODEL"),
        ("opnai:gpt-4o", "unknown provider.*'openai'"),
        ("openai:gtp-4o-mini", "no model.*'gpt-4o-mini'"),
        ("missing.yaml", "cannot read"),
    ],
)
def test_an_unknown_price_is_refused(name, message):
    with pytest.raises(JobError, match=message):
        price_of(name)


def test_a_small_sum_does_not_look_free():
    assert [money(usd) for usd in (0, 0.0000123, 0.5, 1234.5)] == ["$0.00", "$0.0000123", "$0.500", "$1,234.50"]
