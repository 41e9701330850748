"""Checks a conversation, and puts it in the one form that chat templates take."""

import json
from collections.abc import Sequence
from typing import Any

from prefixflow.pipeline import limits
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.tables.rows import describe
from prefixflow.pipeline.templates.template import to_json

Message = dict[str, Any]
Tool = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_SPEAKERS = {
    **{"human": "user", "observation": "tool", "function_response": "tool"},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
}
"""ShareGPT's names for the roles."""


def check_messages(messages: Any, column: str) -> list[Message]:
    if messages is None:
        raise RowError("null_value", f"column '{column}' is null")
    if not isinstance(messages, list):
        raise RowError("invalid_messages", f"column '{column}' must be a list of messages, not {describe(messages)}")
    if len(messages) > limits.MESSAGES:
        size = f"{len(messages):,} messages, but the limit is {limits.MESSAGES:,}"
        raise RowError("invalid_messages", f"column '{column}' has {size}; keep the newest")
    checked = []
    for index, message in enumerate(messages):
        try:
            checked.append(_check_message(message))
        except ValueError as error:
            raise RowError("invalid_messages", f"message {index} of column '{column}' {error}") from None
    return checked


def canonical_tools(tools: Any) -> list[Tool]:
    """Tools with their keys in one fixed order, so that the same tools always give the same tokens."""
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError("invalid_tools", "tools must be a list of objects")
    ordered: list[Tool] = json.loads(json.dumps(tools, sort_keys=True, default=str))
    return ordered


def calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = "\n".join(to_json(call["function"]) for call in message["tool_calls"])
    return {"role": message["role"], "content": f"{message['content']}\n\n{calls}" if message["content"] else calls}


def is_prefilled(messages: Sequence[Message]) -> bool:
    """Whether the last turn is the beginning of the answer."""
    return messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]


def without_nulls(value: Any) -> Any:
    """Undo what Parquet does to objects: it gives each one all the keys of the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _check_message(message: Any) -> Message:
    if not isinstance(message, dict):
        raise ValueError(f"must be an object with role and content, not {describe(message)}")
    if len(message) == 2 and message.get("role") in ("user", "assistant") and isinstance(message.get("content"), str):
        return {"role": message["role"], "content": message["content"]}
    message = without_nulls(message)
    if "role" not in message and isinstance(message.get("from"), str):
        message = _from_sharegpt(message)
    if "role" not in message:
        raise ValueError("has no role")
    if not isinstance(role := message["role"], str) or role not in _ROLES:
        raise ValueError(f"has the unknown role {role!r}; the roles are {', '.join(_ROLES)}")
    if calls := message.pop("tool_calls", None):
        if role != "assistant" or not isinstance(calls, list):
            raise ValueError("has tool_calls, which must be a list in an assistant message")
        message = {"content": "", **message, "tool_calls": [_check_call(call) for call in calls]}
    if "content" not in message:
        raise ValueError("has no content")
    return {"role": _ROLES[message.pop("role")], "content": _text(message.pop("content")), **message}


def _from_sharegpt(turn: Message) -> Message:
    """Its other keys, such as `weight` and `markdown`, are for training or display."""
    speaker = turn["from"].lower()
    if speaker != "function_call":
        return {"role": _SPEAKERS.get(speaker, speaker)} | ({"content": turn["value"]} if "value" in turn else {})
    try:
        calls = json.loads(turn["value"])
    except (LookupError, TypeError, ValueError, RecursionError):
        raise ValueError("is a function_call whose value is not valid JSON") from None
    return {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"has content that is {describe(content)}, not text")
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            kind = f"of type {part.get('type')!r}" if isinstance(part, dict) else f"that is {describe(part)}"
            raise ValueError(f"has a content part {kind} without text; only text parts are supported")
    return "\n".join(part["text"] for part in content)


def _check_call(call: Any) -> dict[str, Any]:
    """The OpenAI format has a call's arguments as JSON text; chat templates take an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("has a tool call without a function name")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise ValueError("has a tool call whose arguments are not valid JSON") from None
    if limits.is_too_deep(arguments):
        raise ValueError(f"has a tool call whose arguments nest deeper than the limit of {limits.DEPTH} levels")
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
