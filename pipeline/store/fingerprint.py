"""Whether a folder holds this very run."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from prefixflow.pipeline.identity import Parts, ending_parts, job_parts, model_parts
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.models.model import Model

INPUT, FILES = "the input", "a file that the job names"
_REDUCE = "a task's 'reduce'"
"""A run that lacks this part dates from when `all` was the default, which its other parts therefore leave out."""


class Fingerprint:
    def __init__(self, job: Job, options: Options, models: Sequence[Model], contents: Parts, shows_date: bool) -> None:
        """`contents` has the digests of what the job reads. `shows_date` says whether a task uses the run's date."""
        model, *others = models
        self.date, self.shows_date = str(model.chat.date), shows_date or any(each.chat.uses_date for each in models)
        parts = {
            **job_parts(job, options),
            _REDUCE: [own.reduce for own in map(job.fitting, job.tasks) if own.long_documents == "map_reduce"],
            **contents,
            "a task's model": [model_parts(other) | ending_parts(other) for other in others],
            **{name: value or None for name, value in (model_parts(model) | ending_parts(model)).items()},
        }
        self.parts = _hashes(parts)
        """A hash for each part, under the name that a message gives it."""
        former = model.known_as({folder.version: folder.former_version for folder in model.folders})
        self._former = _hashes(model_parts(former))
        self._former_job: dict[str, str | None] = dict.fromkeys([_REDUCE, "the job's 'reduce'"])
        self._former_job |= _hashes(job_parts(_without_all(job), options))
        self._shows_today = self.shows_date and options.date is None

    @property
    def short_name(self) -> str:
        parts = sorted(part for part in self.parts.items() if part[0] != _REDUCE)
        return _hash(parts + [self.date] * self._shows_today)[:8]

    def differences(self, manifest: Mapping[str, Any], is_finished: bool) -> list[str]:
        """From the run with this manifest. Until that is finished, it may go on under the date on which it began."""
        stored, date = dict(manifest["fingerprint"]), manifest["date"]
        stored |= {name: self.parts.get(name) for name, former in self._former.items() if stored.get(name) == former}
        if _REDUCE not in stored:
            stored |= {name: self.parts.get(name) for name, was in self._former_job.items() if stored.get(name) == was}
        if "--date" in self.parts:
            stored["--date"] = _hash(date)
        changed = [name for name in stored | self.parts if stored.get(name) != self.parts.get(name)]
        if self._shows_today and is_finished and date != self.date:
            changed.append(f"the date that its prompts show (for that run, pass --date {date})")
        return changed


def is_of_input(manifest: Mapping[str, Any], digest: str) -> bool:
    return bool(manifest["fingerprint"].get(INPUT) == _hash(digest))


def _without_all(job: Job) -> Job:
    tasks = {
        name: task.model_copy(update={"reduce": "auto"}) if task.reduce == "all" else task
        for name, task in job.tasks.items()
    }
    return job.model_copy(update={"tasks": tasks} | ({"reduce": "auto"} if job.reduce == "all" else {}))


def _hashes(parts: Parts) -> dict[str, str]:
    return {name: _hash(value) for name, value in parts.items() if value not in (None, [])}


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
