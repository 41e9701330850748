import json
import re

import pyarrow as pa
import pytest

from prefixflow.pipeline import plan_job
from tests.pipeline.oracle import chat_ids, turns

HELLO = {"role": "user", "content": "Hello."}


def calling(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "robot", "content": "a"}, "unknown role 'robot'"),
        ({"role": ["user"], "content": "a"}, "unknown role"),
        ({"content": "a"}, "no role"),
        ({"role": "user"}, "no content"),
        ({"role": "user", "content": None}, "no content"),
        ({"role": "user", "content": 3}, "a number"),
        ("a", "must be an object"),
        (None, "must be an object"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "'image_url'.*only text"),
        (calling("{"), "not valid JSON"),
    ],
)
def test_bad_message_fails_its_row_with_its_index(make_job, message, cause):
    plan = plan_job(make_job({"messages": [json.dumps([HELLO]), json.dumps([HELLO, message])]}))
    assert (plan.requests, plan.failed_rows, plan.errors[0]["code"]) == (1, 1, "invalid_messages")
    assert re.search(f"row 1: message 1 .*{cause}", plan.errors[0]["example"])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": "[]"},
        {"messages": "{}"},
        {"messages": "[{"},
        {"messages": json.dumps([HELLO]), "prompt": "Both."},
        {"messages": json.dumps([HELLO, calling('{"city": "\\ud83d"}')])},
        {"prompt": "a", "tools": "[1]"},
    ],
)
def test_unusable_conversation_fails_its_row(make_job, row):
    plan = plan_job(make_job([row, {"prompt": "Fine."}]))
    assert (plan.requests, plan.failed_rows) == (1, 1)
    assert "row 0" in plan.errors[0]["example"]


def test_text_parts_are_joined(make_job, show, tokenizer):
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    assert show(make_job([{"messages": turns(("user", parts))}]))["token_ids"] == chat_ids(tokenizer, "One.\nTwo.")


@pytest.mark.parametrize("stored", [list, json.dumps])
def test_tool_turns_reach_the_template(make_job, show, tokenizer, stored):
    result = {"role": "tool", "content": "Rain.", "tool_call_id": "c1"}
    job = make_job(pa.table({"messages": [stored([HELLO, calling('{"city": "Lisbon"}'), result])]}))
    assert show(job)["token_ids"] == chat_ids(tokenizer, [HELLO, calling({"city": "Lisbon"}), result])
