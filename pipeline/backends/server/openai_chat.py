"""OpenAI's chat API: at OpenAI, and as vLLM, SGLang, llama.cpp and Ollama speak it."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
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
from prefixflow.pipeline.prompts.messages import Message, is_prefilled

_SETTINGS = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_OWN_SERVERS_SETTINGS = ("top_k", "min_p", "repetition_penalty")
_BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
_ENDINGS = {"length": "length", "content_filter": "refused"}


class OpenAIChat:
    """As OpenAI itself takes it."""

    path = "/chat/completions"

    def __init__(self, takes_breakpoints: bool = False) -> None:
        self._takes_breakpoints = takes_breakpoints

    def refusal(self, decoding: Decoding, messages: Sequence[Message]) -> str | None:
        if messages and is_prefilled(messages):
            return "cannot continue an assistant's turn"
        return _budget_refusal(decoding) or common_refusal(decoding, messages, _SETTINGS)

    def body(self, call: Call) -> tuple[Body, Collection[str]]:
        body, extras = _common(call)
        body["max_completion_tokens"] = call.max_tokens
        body |= {"reasoning_effort": "medium"} if call.decoding.thinking else {}
        if call.constrains and (schema := wanted_schema(call.decoding)):
            is_strict = bool(call.decoding.labels)  # Strict mode takes few of the schemas that people write.
            extras["response_format"] = _format(schema, strict=is_strict)
        extras |= {"prompt_cache_key": call.cache_key} if call.cache_key else {}
        extras |= {"prompt_cache_options": {"mode": "explicit"}} if self._takes_breakpoints else {}
        return extras | body, extras.keys() - body.keys()

    def reply(self, body: Any) -> Reply:
        choice, counts = body["choices"][0], body.get("usage") or {}
        if choice.get("finish_reason") in ("abort", "error"):
            raise ValueError("the server gave the answer up")
        message, usage, logprobs = choice["message"], None, None
        if isinstance(counts.get("prompt_tokens"), int) and isinstance(counts.get("completion_tokens"), int):
            read, written = (counts.get(f"{part}_tokens_details") or {} for part in ("prompt", "completion"))
            more = read.get("cached_tokens"), read.get("cache_write_tokens") or 0, written.get("reasoning_tokens") or 0
            usage = Usage(counts["prompt_tokens"], counts["completion_tokens"], *more)
        if tokens := (choice.get("logprobs") or {}).get("content"):
            logprobs = [list(map(_scored, [token, *(token.get("top_logprobs") or ())])) for token in tokens]
        calls = (json.dumps(each["function"]) for each in message.get("tool_calls") or ())
        return Reply(
            text=message.get("content") or message.get("refusal") or "\n".join(calls),
            ending="refused" if message.get("refusal") else _ENDINGS.get(choice.get("finish_reason"), "stop"),
            usage=usage,
            reasoning=message.get("reasoning") or message.get("reasoning_content"),
            logprobs=logprobs,
        )


class OwnServerChat(OpenAIChat):
    """Such a server constrains as it decodes, so any schema will do, and none stands in the prompt's way."""

    def __init__(self, template_options: Mapping[str, Any]) -> None:
        super().__init__()
        self._template_options = dict(template_options)

    def refusal(self, decoding: Decoding, messages: Sequence[Message]) -> str | None:
        return _budget_refusal(decoding) or common_refusal(decoding, messages, (*_SETTINGS, *_OWN_SERVERS_SETTINGS))

    def body(self, call: Call) -> tuple[Body, Collection[str]]:
        (body, extras), decoding = _common(call), call.decoding
        body["max_tokens"] = call.max_tokens
        if schema := {"type": "string", "enum": list(decoding.labels)} if decoding.labels else decoding.json_schema:
            extras |= {"response_format": _format(schema)} if call.constrains else {}
        switches = {"enable_thinking": bool(decoding.thinking), **self._template_options}
        (body if decoding.thinking or self._template_options else extras)["chat_template_kwargs"] = switches
        if is_prefilled(call.messages):
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        if call.tenant is not None:
            extras["cache_salt"] = hashlib.sha256(call.tenant.encode()).hexdigest()
        return extras | body, extras.keys() - body.keys()


def _budget_refusal(decoding: Decoding) -> str | None:
    return None if isinstance(decoding.thinking, bool) else "takes no budget for a thought: write 'thinking: true'"


def _common(call: Call) -> tuple[Body, Body]:
    """What the job asks for, and what is only our default."""
    decoding, extras = call.decoding, dict[str, Any](temperature=0)
    body = {name: value for name, value in decoding.given().items() if name not in ("max_tokens", "seed")}
    messages = [_message(message, cuts_in(index, call.breakpoints)) for index, message in enumerate(call.messages)]
    body |= {"model": call.model, "messages": messages} | ({"tools": call.tools} if call.tools else {})
    extras |= {"seed": call.seed % 2**31} if decoding.temperature else {}
    extras |= {"logprobs": True} if decoding.labels else {}
    body |= {} if decoding.logprobs is None else {"logprobs": True, "top_logprobs": decoding.logprobs}
    return body, extras


def _message(message: Message, cuts: Sequence[int]) -> Message:
    if calls := message.get("tool_calls"):
        spelled = [
            c | {"function": c["function"] | {"arguments": json.dumps(c["function"]["arguments"])}} for c in calls
        ]
        message = message | {"tool_calls": spelled}
    return message | {"content": as_blocks(message["content"], cuts, _BREAKPOINT)} if cuts else message


def _format(schema: Mapping[str, Any], **settings: Any) -> Body:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, **settings}}


def _scored(token: Mapping[str, Any]) -> tuple[bytes, float]:
    return bytes(token.get("bytes") or token["token"].encode()), float(token["logprob"])
