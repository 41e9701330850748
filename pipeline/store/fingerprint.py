"""Whether a folder holds this very run."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from prefixflow.pipeline.identity import Parts, ending_parts, job_parts, model_parts
from prefixflow.pipeline.workload import Workload


class Fingerprint:
    def __init__(self, workload: Workload) -> None:
        model, self._date = workload.model, str(workload.chat.date)
        parts = {
            **job_parts(workload.job, workload.options),
            "a file that the job names": list(workload.files.digests.values()),
            "the input": workload.table.digest(workload.columns),
            **{name: value or None for name, value in (model_parts(model) | ending_parts(model)).items()},
        }
        self.parts = _hashes(parts)
        """A hash for each part, under the name that a message gives it."""
        former = model.known_as({folder.version: folder.former_version for folder in model.folders})
        self._former = _hashes(model_parts(former))
        self._shows_today = workload.shows_date and workload.options.date is None

    @property
    def short_name(self) -> str:
        return _hash(sorted(self.parts.items()) + [self._date] * self._shows_today)[:8]

    def differences(self, manifest: Mapping[str, Any], is_finished: bool) -> list[str]:
        """From the run with this manifest. Until that is finished, it may go on under the date on which it began."""
        stored, date = dict(manifest["fingerprint"]), manifest["date"]
        stored |= {name: self.parts.get(name) for name, former in self._former.items() if stored.get(name) == former}
        if "--date" in self.parts:
            stored["--date"] = _hash(date)
        changed = [name for name in stored | self.parts if stored.get(name) != self.parts.get(name)]
        if self._shows_today and is_finished and date != self._date:
            changed.append(f"the date that its prompts show (for that run, pass --date {date})")
        return changed


def _hashes(parts: Parts) -> dict[str, str]:
    return {name: _hash(value) for name, value in parts.items() if value not in (None, [])}


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
