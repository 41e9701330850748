"""What a server is expected to count and bill for a round, and why a run came out otherwise."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np

from prefixflow.pipeline.answers.thoughts import DEFAULT_BUDGET
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.prices.bills import as_billed, dollars_of, money
from prefixflow.pipeline.prices.catalog import CacheRules, Price, Tier
from prefixflow.pipeline.prices.replay import Usage, replay

_HIT_GAP, _TOKEN_GAP = 0.05, 0.1


class Expected(TypedDict):
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    usd: float | None


def expected(
    traffic: Traffic, price: Price | None, tiers: list[Tier] | None, rules: CacheRules | None, *, has_heads: bool
) -> Expected:
    """Without `rules`, nothing is read from a cache. Unless it `has_heads`, no schema stands ahead of a prompt."""
    nothing = np.zeros_like(traffic.head)
    output = traffic.output + DEFAULT_BUDGET * traffic.thinks
    traffic = replace(traffic, head=traffic.head if has_heads else nothing, output=output)
    traffic = as_billed(traffic, price) if price else traffic.by_head()
    usage = replay(traffic, rules, range(len(nothing))) if rules else Usage(nothing, nothing)
    return Expected(
        requests=len(nothing),
        prompt_tokens=int(traffic.length.sum()),
        cached_tokens=int(usage.read.sum()),
        completion_tokens=int(traffic.output.sum()),
        usd=float(dollars_of(traffic, usage, tiers).sum()) if tiers else None,
    )


def figures(*sides: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """For a reader: each figure's name, and its value on each side."""
    names = {"requests": "requests", "prompt_tokens": "prompt tokens", "cached_tokens": "of which cached"}
    names["completion_tokens"] = "answer tokens"
    rows = [(shown, *(f"{side[name]:,}" for side in sides)) for name, shown in names.items()]
    return rows + ([] if sides[0]["usd"] is None else [("cost", *(money(side["usd"]) for side in sides))])


def gaps(expected: Mapping[str, Any], real: Mapping[str, Any], server: Mapping[str, Any], attempts: int) -> list[str]:
    """A sentence for each figure that is far from what was expected, with its likely cause."""
    found, prompt = [], expected["prompt_tokens"]
    hits = real["cached_tokens"] / max(1, real["prompt_tokens"]) - expected["cached_tokens"] / max(1, prompt)
    if not server["reports_cached_tokens"]:
        found.append(
            "The server does not report cached tokens, so all count as computed. vLLM reports them with "
            "--enable-prompt-tokens-details, and SGLang with --enable-cache-report."
        )
    elif hits < -_HIT_GAP:
        found.append(f"Fewer tokens were cached than expected. {_cause_of_misses(real, server, attempts)}")
    elif hits > _HIT_GAP:
        found.append("More tokens were cached than expected: the server held them already, or caches by itself.")
    if server["replies_without_usage"]:
        found.append(f"Replies without usage are in no total: {server['replies_without_usage']:,}.")
    elif abs(real["prompt_tokens"] - prompt) > _TOKEN_GAP * prompt:
        found.append("The server counts other prompt tokens than the plan: its tokenizer or its chat template differs.")
    longer = real["completion_tokens"] - expected["completion_tokens"]
    if abs(longer) > _TOKEN_GAP * (prompt - expected["cached_tokens"]):
        side = "longer" if longer > 0 else "shorter"
        found.append(f"Answers were {side} than the plan assumed, which is max_tokens or a usual size.")
    return found


def _cause_of_misses(real: Mapping[str, Any], server: Mapping[str, Any], attempts: int) -> str:
    if not real["cached_tokens"]:
        return "None were: the server's prefix cache may be off, or the shared text below its minimum."
    if attempts > 1:
        return "The run was resumed, and prefixes that had expired by then were paid for again."
    if server["retries"] > _HIT_GAP * server["requests"]:
        return "Many requests were sent again, and a prefix can expire while they wait."
    return (
        "A server may lack the memory for the prefixes in flight: lower its 'concurrency'. It also caches in whole "
        "blocks, and on each replica. A provider promises no hits, least of all in a batch."
    )
