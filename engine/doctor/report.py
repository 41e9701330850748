"""Runs the checks, and prints what they find."""

import json
import time
from collections.abc import Iterator
from typing import Any

from prefixflow.engine.doctor.checks import CHECKS, MACHINE, run_check
from prefixflow.engine.doctor.findings import Finding, Status, Subject
from prefixflow.engine.doctor.privacy import for_the_public

_LINE = "{:<20}{:<9}{}"


def print_report(subject: Subject, as_json: bool) -> bool:
    """Whether no check failed. As text, each check is printed as it ends."""
    entries = []
    for entry in _entries(subject):
        entries.append(entry)
        if not as_json:
            status = entry["status"].upper() if entry["status"] in (Status.FAILED, Status.SLOWER) else entry["status"]
            first, *rest = entry["lines"]
            lines = [_LINE.format(entry["name"], status, first), *(_LINE.format("", "", line) for line in rest)]
            print("\n".join(lines), flush=True)
    failed, slower = ([e["name"] for e in entries if e["status"] == bad] for bad in (Status.FAILED, Status.SLOWER))
    if as_json:
        print(json.dumps({"passed": not failed, "checks": entries}, indent=2))
    else:
        verdict = f"Failed: {', '.join(failed)}." if failed else "No check failed."
        slow = f" On a slower path: {', '.join(slower)}." if slower else ""
        print(f"\n{verdict}{slow} It took {sum(entry['seconds'] for entry in entries):,.0f} seconds.")
    return not failed


def _entries(subject: Subject) -> Iterator[dict[str, Any]]:
    def public(value: str | float) -> str | float:
        return for_the_public(value, subject.model) if isinstance(value, str) else value

    machine: dict[str, str | float] = {}
    for check in CHECKS:
        start = time.monotonic()
        if machine and "device" not in machine:
            finding = Finding(Status.SKIPPED, ["there is no such device"])
        elif check.needs_card and not str(machine.get("device", "cuda")).startswith("cuda"):
            finding = Finding(Status.SKIPPED, ["needs a CUDA device"])
        else:
            finding = run_check(check, subject)
        if check is MACHINE:
            machine = finding.figures
        yield {
            "name": check.name,
            "status": finding.status,
            "seconds": round(time.monotonic() - start, 1),
            "lines": [public(line) for line in finding.lines],
            "figures": {name: public(value) for name, value in finding.figures.items()},
        }
