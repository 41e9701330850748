"""What is checked, and what a check finds."""

from dataclasses import dataclass, field
from enum import StrEnum


@dataclass(frozen=True, slots=True)
class Subject:
    model: str | None = None
    """Without one, the checks make random weights."""
    device: str | None = None


class Status(StrEnum):
    OK = "ok"
    SLOWER = "slower"
    """A run would give right answers, on a slower path than this machine should have."""
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Finding:
    status: Status
    lines: list[str]
    figures: dict[str, str | float] = field(default_factory=dict)
    """What the lines say, for programs."""


def judged(errors: dict[str, float], tolerance: float, what: str) -> Finding:
    """From the relative error of each case. NaN never passes."""
    if wrong := [f"{case}: error {error:.1e}" for case, error in errors.items() if not error <= tolerance]:
        return Finding(Status.FAILED, [f"{what}: more than the allowed {tolerance:.1e}", *wrong])
    worst = max(errors.values())
    line = f"{what}: error {worst:.1e}, allowed {tolerance:.1e}"
    return Finding(Status.OK, [line], {"error": worst, "tolerance": tolerance})
