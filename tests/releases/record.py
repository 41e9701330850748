"""Records what a release stores and the names that its docs show. Run it once, with that release on the path:

    PYTHONPATH=RELEASE:. python -m tests.releases.record tests/releases/COMMIT RELEASE_DOCS SCRATCH

The folder must have its `jobs/`. Paths under SCRATCH end up in the summaries. What is recorded is never edited.
"""

import contextlib
import dataclasses
import inspect
import json
import os
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

MODEL_TIME = 1_700_000_000
"""A release may know a local model by when its files changed, which git does not keep."""
DATE = "2026-01-31"
JOBS = {
    "labels": ("labels.yaml", {}),
    "questions": ("questions.yaml", {}),
    "extraction": ("extraction.yaml", {}),
    "requests": ("requests.jsonl", {"model": "model"}),
    "batch": ("batch.jsonl", {"model": "model"}),
}
HALF_FINISHED = ("labels", "questions")


def date_model(folder):
    for file in (folder / "model").iterdir():
        os.utime(file, (MODEL_TIME, MODEL_TIME))


def run(name, output, **options):
    """From the folder that has `jobs/` and `model/`."""
    from prefixflow.pipeline import run_job

    file, own = JOBS[name]
    return run_job(f"jobs/{file}", output, kv_memory="4MB", **own | options)


def record_runs():
    from prefixflow.pipeline.caches.prefixes import PrefixCache
    from prefixflow.pipeline.store.rounds import Round

    # As slow as a real model, for which a prefix is worth storing.
    with patch.object(PrefixCache, "_token_seconds", 0.01):
        for name in JOBS:
            run(name, f"finished/{name}", cache_dir="cache", export="csv" if name == "labels" else ())
    for name in HALF_FINISHED:
        store, stored = Round.store, []

        def store_two(*arguments, store=store, stored=stored):
            if len(stored) == 2:
                raise KeyboardInterrupt
            stored.append(store(*arguments))

        with patch.object(Round, "store", store_two), contextlib.suppress(KeyboardInterrupt):
            run(name, f"half/{name}", cache="prefix", shard_rows=4 if name == "labels" else 12, date=DATE)


def members(value):
    """What a caller may pass to a function or class, and read from the class."""
    if isinstance(value, type) and issubclass(value, BaseException):
        return []
    function = getattr(value, "fn", value)  # A Prefect flow.
    names = [name for name, kind in inspect.signature(function).parameters.items() if kind.kind != kind.VAR_KEYWORD]
    if dataclasses.is_dataclass(value):
        names += [field.name for field in dataclasses.fields(value)]
    return sorted({*names, *dir(value)} if isinstance(value, type) else names)


def job_keys(schema):
    """At any depth."""
    if isinstance(schema, dict):
        return sorted({*schema.get("properties", ()), *job_keys(list(schema.values()))})
    return [key for part in schema for key in job_keys(part)] if isinstance(schema, list) else []


def shown_names(docs):
    from prefixflow.pipeline import Plan

    pages = {page.name: page.read_text() for page in docs.glob("*.md")}
    code = re.findall(r"```.*?```|`[^`]+`", pages["python.md"] + pages["prefect.md"], re.DOTALL)
    words = {*re.findall(r"\w+", " ".join(code)), *(field.name for field in dataclasses.fields(Plan))} - {"json"}
    helps = re.findall(r"\$ prefixflow ((?:\w+ )*)--help\n(.*?)```", pages["commands.md"], re.DOTALL)
    modules = [import_module(f"prefixflow.{package}") for package in ("pipeline", "flows", "engine")]
    errors = pages["outputs.md"].partition("## Errors")[2].partition("\n## ")[0]
    return {
        "python": {
            f"{module.__name__}.{name}": [own for own in members(getattr(module, name)) if own in words]
            for module in modules
            for name in module.__all__
        },
        "options": {
            name.strip(): sorted(set(re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", text))) for name, text in helps
        },
        "job_keys": job_keys(json.loads((docs / "job.schema.json").read_text())),
        "error_codes": sorted(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\| `[^|]+", errors)))),
        "exit_statuses": {
            "finished": 0,
            "run failed": 1,
            "wrong job": 2,
            "failed rows": 3,
            "SIGINT": 130,
            "SIGTERM": 143,
        },
    }


def main(folder, docs, scratch):
    from tests.tiny import save_model

    (folder / "names.json").write_text(json.dumps(shown_names(docs), indent=1) + "\n")
    shutil.copytree(folder / "jobs", scratch / "jobs")
    save_model(scratch / "model", window=1024)
    date_model(scratch)
    with contextlib.chdir(scratch):
        record_runs()
    shutil.copytree(scratch, folder, dirs_exist_ok=True)


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
