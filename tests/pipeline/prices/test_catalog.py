import datetime
from contextlib import suppress

import pytest
from genai_prices.data_snapshot import get_snapshot

from prefixflow.pipeline import JobError
from prefixflow.pipeline.prices.catalog import load_prices

DAY = datetime.datetime(2026, 11, 3, 12, tzinfo=datetime.UTC)


def test_no_model_sells_a_cache_miss_below_its_plain_rate():
    tiers = []
    for provider in get_snapshot().providers:
        for model in provider.models:
            with suppress(JobError):
                tiers += load_prices([f"{provider.id}:{model.id}"], DAY)[0].tiers
    assert len(tiers) > 500
    assert all(tier.cache_write >= tier.input for tier in tiers)


def test_claude_keeps_its_minimum_at_another_provider():
    assert load_prices(["google:claude-opus-4-6"], DAY)[0].rules.minimum_tokens == 4096


@pytest.mark.parametrize(
    ("name", "home"),
    [
        ("azure:gpt-4o-mini", "openai:gpt-4o-mini"),
        ("azure:o3", "openai:o3"),
        ("aws:openai.gpt-5.5", "openai:gpt-5.5"),
        ("aws:global.openai.gpt-5.6-sol", "openai:gpt-5.6-sol"),
        ("aws:global.anthropic.claude-sonnet-5-v1:0", "anthropic:claude-sonnet-5"),
        ("aws:us.anthropic.claude-fable-5-1-v1:0", "anthropic:claude-fable-5-1"),
        ("aws:us.anthropic.claude-sonnet-4-20250514-v1:0", "anthropic:claude-sonnet-4-0"),
        ("google:claude-4-opus", "anthropic:claude-opus-4-0"),
        ("openrouter:anthropic/claude-haiku-4.5", "anthropic:claude-haiku-4-5"),
        ("openrouter:anthropic/claude-opus-4.7", "anthropic:claude-opus-4-7"),
        ("openrouter:google/gemini-2.5-pro", "google:gemini-2.5-pro"),
        ("anthropic:claude-opus-5-6", "anthropic:claude-opus-5-5"),
        ("anthropic:claude-sonnet-5-6", "anthropic:claude-sonnet-5-5"),
        ("anthropic:claude-fable-5-2", "anthropic:claude-fable-5"),
    ],
)
def test_a_model_keeps_its_rules_under_another_id(name, home):
    there, here = ((price.rules, price.token_ratio, price.thinking_tokens) for price in load_prices([name, home], DAY))
    assert there == here
    assert load_prices([name], DAY)[0].source.startswith("https://")


def test_a_hit_in_a_gemini_batch_costs_a_tenth_of_the_plain_rate():
    (price,) = load_prices(["google:gemini-2.5-pro"], DAY)
    assert (price.batch_tiers[0].input, price.batch_tiers[0].cache_read) == (1.25 / 2, 1.25 / 10)


@pytest.mark.parametrize(("day", "hour", "rate"), [(3, 2, 0.3), (3, 5, 0.15), (3, 9, 0.3), (3, 12, 0.15), (7, 2, 0.15)])
def test_deepseeks_rate_goes_by_the_hour_on_weekdays(day, hour, rate):
    (price,) = load_prices(["deepseek:deepseek-flash"], DAY.replace(day=day, hour=hour))
    assert price.tiers[0].input == rate
    assert "from $0.15 to $0.3" in price.notes[0]


def test_a_batch_without_a_listed_cached_rate_gets_no_cache_discount():
    (tier,) = load_prices(["openai:gpt-4.1"], DAY)[0].batch_tiers
    assert tier.cache_read == tier.input
