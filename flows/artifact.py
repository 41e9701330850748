"""A run's summary as a Prefect artifact: counts, times and codes, never text from a row."""

import re

from prefect.artifacts import create_markdown_artifact

from prefixflow.pipeline import RunResult


def publish_summary(name: str, result: RunResult) -> None:
    """Runs of one job share a key, so Prefect shows them as versions of one artifact."""
    key = "-".join(["prefixflow", *re.findall("[a-z0-9]+", name.lower())])
    create_markdown_artifact(_markdown(result), key=key, description=f"Summary of run {result.summary['run_id']}")


def _markdown(result: RunResult) -> str:
    summary = result.summary
    counts = [key for key in summary if key.endswith(("rows", "_tokens"))]
    lines = [f"Results: `{result.results_path}`", "", "| Figure | Value |", "| --- | ---: |"]
    lines += [f"| `{key}` | {summary[key]:,.0f} |" for key in counts]
    lines += [f"| `seconds.{phase}` | {seconds:,.1f} |" for phase, seconds in summary["seconds"].items()]
    if summary["errors"]:
        lines += ["", "| Error | Rows |", "| --- | ---: |"]
        lines += [f"| `{error['code']}` | {error['rows']:,} |" for error in summary["errors"]]
    return "\n".join(lines)
