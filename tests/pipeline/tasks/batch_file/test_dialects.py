"""Each dialect gives the answer of the chat that says the same, in a reply that its provider's package parses."""

import json
import re

import pytest
from anthropic.types.messages import MessageBatchIndividualResponse
from openai.types.responses import Response

from tests.pipeline.tasks.batch_file.test_batch_files import SCHEMA, SYSTEM, chat, errors_of, lines, parsed

QUESTION = {"role": "user", "content": "Who are the parties?"}
CALLED = [
    QUESTION,
    {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}]},
    {"role": "tool", "tool_call_id": "c", "content": "Rain."},
]


@pytest.fixture
def answer(tmp_path, run, tiny_model):
    """Runs pairs of a url and a body, or Anthropic's params."""

    def answer(*requests):
        own = [{"params": each} if isinstance(each, dict) else {"url": each[0], "body": each[1]} for each in requests]
        path = tmp_path / "batch.jsonl"
        path.write_text("\n".join(json.dumps({"custom_id": str(n), **line}) for n, line in enumerate(own)))
        return run(path, model=tiny_model)

    return answer


def texts(result):
    return [reply.choices[0].message.content for reply in parsed(result)]


def test_vllms_constraints_hold(answer):
    constraints = [
        ({"guided_choice": ["sí", 'a "b"']}, 'sí|a "b"'),
        ({"structured_outputs": {"choice": ["yes", "no"]}, "temperature": 1, "logprobs": True}, "yes|no"),
        ({"guided_regex": "[0-9]{3}-[a-c]"}, "[0-9]{3}-[a-c]"),
        ({"structured_outputs": {"grammar": 'root ::= "a" [xy] "!"'}}, "a[xy]!"),
        ({"guided_json": json.dumps(SCHEMA)}, r'\{"city": "\w+", "open": \w+\}'),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, "true|false"),
    ]
    result = answer(*(chat(max_tokens=60, **body) for body, _ in constraints))
    assert not errors_of(result)
    for text, (_, pattern) in zip(texts(result), constraints, strict=True):
        assert re.fullmatch(pattern, text)


def test_vllms_endings_hold(answer, tokenizer):
    [text] = texts(answer(chat()))
    most = list(range(len(tokenizer) - 5))
    result = answer(
        chat(chat_template_kwargs={"enable_thinking": False}),
        chat(min_tokens=2),
        chat(stop=text[1:3], include_stop_str_in_output=True),
        chat(stop_token_ids=list(range(len(tokenizer)))),
        chat(stop_token_ids=most, min_tokens=4, logprobs=True),
    )
    assert texts(result)[:4] == [text, text, text[: text.find(text[1:3]) + 2], ""]
    assert len(parsed(result)[4].choices[0].logprobs.content) >= 4


def test_what_cannot_be_honored_is_named(answer):
    bad = {
        "guided_regex": chat(guided_regex="("),
        "guided_choice": chat(guided_choice=["a"], guided_regex="a"),
        "structured_outputs.structural_tag": chat(structured_outputs={"structural_tag": "a"}),
        "chat_template_kwargs.tone": chat(chat_template_kwargs={"tone": "dry"}),
        "marks no thought": chat(chat_template_kwargs={"enable_thinking": True}),
        "min_tokens": chat(min_tokens=7),
        "previous_response_id": ("/v1/responses", {"input": "a", "previous_response_id": "r"}),
        "web_search": ("/v1/responses", {"input": "a", "tools": [{"type": "web_search"}]}),
        "input_image": ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}),
    }
    for cause, error in zip(bad, errors_of(answer(chat(), *bad.values())), strict=True):
        assert cause in error["message"]


def test_responses(answer):
    def line(input=QUESTION["content"], **body):
        return "/v1/responses", {"input": input, "instructions": SYSTEM["content"], "max_output_tokens": 6, **body}

    called = [
        {"role": "user", "content": [{"type": "input_text", "text": QUESTION["content"]}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'},
        {"type": "function_call_output", "call_id": "c", "output": "Rain."},
    ]
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA}]
    result = answer(
        line(top_logprobs=2),
        line(called),
        line(text={"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}, max_output_tokens=60),
        line(tools=tools, tool_choice={"type": "function", "name": "f"}, max_output_tokens=60),
        chat(),
        chat(messages=[SYSTEM, *CALLED]),
    )
    plain, later, shaped, call = (Response.model_validate(each["response"]["body"]) for each in lines(result)[:4])
    chats = result.results[4:].select("output", "prompt_tokens").rows()
    assert [(each.output_text, each.usage.input_tokens) for each in (plain, later)] == chats
    assert (plain.incomplete_details.reason, shaped.status) == ("max_output_tokens", "completed")
    assert len(plain.output[0].content[0].logprobs[0].top_logprobs) == 2
    assert json.loads(shaped.output_text).keys() == json.loads(call.output[0].arguments).keys() == {"city", "open"}


def test_anthropics_format(answer):
    def line(**params):
        system = [{"type": "text", "text": SYSTEM["content"], "cache_control": {"type": "ephemeral"}}]
        return {"model": "claude", "max_tokens": 6, "system": system, "messages": [QUESTION], **params}

    chats = answer(chat(), chat(messages=[SYSTEM, *CALLED])).results.select("output", "prompt_tokens").rows()
    called = [
        QUESTION,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Rain."}]},
    ]
    text = chats[0][0]
    result = answer(
        line(),
        line(messages=called),
        line(stop_sequences=["never said", stop := text[2:4]]),
        line(output_config={"format": {"type": "json_schema", "schema": SCHEMA}}, max_tokens=60),
        line(tools=[{"name": "f", "input_schema": SCHEMA}], tool_choice={"type": "any"}, max_tokens=60),
        line(container="c"),
    )
    *replies, failed = map(MessageBatchIndividualResponse.model_validate, lines(result) + lines(result, "errors.jsonl"))
    plain, later, stopped, shaped, call = messages = [reply.result.message for reply in replies]
    assert [
        (each.content[0].text, each.usage.input_tokens + each.usage.cache_read_input_tokens) for each in (plain, later)
    ] == chats
    assert [each.stop_reason for each in messages[1:]] == ["max_tokens", "stop_sequence", "end_turn", "tool_use"]
    assert (stopped.content[0].text, stopped.stop_sequence) == (text.partition(stop)[0], stop)
    assert json.loads(shaped.content[0].text).keys() == call.content[0].input.keys() == {"city", "open"}
    error = failed.result.error.error
    assert error.type == "invalid_request_error" and "params.container" in error.message
