"""Whether a finished run is a good one."""

from collections.abc import Iterator, Mapping
from typing import Any

from prefixflow.pipeline.figures import share
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.publishing.night import Night
from prefixflow.pipeline.results.result import accuracies


def failed_checks(job: Job, summary: Mapping[str, Any], night: Night | None, is_trial: bool) -> Iterator[str]:
    """Each as a sentence without any row's text. A trial runs only some of the rows."""
    checks = job.checks
    least = int(bool(job.publish)) if checks.min_rows is None else checks.min_rows
    if summary["rows"] < least and not is_trial:
        yield f"min_rows: the input has {summary['rows']:,} rows, and needs {least:,}"
    if checks.min_accuracy is not None and summary["rows"]:
        if not (found := accuracies(summary)):
            yield "min_accuracy: no row has an expected answer, so the accuracy is not known"
        for task in (task for task, accuracy in found.items() if accuracy < checks.min_accuracy):
            yield f"min_accuracy: task '{task}' is {share(found[task])} right, and needs {share(checks.min_accuracy)}"
    if checks.max_changed is not None and night and (rows := len(night.same_inputs)):
        changed, most = night.same_inputs.count(), share(checks.max_changed)
        if changed / rows > checks.max_changed:
            yield f"max_changed: {changed:,} of the {rows:,} unedited rows have another answer, and {most} may"
