"""Tables and text: a job in, a folder of results out."""

from importlib import import_module
from typing import TYPE_CHECKING

from prefixflow.pipeline.errors import CostError, JobError, RunError

if TYPE_CHECKING:
    from prefixflow.pipeline.commands.compare import compare_job
    from prefixflow.pipeline.commands.plan import Plan, plan_job
    from prefixflow.pipeline.commands.report import report_runs
    from prefixflow.pipeline.commands.run import run_job
    from prefixflow.pipeline.commands.session import Session
    from prefixflow.pipeline.job.spec import Job
    from prefixflow.pipeline.looking.stored_run import read_run
    from prefixflow.pipeline.results.result import RunResult

__all__ = ["CostError", "Job", "JobError", "Plan", "RunError", "RunResult", "Session"]
__all__ += ["compare_job", "plan_job", "read_run", "report_runs", "run_job"]

# Imported on first use, so that the command can show its help, or refuse an option, without loading them.
_MODULES = {
    "Job": "job.spec",
    "Plan": "commands.plan",
    "RunResult": "results.result",
    "Session": "commands.session",
    "read_run": "looking.stored_run",
    "plan_job": "commands.plan",
    "compare_job": "commands.compare",
    "report_runs": "commands.report",
    "run_job": "commands.run",
}


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
