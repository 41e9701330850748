"""From `PROVIDER:MODEL`, or a file of the user's own rates, to rates and cache rules."""

import datetime
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, NamedTuple

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelPrice, TieredPrices
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from prefixflow.pipeline.errors import JobError, suggestion
from prefixflow.pipeline.job.yaml_file import parse_yaml
from prefixflow.pipeline.validation import Settings, explain, user_path


class CacheRules(Settings):
    minimum_tokens: NonNegativeInt = 0
    block_tokens: PositiveInt = 1
    ttl_seconds: PositiveFloat = 300
    breakpoints: NonNegativeInt = 0
    """How many prefixes a request may mark for caching. 0 means that the provider caches by itself."""
    requests_per_minute: PositiveFloat = 600
    """The pace assumed for the replay. With the time to live, it decides what has expired."""

    def __str__(self) -> str:
        kind = f"{self.breakpoints} breakpoints" if self.breakpoints else f"automatic in blocks of {self.block_tokens}"
        pace = f"{self.ttl_seconds:g} s to live at {self.requests_per_minute:g} requests a minute"
        return f"{kind}, at least {self.minimum_tokens:,} tokens, {pace}"


class _RatesFile(CacheRules):
    """Dollars for a million tokens."""

    format_version: Literal[1] = 1
    input: NonNegativeFloat
    output: NonNegativeFloat
    cache_read: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None
    batch_discount: float | None = Field(None, ge=0, le=1)


class Tier(NamedTuple):
    """Dollars for a million tokens, in requests of more than `above` prompt tokens."""

    above: int
    input: float
    output: float
    cache_read: float
    cache_write: float


@dataclass(frozen=True)
class Price:
    name: str
    tiers: list[Tier]
    batch_tiers: list[Tier] | None
    rules: CacheRules | None
    """None if the model has no price for cached tokens."""
    source: str
    """Where the rules come from."""
    openai_model: str | None = None


def load_prices(names: Iterable[str], date: datetime.date) -> list[Price]:
    """Rates are those of noon UTC on `date`, from the data that genai-prices ships. Raises `JobError`."""
    return [_load_price(name, date) for name in dict.fromkeys(names)]


def _load_price(name: str, date: datetime.date) -> Price:
    if Path(name).suffix.lower() in (".yaml", ".yml", ".json"):
        return _from_file(name)
    provider_id, _, model_id = name.partition(":")
    providers = {provider.id: provider for provider in get_snapshot().providers}
    if not model_id or "," in name:
        raise JobError(
            f"--price: expected PROVIDER:MODEL, such as openai:gpt-4o-mini, or a YAML file, once for each, not '{name}'"
        )
    if provider_id not in providers:
        hint = suggestion(provider_id, providers) or f" The providers are: {', '.join(providers)}."
        raise JobError(f"--price: unknown provider '{provider_id}'.{hint}")
    provider = providers[provider_id]
    if (model := provider.find_model(model_id.lower(), all_providers=list(providers.values()))) is None:
        raise JobError(
            f"--price: {provider_id} has no model '{model_id}'.{suggestion(model_id, (m.id for m in provider.models))}"
        )

    noon = datetime.datetime.combine(date, datetime.time(12), datetime.UTC)
    standard = model.get_prices(noon)
    if standard.input_mtok is None:
        raise JobError(f"--price: {name} has no price for input tokens")
    batch = model.get_prices(noon, {"processing": "batch"})
    batch_tiers = None if batch == standard else _tiers(batch)
    if batch_tiers and batch.cache_read_mtok == standard.cache_read_mtok:  # No cached rate is listed for a batch.
        batch_tiers = [tier._replace(cache_read=tier.input, cache_write=tier.input) for tier in batch_tiers]
    rules, source = _rules(provider_id, model.id, standard)
    source += "" if model.id == model_id else f"; rates of {model.id}"
    openai_model = model.id if provider_id == "openai" else None
    return Price(name, _tiers(standard), batch_tiers, rules, source, openai_model)


def _rules(provider: str, model: str, rates: ModelPrice) -> tuple[CacheRules | None, str]:
    if rates.cache_read_mtok is None:
        return None, "no price for cached tokens is known"
    for rule in tomllib.loads(files(__package__).joinpath("rules.toml").read_text())["rule"]:
        # Claude's minimums go with the model, whoever serves it.
        if rule["provider"] in (provider, "claude" in model and "anthropic") and re.search(rule["models"], model):
            rules = CacheRules(**{key: value for key, value in rule.items() if key in CacheRules.model_fields})
            return rules, f"{rule['source']}, {rule['checked']}"
    assumed = CacheRules(minimum_tokens=1024, block_tokens=128, breakpoints=4 if rates.cache_write_mtok else 0)
    return assumed, "assumed: this model's cache rules are not on record"


def _tiers(rates: ModelPrice) -> list[Tier]:
    plain = rates.input_mtok
    given = [plain, rates.output_mtok or 0, rates.cache_read_mtok, rates.cache_write_mtok]
    each: list[Any] = [plain if rate is None else rate for rate in given]
    starts = {tier.start for rate in each if isinstance(rate, TieredPrices) for tier in rate.tiers}

    def above(start: int, rate: Any) -> float:
        if not isinstance(rate, TieredPrices):
            return float(rate)
        return float(next((tier.price for tier in reversed(rate.tiers) if tier.start <= start), rate.base))

    tiers = [Tier(start, *(above(start, rate) for rate in each)) for start in sorted({0, *starts})]
    # A write rate below the input rate is a charge for storage on top of it. No provider sells a miss at a discount.
    return [t._replace(cache_write=t.input + t.cache_write) if t.cache_write < t.input else t for t in tiers]


def _from_file(name: str) -> Price:
    try:
        own = _RatesFile.model_validate(parse_yaml(user_path(name).read_bytes(), name, ("rates", "")))
    except OSError as error:
        raise JobError(f"--price: cannot read {name}: {error.strerror}") from None
    except ValidationError as error:
        raise JobError(f"{name}: {explain(error)}") from None
    if own.cache_write is not None and own.cache_read is None:
        raise JobError(f"{name}: cache_write has no effect without cache_read; give that rate too")
    if own.cache_write is not None and own.cache_write < own.input:
        raise JobError(
            f"{name}: cache_write is the whole price of a token that is written, so it cannot be below input"
        )
    rates = [
        own.input,
        own.output,
        *(own.input if rate is None else rate for rate in (own.cache_read, own.cache_write)),
    ]
    batch = None if own.batch_discount is None else [Tier(0, *(rate * (1 - own.batch_discount) for rate in rates))]
    return Price(name, [Tier(0, *rates)], batch, None if own.cache_read is None else own, name)
