"""The contents of `summary.json`."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from platform import python_version
from typing import Any

from prefixflow.pipeline.identity import job_keys
from prefixflow.pipeline.results.merge import Merge
from prefixflow.pipeline.worker_stats import elapsed
from prefixflow.pipeline.store.folder import now
from prefixflow.pipeline.store.rounds import Round
from prefixflow.pipeline.run.checked_job import Workload

_PACKAGES = ("prefixflow", "torch", "transformers", "tokenizers")


def summarize(
    workload: Workload, manifest: Mapping[str, Any], rounds: Sequence[Round], merge: Merge, attempt: str, seconds: float
) -> dict[str, Any]:
    """`seconds` is the time of this attempt. Earlier attempts add the time of the work that they stored."""
    efforts = [effort for planned in rounds for effort in planned.efforts()]
    earlier = [effort for effort in efforts if effort.attempt != attempt]
    seconds += elapsed(earlier, "load_seconds") + elapsed(earlier, "engine_seconds")
    seconds += sum(planned.seconds for planned in rounds if planned.attempt != attempt)
    load, engine = elapsed(efforts, "load_seconds"), elapsed(efforts, "engine_seconds")
    busy = sum(effort.engine_seconds for effort in efforts)
    decode = engine * sum(effort.decode_seconds for effort in efforts) / (busy or 1)
    spent = {"total": seconds, "plan": sum(planned.seconds for planned in rounds), "load": load, "engine": engine}
    spent |= {"prefill": engine - decode, "decode": decode}
    discarded = sum(effort.discarded_tokens for effort in efforts)
    model, options = workload.model, workload.options
    packages = (*_PACKAGES, "peft") if model.adapter else _PACKAGES
    return {
        "run_id": manifest["run_id"],
        "started_at": manifest["started_at"],
        "finished_at": now(),
        "rows": merge.rows,
        "failed_rows": merge.failures.rows,
        "resumed_rows": merge.resumed_rows,
        "sensitive_rows": merge.sensitive_rows,
        "cut_answers": merge.cut_answers,
        "errors": merge.failures.commonest(),
        **{column: round(total, 6) for column, total in merge.tokens.items()},
        "discarded_tokens": discarded,
        "forward_tokens": merge.tokens["computed_tokens"] + merge.tokens["decode_tokens"] + discarded,
        "seconds": {phase: round(value, 4) for phase, value in spent.items()},
        "device_seconds": round(busy + sum(effort.load_seconds for effort in efforts), 4),
        "workers": max((effort.worker + 1 for effort in efforts), default=options.workers),
        "attention": "+".join(dict.fromkeys(effort.attention for effort in efforts)) or None,
        "forward": "+".join(dict.fromkeys(effort.forward for effort in efforts)) or None,
        "graph_steps": sum(effort.graph_steps for effort in efforts),
        "eager_steps": sum(effort.eager_steps for effort in efforts),
        "metrics": {task: quality.result() for task, quality in merge.quality.items()},
        "name": workload.job.name,
        "job": job_keys(workload.job),
        "input": [str(path) for path in workload.table.paths],
        "model": model.name,
        "revision": model.version,
        "adapter": model.adapter.name if model.adapter else None,
        "adapter_revision": model.adapter_version,
        "model_options": model.stored_options,
        "device": model.device,
        "dtype": model.dtype,
        "cache": options.cache,
        "date": manifest["date"],
        "options": options.model_dump(
            mode="json", include={"limit", "max_tokens", "raw", *options.reading_given()}, exclude_defaults=True
        ),
        "versions": {"python": python_version()} | {package: version(package) for package in packages},
        **rounds[0].insights,
    }
