"""What the job's last run says about the next: its pace, and why its answers no longer serve."""

import glob
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.looking.diff import setting_changes
from prefixflow.pipeline.report.choices import own_cost
from prefixflow.pipeline.run.checked_job import CheckedJob
from prefixflow.pipeline.store.durable import read_json
from prefixflow.pipeline.store.fingerprint import FILES, Fingerprint
from prefixflow.pipeline.store.folder import RunFolder

logger = logging.getLogger(__name__)

_OF_NO_ANSWER = ("keep", "id", "newest", "corrections", "--limit", "--sample")


def last_run(checked: CheckedJob) -> dict[str, Any]:
    """The one that was published, or else the latest in the default folders. Empty if there is none."""
    if publisher := checked.publisher():
        try:
            return state.facts if (state := publisher.target.peek()) else {}
        except JobError as error:
            logger.warning("%s", error)
    name = glob.escape(checked.job.name)
    found = [
        file for pattern in (f"{name}-{'?' * 8}", f"{name}/*") for file in Path("runs").glob(f"{pattern}/summary.json")
    ]
    if not found:
        return {}
    folder = RunFolder(max(found, key=lambda file: file.stat().st_mtime).parent)
    summary, manifest = read_json(folder.summary), folder.read_manifest()
    return summary | {"fingerprint": manifest["fingerprint"]} if summary and manifest else {}


def job_changes(last: Mapping[str, Any], settings: Mapping[str, Any], fingerprint: Fingerprint) -> list[str]:
    keys = [change["key"] for change in setting_changes(last, settings) if not change["key"].startswith(_OF_NO_ANSWER)]
    keys += [FILES] * (last["fingerprint"].get(FILES) != fingerprint.parts.get(FILES))
    return keys + ["the date that its prompts show"] * (fingerprint.shows_date and last["date"] != fingerprint.date)


def at_its_pace(last: Mapping[str, Any], computed_tokens: int, hourly_price: float | None) -> dict[str, Any] | None:
    """For a model that runs here."""
    if not (last.get("device") and last.get("computed_tokens")):
        return None
    seconds = last["seconds"]["engine"] * computed_tokens / last["computed_tokens"]
    cost = own_cost({"device": last["device"], "workers": last["workers"], "seconds": {"total": seconds}}, hourly_price)
    return {"seconds": seconds, "usd": cost.usd, "priced_as": cost.name} if cost else None
