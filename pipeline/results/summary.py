"""The contents of `summary.json`."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from platform import python_version
from typing import Any

from prefixflow.pipeline.identity import job_keys
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.prices.expectation import gaps
from prefixflow.pipeline.records import elapsed
from prefixflow.pipeline.results.merge import Merge
from prefixflow.pipeline.store.rounds import Round
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.tasks.graph import TaskGraph

_PACKAGES = ("prefixflow", "torch", "transformers", "tokenizers")


def totals(merge: Merge, rounds: Sequence[Round], attempt: str, seconds: float, workers: int) -> dict[str, Any]:
    """`seconds` is the time of this attempt. Earlier attempts add the time of the work that they stored."""
    stats, plans = [each for round_ in rounds for each in round_.stats()], [round_.plan for round_ in rounds]
    earlier = [each for each in stats if each.attempt != attempt]
    seconds += elapsed(earlier, "load_seconds") + elapsed(earlier, "engine_seconds")
    seconds += sum(plan.seconds for plan in plans if plan.attempt != attempt)
    load, engine = elapsed(stats, "load_seconds"), elapsed(stats, "engine_seconds")
    busy = sum(each.engine_seconds for each in stats)
    decode = engine * sum(each.decode_seconds for each in stats) / (busy or 1)
    spent = {"total": seconds, "plan": sum(plan.seconds for plan in plans), "load": load, "engine": engine}
    spent |= {"prefill": engine - decode, "decode": decode}
    discarded, decoded = sum(each.discarded_tokens for each in stats), merge.tokens["decode_tokens"]
    return {
        "rows": merge.rows,
        "failed_rows": merge.failures.rows,
        "resumed_rows": merge.resumed_rows,
        "sensitive_rows": merge.sensitive_rows,
        "cut_answers": merge.cut_answers,
        "corrected_values": merge.corrected_values,
        "errors": merge.failures.commonest(),
        **{column: total and round(total, 9 if column == "usd" else 6) for column, total in merge.tokens.items()},
        "discarded_tokens": discarded,
        "forward_tokens": None if decoded is None else (merge.tokens["computed_tokens"] or 0) + decoded + discarded,
        "seconds": {phase: round(value, 4) for phase, value in spent.items()},
        "device_seconds": round(busy + sum(each.load_seconds for each in stats), 4),
        "workers": max((each.worker + 1 for each in stats), default=workers),
        "attention": "+".join(dict.fromkeys(each.attention for each in stats if each.attention)) or None,
        "forward": "+".join(dict.fromkeys(each.forward for each in stats if each.forward)) or None,
        "graph_steps": sum(each.graph_steps for each in stats),
        "eager_steps": sum(each.eager_steps for each in stats),
        "metrics": {task: quality.result() for task, quality in merge.quality.items()},
        "sources": {task: dict(counts) for task, counts in merge.sources.items()},
    }


def on_servers(merge: Merge, rounds: Sequence[Round], usd_at_most: float) -> dict[str, Any] | None:
    """None for a job without a server."""
    if not (plans := [round_.plan.expected for round_ in rounds if round_.plan.expected]):
        return None
    stats = [each for round_ in rounds for each in round_.stats() if each.requests or each.cache_reports]
    expected: dict[str, Any] = {name: sum(plan[name] or 0 for plan in plans) for name in plans[0]}
    real: dict[str, Any] = {name: merge.billed[name] for name in expected}
    if merge.tokens["usd"] is None:
        expected["usd"] = real["usd"] = None
    server = {
        "requests": sum(each.requests for each in stats),
        "retries": sum(each.retries for each in stats),
        "reports_cached_tokens": any(each.cache_reports for each in stats),
        "replies_without_usage": merge.uncounted,
        "usd_at_most": None if real["usd"] is None else round(max(usd_at_most, real["usd"]), 9),
    }
    found = gaps(expected, real, server, len({each.attempt for each in stats})) if real["requests"] else []
    return server | {"expected": expected, "real": real, "gaps": found}


def on_labels(merge: Merge, tasks: TaskGraph, models: Mapping[str, Model], rounds: Sequence[Round]) -> dict[str, Any]:
    in_turn = list(dict.fromkeys(models[task.name] for task in tasks))

    def part(name: str) -> dict[str, Any]:
        """Its seconds are those of all its model's rounds."""
        model = models[name]
        stats = [each for round_ in rounds[in_turn.index(model) :: len(in_turn)] for each in round_.stats()]
        spent = dict(merge.spent[name]) | ({} if model.is_priced else {"usd": None})
        return {"model": model.name, **spent, "seconds": elapsed(stats, "engine_seconds")}

    escalation = {}
    for task, (name, below) in ((task, task.escalates) for task in tasks if task.escalates):
        first, second = part(name), part(task.name)
        if (quality := merge.quality.get(name)) and (rows := quality.result()["rows"]):
            right, there = quality.escalation, quality.escalation["rows"]
            first |= {"accuracy": right["first"] / rows, "accuracy_there": there and right["first_there"] / there}
            second |= {"accuracy": right["second"] / there} if there else {}
        escalation[name] = {"below": below, "first": first, "second": second}
    fitted = {name: each.calibration for name, each in tasks.calibrators.items() if each.calibration}
    calibration = {name: {"form": each.correction.form, "rows": each.rows} for name, each in fitted.items()}
    return {"calibration": calibration, "escalation": escalation}


def settings(job: Job, options: Options, table: Table, model: Model) -> dict[str, Any]:
    packages = (*_PACKAGES, "peft") if model.adapter else _PACKAGES
    shown = {"limit", "sample", "max_tokens", "raw", *options.reading_given()}
    return {
        "name": job.name,
        "job": job_keys(job),
        "input": [str(path) for path in table.paths],
        "model": model.name,
        "revision": model.version,
        "adapter": model.adapter,
        "adapter_revision": model.adapter_version,
        "model_options": model.options,
        "device": model.device,
        "dtype": model.dtype,
        "cache": options.cache,
        "date": str(model.chat.date),
        "options": options.model_dump(mode="json", include=shown, exclude_defaults=True),
        "versions": {"python": python_version()} | {package: version(package) for package in packages},
    }
