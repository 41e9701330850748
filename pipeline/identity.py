"""What an answer depends on. See docs/caches.md.

Each of these builds on the one before, so nothing can count for one and be forgotten for the next:

    stored KV        `model_parts` and the tokens
    a stored result  those, `ending_parts`, and the request's decoding, seed and tenant
    a run            those, and all that its requests are made from: `job_parts`, its files, its input and its date

The parts' names and values are hashed into what users have stored, so changing one takes a migration.
"""

import hashlib
import json
from typing import Any

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.urls import Url

Parts = dict[str, Any]
"""Values, under the names that a message gives them."""

_NEUTRAL_OPTIONS = {
    *("output", "overwrite", "export", "flat", "max_failed", "retry_failed", "cache_dir", "cache_size"),
    *("device", "attention", "kv_memory", "shard_rows", "isolate", "workers", "ray_address", "max_cost"),
}
"""They change an answer by rounding at most, as the libraries' versions do. Every other option and job key counts."""
_RESOLVED = {"input", "model", "revision", "adapter", "model_options", "dtype", "server"}
"""These count by what they lead to, not by how they are spelled."""
_AFTERWARDS = {"publish", "checks"}
"""These only say what becomes of the answers."""
_OF_A_TASK = {"server": True, "escalate": {"server"}}

_ENGINE_REVISION = 1
_GRAMMAR_REVISION = 2
"""To be raised by a release in which the same tokens get another answer: any answer, or one under a schema."""


def model_parts(model: Model) -> Parts:
    return {
        "the model": model.version,
        "--dtype": model.dtype,
        "the adapter": model.adapter_version,
        "the job's 'model_options'": model.options,
    }


def ending_parts(model: Model) -> Parts:
    return {"the tokens that end an answer": sorted(model.added_end_tokens)}


def job_keys(job: Job) -> dict[str, Any]:
    """Without their defaults, so that a key added by a later release changes no fingerprint."""
    left_out: dict[str, Any] = dict.fromkeys(_RESOLVED | _AFTERWARDS, True) | {"tasks": {"__all__": _OF_A_TASK}}
    keys = job.model_dump(mode="json", exclude_defaults=True, exclude=left_out)
    for task in keys.get("tasks", {}).values():
        if task.get("calibration") is None:  # pydantic keeps the default of a key that has its own serializer.
            task.pop("calibration", None)
    return keys | ({"corrections": str(Url.parse(job.corrections) or job.corrections)} if job.corrections else {})


def job_parts(job: Job, options: Options) -> Parts:
    flags = options.model_dump(exclude_defaults=True, exclude=_RESOLVED | _NEUTRAL_OPTIONS) | {"cache": options.cache}
    fitting = [(name, job.fitting(name).model_dump(exclude_defaults=True)) for name in job.tasks]
    return {
        **{f"the job's '{key}'": value for key, value in job_keys(job).items()},
        # The keys above leave out a task's default, even where it overrides the job's own setting.
        "what a task does with long documents": [settings for settings in fitting if settings[1]],
        **{f"--{name.replace('_', '-')}": value for name, value in flags.items()},
    }


def kv_scope(model: Model) -> str:
    version, dtype, *changes = model_parts(model).values()
    return _digest([_ENGINE_REVISION, version, dtype, *(changes if any(changes) else ())])


def result_scope(model: Model, decoding: Decoding) -> str:
    changes = [*ending_parts(model).values(), decoding.json_schema is not None and _GRAMMAR_REVISION]
    return _digest([kv_scope(model), *changes]) if any(changes) else kv_scope(model)


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
