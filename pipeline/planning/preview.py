"""What a job would do, found without loading weights."""

from collections import deque
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.options import Options
from prefixflow.pipeline.planning.planner import Planner
from prefixflow.pipeline.planning.requests import draft_requests, encode_prompts, plan_batches
from prefixflow.pipeline.records import Entry, Planned
from prefixflow.pipeline.results.failures import Failures
from prefixflow.pipeline.tasks.task import Ask
from prefixflow.pipeline.workload import Workload

_DATE_WARNING = (
    "The model's chat template puts today's date in every prompt, so one night's prompts never match the next "
    "night's, and no stored result can answer them. Pin the date with --date."
)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The fields are the keys of `plan --json`."""

    rows: int
    requests: int
    failed_rows: int
    """Rows with a request that cannot run."""
    prompt_tokens: int
    computed_tokens: int
    """The least that any engine must compute: the size of the prefix tree, or with caching off every token."""
    layout: str | None
    tasks: list[dict[str, Any]]
    overflow: list[dict[str, Any]]
    """The rows that do not fit the window, by `task` and by the `action` that will be taken."""
    estimated_later_tokens: int
    """Later rounds depend on answers, so the other figures leave them out. This is their notes at full length."""
    errors: list[dict[str, Any]]
    warnings: list[dict[str, Any]]
    prompts: list[dict[str, Any]] | None = None

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "prompts" or value is not None}


def plan_job(job: Job | str | Path, *, show: int | None = None, **options: Any) -> Plan:
    """Count a job's tokens and what they share. Loads no weights and keeps no files.

    Args:
        job: A `Job`, or the path of a job file or a request table.
        show: A row, counted from 0, whose prompts to include exactly as the model gets them.
        options: The options of the command, with underscores: `model`, `input`, `limit` and so on.

    Raises:
        JobError: The job, its input or an option is wrong.
    """
    workload = Workload(job, Options.of(**options))
    prompts = None if show is None else _prompts_of(workload, show)
    failures = Failures()
    with TemporaryDirectory(prefix="prefixflow-") as scratch:
        planner = Planner(workload, Path(scratch))
        deque(planner.plan((), failures.add), maxlen=0)
    dated = workload.chat.uses_date and workload.options.date is None
    return Plan(
        rows=planner.rows,
        requests=planner.requests.total(),
        failed_rows=failures.rows,
        prompt_tokens=planner.prompt_tokens.total(),
        computed_tokens=planner.prompt_tokens.total() if workload.options.cache == "off" else planner.tree_tokens,
        layout=workload.job.chosen_layout if workload.job.tasks else None,
        tasks=[
            {"task": name, "requests": planner.requests[name], "prompt_tokens": planner.prompt_tokens[name]}
            for name in (task.name for task in workload.tasks)
        ],
        overflow=[{"task": task, "action": action, "rows": rows} for (task, action), rows in planner.overflows.items()],
        estimated_later_tokens=planner.note_tokens,
        errors=failures.commonest(),
        warnings=[{"code": "date_in_chat_template", "message": _DATE_WARNING}] if dated else [],
        prompts=prompts,
    )


def _prompts_of(workload: Workload, index: int) -> list[dict[str, Any]]:
    row = None
    for row in workload.rows():
        if row.index == index:
            break
    else:
        rows = row.index + 1 if row else 0
        raise JobError(f"--show: there is no row {index}; the input has {rows:,} rows, counted from 0")
    drafts = list(draft_requests(workload, [row]))
    records = [record for batch in plan_batches(workload, drafts) for record in batch]
    return [
        {
            "task": record.task,
            "stage": record.stage,
            "text": workload.chat.tokenizer.unescape(ask.text) if isinstance(ask, Ask) else None,
            "token_ids": _token_ids(workload, ask, record) if isinstance(ask, Ask) else [],
            "error": record.error if isinstance(record, Entry) else None,
        }
        for (_, _, ask), record in zip(drafts, records, strict=True)
    ]


def _token_ids(workload: Workload, ask: Ask, record: Planned | Entry) -> list[int]:
    """What the model gets or, for a refused request, what it would have got."""
    tokens = record.tokens() if isinstance(record, Planned) else encode_prompts(workload, [ask.text])[0]
    ids: list[int] = tokens.tolist()
    return ids
