"""Anthropic's Message Batches."""

from collections.abc import Iterator
from typing import Any

from prefixflow.pipeline.prompts.messages import Message, Tool, canonical_tools, check_messages
from prefixflow.pipeline.tasks.batch_file.request import (
    BatchRequest,
    Body,
    Fields,
    JobSettings,
    as_tool,
    forced_call,
    invalid,
    objects,
    unsupported,
)

_SAMPLING = {name: name for name in ("max_tokens", "temperature", "top_p", "top_k")} | {"stop_sequences": "stop"}
_FIELDS = Fields(
    {*_SAMPLING, "messages", "system", "tools", "tool_choice", "thinking", "output_config", "output_format"},
    {"model", "metadata", "service_tier", "cache_control", "inference_geo", "speed", "user_profile_id", "workspace_id"},
    {"stream": False},
)
_OUTPUT = Fields(["format"], neutral={"effort": "high"})
_THOUGHTS = ("thinking", "redacted_thinking")
"""Those of earlier turns are left out of a prompt, as chat templates do."""


def read_message(params: Body, settings: JobSettings) -> BatchRequest:
    _FIELDS.check(params, "params")
    if not params.get("messages"):
        raise invalid("params has no messages")
    system = [{"role": "system", "content": params["system"]}] if params.get("system") else []
    turns = [turn for message in objects(params["messages"], "params.messages") for turn in _turns(message)]
    tools = list(map(_tool, objects(params.get("tools", []), "params.tools")))
    function, schema = forced_call(tools, _choice(params.get("tool_choice")), _schema(params), "params")
    sampling, thinking = {own: params.get(name) for name, own in _SAMPLING.items()}, _thinking(params)
    if type(thinking) is int:  # The limit is for the thought and the answer together.
        sampling["max_tokens"] = params["max_tokens"] - thinking
    # The reply says which sequence ended the answer.
    decoding = settings.decoding("params", sampling, schema, thinking=thinking, keeps_stop=bool(sampling["stop"]))
    return BatchRequest(
        dialect="anthropic",
        body=params,
        decoding=decoding,
        messages=check_messages(system, "params.system") + check_messages(turns, "params.messages"),
        tools=canonical_tools(tools),
        function=function,
    )


def _turns(message: Body) -> Iterator[Message]:
    """Each result of a tool is a turn of its own."""
    if not isinstance(content := message.get("content"), list):
        yield message
        return
    texts, calls, results = [], [], []
    for block in objects(content, "a content in params.messages"):
        if (kind := block.get("type")) == "tool_use":
            calls.append({"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")})
        elif kind == "tool_result":
            results.append({"tool_call_id": block.get("tool_use_id"), "content": block.get("content") or ""})
        elif kind not in _THOUGHTS:
            texts.append(block)
    yield from ({"role": "tool", **result} for result in results)
    if texts or calls or not results:
        yield {"role": message.get("role"), "content": texts, "tool_calls": calls}


def _tool(tool: Body) -> Tool:
    if tool.get("type") not in (None, "custom"):
        raise unsupported(f"params.tools: a tool of type {tool['type']!r} is not supported, only custom ones")
    return as_tool(tool.get("name"), tool.get("description"), tool.get("input_schema"))


def _choice(given: Any) -> Any:
    match given:
        case None | {"type": "auto"}:
            return "auto"
        case {"type": "none"}:
            return "none"
        case {"type": "any"}:
            return "required"
        case {"type": "tool", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
    raise invalid("params.tool_choice must have the type auto, any, none, or tool with a name")


def _schema(params: Body) -> Any:
    output = _OUTPUT.check(params.get("output_config", {}), "params.output_config")
    match output.get("format", params.get("output_format")):
        case None:
            return None
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema
    raise invalid("params.output_config.format must have the type json_schema and a schema")


def _thinking(params: Body) -> bool | int:
    match params.get("thinking"), params.get("max_tokens"):
        case None | {"type": "disabled"}, _:
            return False
        case {"type": "adaptive"}, _:
            return True
        case {"type": "enabled", "budget_tokens": int(budget)}, int(limit) if 0 < budget < limit:
            return budget
    raise invalid("params.thinking must have the type disabled, adaptive, or enabled with a budget below max_tokens")
