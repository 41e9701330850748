import json
import re

import pytest

from prefixflow.pipeline import plan_job
from tests.pipeline.tasks.fitting.texts import assert_covers, chat, report, spans_of

QUESTION = {"role": "user", "content": "Why?"}


@pytest.fixture(params=["request table", "tasks"])
def job_for(request, make_job):
    """A conversation and then a question, in either kind of job."""

    def make(messages, **keys):
        if request.param == "tasks":
            return make_job({"turns": [json.dumps(messages)]}, messages="turns", tasks={"output": "Why?"}, **keys)
        return make_job({"messages": [json.dumps([*messages, QUESTION])]}, **keys)

    return make


def test_a_long_conversation_is_an_error_unless_the_job_says_otherwise(job_for):
    assert "long_conversations" in plan_job(job_for(chat(20))).errors[0]["example"]


def test_recent_keeps_the_system_turn_and_as_many_whole_turns_as_fit(job_for, show):
    messages = chat(12)
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    two, three = (show(job_for([messages[0], *messages[start:]]))["token_ids"] for start in (starts[-2], starts[-3]))
    for window, expected in ((len(three) + 4, three), (len(three) + 3, two), (len(two) + 4, two)):
        assert show(job_for(messages, long_conversations="recent", max_context=window))["token_ids"] == expected


def test_summarize_puts_the_older_turns_summary_after_the_system_text(job_for, run, model):
    model.write = lambda request: f"S-{request.stage}"
    result = run(job_for(chat(24), long_conversations="summarize"))

    *notes, answer = model.asked
    assert re.match(r"<\|im_start\|>system\nBe kind\.\n\n[^<]*S-reduce<\|im_end\|>\n<\|im_start\|>user", answer.text)
    summarized = "".join(note.text for note in notes)
    for number in range(24):
        marks = [f"{letter}{number}{letter}" for letter in ("QCRA" if number % 2 else "QA")]
        assert {(mark in summarized, mark in answer.text) for mark in marks} in ({(True, False)}, {(False, True)})
    assert "Q23Q" in answer.text
    spans = spans_of(result.ledger)
    assert_covers(spans, range(spans_of(result.ledger, "reduce")[-1][1]))
    assert result.results["truncated_tokens"][0] > 500


@pytest.mark.parametrize("policy", ["recent", "summarize"])
def test_a_conversation_that_fits_is_left_alone(job_for, show, policy):
    whole = show(job_for(chat(3)))
    assert show(job_for(chat(3), long_conversations=policy, max_context=len(whole["token_ids"]) + 4)) == whole


@pytest.mark.parametrize("last", ["user", "assistant"])
@pytest.mark.parametrize("policy", ["recent", "summarize"])
def test_a_request_s_newest_turn_is_never_dropped(make_job, policy, last):
    messages = [*chat(0), {"role": last, "content": "~" * 600}]
    plan = plan_job(make_job({"messages": [json.dumps(messages)]}, long_conversations=policy))
    assert (plan.requests, plan.errors[0]["code"]) == (0, "too_long")


@pytest.mark.parametrize("turns", range(3, 8))
def test_turns_give_way_to_a_short_document(make_job, show, turns):
    rows = {"text": [report(7)], "turns": [json.dumps(chat(turns))]}
    keys = {"document": "text", "messages": "turns", "long_documents": "truncate", "long_conversations": "recent"}
    assert report(7) in show(make_job(rows, tasks={"a": "Why?"}, **keys))["text"]


@pytest.mark.parametrize("policy", ["recent", "summarize"])
def test_a_long_document_is_mapped_beside_a_long_conversation(make_job, run, model, policy):
    rows = {"text": [report(30)], "turns": [json.dumps(chat(14))]}
    keys = {"document": "text", "messages": "turns", "long_documents": "map_reduce", "long_conversations": policy}
    job = make_job(rows, tasks={"a": "Why?"}, **keys)
    model.write = lambda request: "N"
    assert run(job).ok
    assert ("Q13Q" in model.asked[-1].text, "Q0Q" in model.asked[-1].text) == (True, False)
    assert policy in {rows["action"] for rows in plan_job(job).overflow}
