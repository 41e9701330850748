"""Runs that keep their models loaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from prefixflow.pipeline.backends.choosing import Kept
from prefixflow.pipeline.commands.plan import Plan, make_plan
from prefixflow.pipeline.commands.run import run_to_end
from prefixflow.pipeline.job.options import Options, Pricing
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.results.result import RunResult


class Session:
    """Keeps models and their shared prefixes loaded between runs, until it is closed or its `with` block ends."""

    def __init__(self) -> None:
        self._kept = Kept()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, job: Job | str | Path, output: str | Path | None = None, **options: Any) -> RunResult:
        """As `run_job`."""
        return run_to_end(job, Options.of(output=output, **options), self._kept)

    def plan(
        self,
        job: Job | str | Path,
        *,
        show: int | None = None,
        price: str | Sequence[str] = (),
        hourly_price: float | None = None,
        **options: Any,
    ) -> Plan:
        """As `plan_job`."""
        return make_plan(
            job, Options.of(**options), Pricing.of(price=price, hourly_price=hourly_price), show, self._kept
        )

    def close(self) -> None:
        """Frees the models. A later run loads them again."""
        self._kept.close()
