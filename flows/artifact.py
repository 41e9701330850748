"""A run's progress and summary as Prefect artifacts: counts, times and codes, never text from a row."""

import re
from contextlib import suppress
from typing import cast
from uuid import UUID

from httpx import HTTPError
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact

from prefixflow.pipeline import RunResult


class ProgressArtifacts:
    """A bar for each round, moved at most once for each percent."""

    def __init__(self) -> None:
        self._bars: dict[int, tuple[UUID, int]] = {}

    def show(self, round_index: int, share: float) -> None:
        bar, shown = self._bars.get(round_index, (None, None))
        if (percent := int(100 * share)) == shown:
            return
        # A server that is down for a minute must not end the night's work.
        with suppress(HTTPError):
            if bar is None:
                bar = cast(UUID, create_progress_artifact(percent, description=f"Round {round_index}"))
            else:
                update_progress_artifact(bar, percent)
            self._bars[round_index] = bar, percent


def show_summary(name: str, result: RunResult) -> None:
    """Runs of one job share a key, so Prefect shows them as versions of one artifact."""
    key = "-".join(["prefixflow", *re.findall("[a-z0-9]+", name.lower())])
    create_markdown_artifact(_markdown(result), key=key, description=f"Summary of run {result.summary['run_id']}")


def _markdown(result: RunResult) -> str:
    summary = result.summary
    counts = [key for key in summary if key.endswith(("rows", "_tokens")) and summary[key] is not None]
    lines = [f"Results: `{result.results_path}`", "", "| Figure | Value |", "| --- | ---: |"]
    lines += [f"| `{key}` | {summary[key]:,.0f} |" for key in counts]
    lines += [f"| `seconds.{phase}` | {seconds:,.1f} |" for phase, seconds in summary["seconds"].items()]
    lines += [f"| `changes.{kind}` | {rows:,} |" for kind, rows in summary.get("changes", {}).items()]
    if publish := summary.get("publish"):
        lines += ["", "Published." if publish["published"] else f"Not published: {publish['reason']}."]
    if summary["errors"]:
        lines += ["", "| Error | Rows |", "| --- | ---: |"]
        lines += [f"| `{error['code']}` | {error['rows']:,} |" for error in summary["errors"]]
    return "\n".join(lines)
