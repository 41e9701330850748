import datetime
from contextlib import suppress

from genai_prices.data_snapshot import get_snapshot

from prefixflow.pipeline import JobError
from prefixflow.pipeline.costs.prices import load_prices

DAY = datetime.date(2026, 12, 1)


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


def test_a_batch_without_a_listed_cached_rate_gets_no_cache_discount():
    (tier,) = load_prices(["openai:gpt-4.1"], DAY)[0].batch_tiers
    assert tier.cache_read == tier.input
