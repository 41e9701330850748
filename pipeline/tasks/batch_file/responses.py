"""OpenAI's `/v1/responses`."""

from typing import Any

from prefixflow.pipeline.prompts.messages import Message, Tool, canonical_tools, check_messages
from prefixflow.pipeline.tasks.batch_file.completions import WITHOUT_EFFECT
from prefixflow.pipeline.tasks.batch_file.request import (
    MOST_TOP_LOGPROBS,
    BatchRequest,
    Body,
    Fields,
    JobSettings,
    as_tool,
    count,
    forced_call,
    invalid,
    objects,
    unsupported,
)

_SAMPLING = {"max_output_tokens": "max_tokens", "temperature": "temperature", "top_p": "top_p"}
_FIELDS = Fields(
    {*_SAMPLING, "input", "instructions", "text", "reasoning", "tools", "tool_choice", "include", "top_logprobs"},
    {*WITHOUT_EFFECT, "max_tool_calls"},
    {"stream": False, "background": False, "truncation": "disabled"},
)
_TEXT = Fields(["format"], neutral={"verbosity": "medium"})
_REASONING = Fields((), neutral={"effort": "none"})


def read_response(body: Body, settings: JobSettings) -> BatchRequest:
    _FIELDS.check(body, "body")
    _REASONING.check(body.get("reasoning", {}), "body.reasoning")
    tools, choice = list(map(_tool, objects(body.get("tools", []), "body.tools"))), body.get("tool_choice", "auto")
    if isinstance(choice, dict):
        choice = {"type": choice.get("type"), "function": choice}
    function, schema = forced_call(tools, choice, _schema(_TEXT.check(body.get("text", {}), "body.text")), "body")
    if not isinstance(included := body.get("include", []), list):
        raise invalid("body.include must be a list")
    top = count(body, "top_logprobs", 0, MOST_TOP_LOGPROBS)
    logprobs = top if top or "message.output_text.logprobs" in included else None
    sampling = {own: body.get(name) for name, own in _SAMPLING.items()}
    return BatchRequest(
        dialect="responses",
        body=body,
        decoding=settings.decoding("body", sampling, schema, logprobs=logprobs),
        messages=_messages(body),
        tools=canonical_tools(tools),
        function=function,
    )


def _messages(body: Body) -> list[Message]:
    if not (given := body.get("input")):
        raise invalid("body has no input")
    turns: list[Message] = []
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else objects(given, "body.input"):
        match item.get("type", "message"):
            case "message":
                turns.append({"role": item.get("role"), "content": _content(item.get("content"))})
            case "function_call":
                if not turns or turns[-1]["role"] != "assistant":
                    turns.append({"role": "assistant"})
                turns[-1].setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": item})
            case "function_call_output":
                output = _content(item.get("output"))
                turns.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
            case other:
                raise unsupported(f"body.input: an item of type {other!r} is not supported")
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    return check_messages(system, "body.instructions") + check_messages(turns, "body.input")


def _content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    parts = objects(content, "a content in body.input")
    return [part | {"type": "text"} if part.get("type") in ("input_text", "output_text") else part for part in parts]


def _tool(tool: Body) -> Tool:
    if tool.get("type") != "function":
        raise unsupported(f"body.tools: a tool of type {tool.get('type')!r} is not supported, only functions")
    return as_tool(tool.get("name"), tool.get("description"), tool.get("parameters"))


def _schema(text: Body) -> Any:
    match text.get("format"):
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema
    raise invalid("body.text.format must have the type text, json_object, or json_schema with a schema")
