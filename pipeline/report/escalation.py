"""A task's two models and their mix, side by side, for the terminal and the page."""

from collections.abc import Iterator, Mapping
from typing import Any

from prefixflow.pipeline.figures import share
from prefixflow.pipeline.prices.bills import money

HEADER = ("", "rows", "accuracy", "tokens", "seconds", "billed")


def escalation_rows(summary: Mapping[str, Any], task: str) -> Iterator[tuple[str, ...]]:
    first, second = (summary["escalation"][task][part] for part in ("first", "second"))
    yield _row(f"{first['model']} alone", first)
    if "accuracy" in second:
        yield "  on the rows that were escalated", f"{second['rows']:,}", share(first["accuracy_there"]), "", "", ""
    if second["rows"]:
        yield _row(f"{second['model']} on those", second)
        growth = first["rows"] / second["rows"]
        scaled = {name: second[name] and growth * second[name] for name in ("computed_tokens", "seconds", "usd")}
        yield _row("  alone, scaled up: at most", scaled | {"rows": first["rows"]})
    priced = [each["usd"] for each in (first, second) if each["usd"] is not None]
    mix = {name: first[name] + second[name] for name in ("computed_tokens", "seconds")}
    mix |= {"rows": first["rows"], "usd": sum(priced) if priced else None}
    yield _row("the mix", mix | {"accuracy": summary["metrics"].get(task, {}).get("accuracy")})


def _row(name: str, part: Mapping[str, Any]) -> tuple[str, ...]:
    accuracy = "" if part.get("accuracy") is None else share(part["accuracy"])
    usd = "" if part["usd"] is None else money(part["usd"])
    return name, f"{part['rows']:,}", accuracy, f"{part['computed_tokens']:,.0f}", f"{part['seconds']:,.1f}", usd
