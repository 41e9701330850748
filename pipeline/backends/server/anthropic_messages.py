"""Anthropic's Messages API."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.backends.server.dialect import (
    Body,
    Call,
    Reply,
    Usage,
    as_blocks,
    common_refusal,
    cuts_in,
    wanted_schema,
)
from prefixflow.pipeline.prompts.messages import Message, Tool

_SETTINGS = ("temperature", "top_p", "top_k")
_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
_LEAST_THOUGHT = 1024
_ENDINGS = {"max_tokens": "length", "model_context_window_exceeded": "length", "refusal": "refused"}


class AnthropicMessages:
    path = "/v1/messages"

    def refusal(self, decoding: Decoding, messages: Sequence[Message]) -> str | None:
        if decoding.logprobs is not None:
            return "gives no log-probabilities"
        if decoding.thinking not in (False, True) and decoding.thinking < _LEAST_THOUGHT:
            return f"takes no budget for a thought below {_LEAST_THOUGHT:,} tokens"
        if decoding.confidence:
            return "gives no probabilities, so 'escalate' cannot start from it"
        return common_refusal(decoding, messages, _SETTINGS)

    def body(self, call: Call) -> tuple[Body, Collection[str]]:
        decoding, extras = call.decoding, dict[str, Any]()
        turns = [_turn(message, cuts_in(index, call.breakpoints)) for index, message in enumerate(call.messages)]
        body = {name: value for name, value in decoding.given().items() if name in _SETTINGS}
        body |= {"model": call.model, "max_tokens": call.max_tokens}
        body["messages"] = [turn for turn in turns if turn["role"] != "system"]
        system = [block for turn in turns if turn["role"] == "system" for block in turn["content"]]
        given = {"system": system, "stop_sequences": decoding.stop, "tools": list(map(_tool, call.tools))}
        body |= {name: value for name, value in given.items() if value}
        if decoding.thinking:
            body["thinking"] = {"type": "enabled", "budget_tokens": call.thought_tokens}
        else:
            extras["temperature"] = 0
        if call.constrains and (schema := wanted_schema(decoding)):
            extras["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        return extras | body, extras.keys() - body.keys()

    def reply(self, body: Any) -> Reply:
        blocks, counts, usage = body["content"], body.get("usage") or {}, None
        if isinstance(counts.get("input_tokens"), int) and isinstance(counts.get("output_tokens"), int):
            read, written = counts.get("cache_read_input_tokens"), counts.get("cache_creation_input_tokens") or 0
            usage = Usage(counts["input_tokens"] + (read or 0) + written, counts["output_tokens"], read, written)
        calls = [json.dumps({"name": b["name"], "arguments": b["input"]}) for b in blocks if b["type"] == "tool_use"]
        return Reply(
            text="".join(block["text"] for block in blocks if block["type"] == "text") or "\n".join(calls),
            ending=_ENDINGS.get(body.get("stop_reason"), "stop"),
            usage=usage,
            reasoning="".join(block["thinking"] for block in blocks if block["type"] == "thinking") or None,
        )


def _turn(message: Message, cuts: Sequence[int]) -> Body:
    blocks = as_blocks(message["content"], cuts, _BREAKPOINT)
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": message["content"]}
        return {"role": "user", "content": [result | (_BREAKPOINT if cuts else {})]}
    for call in message.get("tool_calls", ()):
        function = call["function"]
        blocks.append(
            {"type": "tool_use", "id": call.get("id"), "name": function["name"], "input": function["arguments"]}
        )
    return {"role": message["role"], "content": blocks}


def _tool(tool: Tool) -> Body:
    function = tool.get("function", tool)
    named = {key: function[key] for key in ("name", "description") if key in function}
    return named | {"input_schema": function.get("parameters") or function.get("input_schema") or {"type": "object"}}
