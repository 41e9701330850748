from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, computed_field, field_validator

from prefixflow.pipeline import JobError

PROMPT = "{{ text }}{% if false %}{{ schema }}{% endif %}"
ROWS = {"text": [f"Send {number}." for number in range(12)]}


class Order(BaseModel):
    item: Annotated[Literal["nail"], AfterValidator(lambda item: f"{item.upper()}!")]
    count: Literal[1, 2, 3, 4] = Field(validation_alias="n")

    @field_validator("count")
    @classmethod
    def in_pairs(cls, count):
        if count % 2:
            raise ValueError("sold in pairs only")
        return count

    @computed_field
    def pairs(self) -> int:
        return self.count // 2


def checked_by(validate):
    class Count(BaseModel):
        count: Annotated[int, Field(ge=1, le=1), AfterValidator(validate)]

    return Count


def test_validators_change_an_answer_or_fail_its_row_for_later_tasks_and_from_the_cache_too(make_job, run):
    tasks = {"order": {"prompt": PROMPT, "schema": Order, "max_tokens": 200, "temperature": 3.0}}
    tasks["note"] = {"prompt": "{{ order.item }} {{ text }}", "when": "order.item == 'NAIL!'"}
    first, again = (run(make_job(ROWS, tasks=tasks), cache="all") for _ in range(2))
    assert again.summary["forward_tokens"] == 0
    for result in (first, again):
        good, bad = (result.results.filter(status=status) for status in ("ok", "error"))
        assert len(good) and len(bad) == result.summary["failed_rows"] > 0
        assert all(order in [{"item": "NAIL!", "count": 2 * n, "pairs": n} for n in (1, 2)] for order in good["order"])
        assert good["note"].null_count() == 0 and bad["note"].count() == bad["order"].count() == 0
        assert set(bad["error_code"]) == {"invalid_answer"}
        assert all(error.endswith("n: sold in pairs only") for error in bad["error"])


def test_a_validator_that_breaks_or_gives_what_the_column_cannot_hold_fails_its_row(make_job, run):
    faults = {"raises": lambda count: {}[count], "spelled": str, "huge": lambda count: 2**70}
    tasks = {name: {"prompt": PROMPT, "schema": checked_by(fault)} for name, fault in faults.items()}
    ledger = run(make_job({"text": ["a"]}, tasks=tasks, max_tokens=200)).ledger
    assert ledger["error_code"].to_list() == ["invalid_answer"] * 3


def test_a_run_under_other_validators_is_another_run(make_job, run, tmp_path):
    def counts(validate):
        tasks = {"found": {"prompt": PROMPT, "schema": checked_by(validate)}}
        return run(make_job({"text": ["a"]}, tasks=tasks, max_tokens=200), tmp_path / "out").results["found"].to_list()

    for _ in range(2):
        assert counts(lambda count: count + 1) == [{"count": 2}]
    with pytest.raises(JobError, match="tasks"):
        counts(lambda count: count + 2)
