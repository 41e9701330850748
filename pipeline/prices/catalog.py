"""From `PROVIDER:MODEL`, or a file of the user's own rates, to rates and cache rules."""

import datetime
import re
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from prefixflow.engine.step import Indices
from prefixflow.pipeline.errors import JobError, suggestion
from prefixflow.pipeline.job.yaml_file import parse_yaml
from prefixflow.pipeline.validation import Settings, explain, user_path

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

_HOSTS_PARTS = re.compile(r"^.*/|^([a-z]+\.)+|-\d{4}-?\d\d-?\d\d|-v\d:\d$|:batch$")
"""What a host adds to a model's id, as in `global.anthropic.claude-haiku-4-5-20251001-v1:0`."""
_ON_RECORD = tomllib.loads(files(__package__).joinpath("rules.toml").read_text())
_ASSUMED_THOUGHT = 512
"""Tokens for each request to a model that cannot answer without thinking. No provider publishes a figure."""


class CacheRules(Settings):
    minimum_tokens: NonNegativeInt = 0
    block_tokens: PositiveInt = 1
    ttl_seconds: PositiveFloat = 300
    breakpoints: NonNegativeInt = 0
    """How many prefixes a request may mark for caching. 0 means that the provider caches by itself."""
    hits_from_third: bool = False
    """A prefix is stored only once two requests have parted at its end, or one has ended there."""
    requests_per_minute: PositiveFloat = 600
    """The pace assumed for the replay. With the time to live, it decides what has expired."""

    def __str__(self) -> str:
        kind = f"{self.breakpoints} breakpoints" if self.breakpoints else f"automatic in blocks of {self.block_tokens}"
        kind += ", hits from the third request" if self.hits_from_third else ""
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
    token_ratio: PositiveFloat = 1
    thinking_tokens: NonNegativeInt = 0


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
    token_ratio: float = 1
    """The tokens that the model counts for each that is counted here."""
    thinking_tokens: int = 0
    """What it bills for the thought of a request that asks for none."""
    window: int | None = None
    openai_model: str | None = None
    notes: Sequence[str] = ()

    def takes(self, lengths: Indices) -> NDArray[np.bool_]:
        """Whether prompts of these lengths fit the model's window, as far as it is known."""
        return lengths < (self.window or np.inf)


def load_prices(names: Iterable[str], start: datetime.datetime) -> list[Price]:
    """Rates are those for a job that begins at `start`, from the data that genai-prices ships. Raises `JobError`."""
    return [_load_price(name, start) for name in dict.fromkeys(names)]


def _load_price(name: str, start: datetime.datetime) -> Price:
    if Path(name).suffix.lower() in (".yaml", ".yml", ".json"):
        return _from_file(name)
    provider_id, _, model_id = name.partition(":")
    from genai_prices.data_snapshot import get_snapshot  # Most runs price nothing.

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

    traits = {key: value for trait in _on_record("trait", provider_id, model.id) for key, value in trait.items()}
    start, hour_notes = _billed_hour(model, start, traits.get("cheap_weekends", False))
    standard = model.get_prices(start)
    if standard.input_mtok is None:
        raise JobError(f"--price: {name} has no price for input tokens")
    batch = model.get_prices(start, {"processing": "batch"})
    batch_tiers = None if batch == standard else _tiers(batch)
    # No cached rate is listed for a batch.
    if batch_tiers and batch.cache_read_mtok == standard.cache_read_mtok and not traits.get("caches_in_batch"):
        batch_tiers = [tier._replace(cache_read=tier.input, cache_write=tier.input) for tier in batch_tiers]
    rules, source = _rules(provider_id, model.id, standard)
    return Price(
        name,
        _tiers(standard),
        batch_tiers,
        rules,
        source + ("" if model.id == model_id else f"; rates of {model.id}"),
        token_ratio=traits.get("token_ratio", 1),
        thinking_tokens=_ASSUMED_THOUGHT if traits.get("always_thinks") else 0,
        window=model.context_window,
        openai_model=model.id if provider_id in ("openai", "azure") else None,
        notes=hour_notes,
    )


def _on_record(table: str, provider: str, model: str) -> list[dict[str, Any]]:
    """The entries of a table in rules.toml that are about this model."""
    plain = _HOSTS_PARTS.sub("", model.lower()).replace(".", "-")
    entries = _ON_RECORD[table]
    return [each for each in entries if each.get("provider", provider) == provider and re.search(each["models"], plain)]


def _billed_hour(
    model: "ModelInfo", start: datetime.datetime, cheap_weekends: bool
) -> tuple[datetime.datetime, list[str]]:
    """The time whose rates hold for a job that starts at `start`, and a note if another hour's would differ."""
    start = start.astimezone(datetime.UTC)
    times = [start, *(start.replace(hour=hour) for hour in range(24))]
    rates = {time: _tiers(prices)[0].input for time in times if (prices := model.get_prices(time)).input_mtok}
    if len(set(rates.values())) < 2:
        return start, []
    billed = min(rates, key=rates.__getitem__) if cheap_weekends and start.weekday() >= 5 else start
    note = (
        f"The rates depend on the hour, from ${min(rates.values()):g} to ${max(rates.values()):g} for a million prompt "
        f"tokens. These are for a start on {start:%A at %H:%M} UTC: ${rates[billed]:g}."
    )
    return billed, [note]


def _rules(provider: str, model: str, rates: "ModelPrice") -> tuple[CacheRules | None, str]:
    if rates.cache_read_mtok is None:
        return None, "no price for cached tokens is known"
    for rule in _on_record("rule", provider, model):
        rules = CacheRules(**{key: value for key, value in rule.items() if key in CacheRules.model_fields})
        return rules, f"{rule['source']}, {rule['checked']}"
    assumed = CacheRules(minimum_tokens=1024, block_tokens=128, breakpoints=4 if rates.cache_write_mtok else 0)
    return assumed, "assumed: this model's cache rules are not on record"


def _tiers(rates: "ModelPrice") -> list[Tier]:
    plain = rates.input_mtok
    given = [plain, rates.output_mtok or 0, rates.cache_read_mtok, rates.cache_write_mtok]
    from genai_prices.types import TieredPrices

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
    rates = [own.input if rate is None else rate for rate in (own.input, own.output, own.cache_read, own.cache_write)]
    batch = None if own.batch_discount is None else [Tier(0, *(rate * (1 - own.batch_discount) for rate in rates))]
    rules = None if own.cache_read is None else own
    return Price(name, [Tier(0, *rates)], batch, rules, name, own.token_ratio, own.thinking_tokens)
