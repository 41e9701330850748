"""The most that a run can have spent, over all its attempts and models."""

from prefixflow.pipeline.backends.backend import Attempt
from prefixflow.pipeline.errors import CostError
from prefixflow.pipeline.prices.bills import money
from prefixflow.pipeline.store.durable import write_json
from prefixflow.pipeline.store.folder import SPENDING, spent_at_most

_HEADROOM = 0.002
"""So much of the cap is written down ahead of need, so that few requests wait for the disk."""


class Spending:
    """A request counts at its worst from before it is sent until its reply says better, or for good if none comes."""

    def __init__(self, attempt: Attempt, cap: float | None) -> None:
        self._file, self._sync, self._cap = attempt.folder / SPENDING, attempt.sync, cap
        self._usd = self._written = spent_at_most(attempt.folder)

    def allows(self, worst: float) -> bool:
        return self._cap is None or self._usd + worst <= self._cap

    def reserve(self, worst: float) -> None:
        self._usd += worst
        if self._usd > self._written:
            self._write(min(self._usd + _HEADROOM * (self._cap or 10 * self._usd), self._cap or float("inf")))

    def settle(self, worst: float, usd: float) -> None:
        self._usd += usd - worst

    def close(self) -> None:
        if self._usd != self._written:
            self._write(self._usd)

    def error(self, worst: float) -> CostError:
        return CostError(
            f"stopped by --max-cost {self._cap:g}: up to {money(self._usd)} is spent, and the next request could cost "
            f"{money(worst)}. The same command with a higher cap goes on from here."
        )

    def _write(self, usd: float) -> None:
        write_json(self._file, {"usd_at_most": usd})
        self._sync()
        self._written = usd
