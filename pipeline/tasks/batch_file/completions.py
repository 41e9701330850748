"""OpenAI's `/v1/chat/completions` and `/v1/completions`."""

from typing import Any

from prefixflow.pipeline.job.sampling import SamplingSettings
from prefixflow.pipeline.prompts.messages import canonical_tools, check_messages
from prefixflow.pipeline.tasks.batch_file import vllm
from prefixflow.pipeline.tasks.batch_file.request import (
    MOST_TOP_LOGPROBS,
    BatchRequest,
    Body,
    Fields,
    JobSettings,
    count,
    forced_call,
    invalid,
    unsupported,
)

_SETTINGS = {*SamplingSettings.model_fields, "max_completion_tokens", "n", "logprobs", "response_format"}
_CHAT_ONLY = {"messages", "top_logprobs", "tools", "tool_choice"}
BODY_FIELDS = {*_SETTINGS, *_CHAT_ONLY, "prompt"}
WITHOUT_EFFECT = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_options"),
}
_NEUTRAL = {
    **{"logit_bias": {}, "stream": False, "echo": False, "best_of": 1, "suffix": "", "modalities": ["text"]},
    **{"reasoning_effort": "none", "verbosity": "medium", **vllm.NEUTRAL},
}
_CHAT = Fields({*_SETTINGS, *_CHAT_ONLY, *vllm.CHAT_FIELDS}, WITHOUT_EFFECT | vllm.WITHOUT_EFFECT, _NEUTRAL)
_TEXT = Fields({*_SETTINGS, "prompt", *vllm.FIELDS}, _CHAT.without_effect, _NEUTRAL)
_MOST_CHOICES = 128
_TEXT_TOKENS = 16
"""The service's default for a text completion."""


def read_chat(body: Body, settings: JobSettings) -> BatchRequest:
    _CHAT.check(body, "body")
    if not body.get("messages"):
        raise invalid("body has no messages")
    messages, tools = check_messages(body["messages"], "body.messages"), canonical_tools(body.get("tools", []))
    vllm.check_continuation(body, messages)
    schema, others = vllm.decoding_fields(body, _schema(body))
    # The canonical tools have their keys sorted, but arguments are written in the order that the line gives.
    choice, constraint = body.get("tool_choice", "auto"), others.get("grammar", schema)
    if (call := forced_call(body.get("tools", []), choice, constraint, "body"))[0]:
        schema = call[1]
    top = count(body, "top_logprobs", 0, MOST_TOP_LOGPROBS)
    if not isinstance(has_logprobs := body.get("logprobs", False), bool) or (top and not has_logprobs):
        raise invalid("body.logprobs must be true or false, and true if top_logprobs is given")
    others |= {"logprobs": top if has_logprobs else None, "thinking": vllm.thinks(body, settings.template_options)}
    return BatchRequest(
        dialect="chat",
        body=body,
        decoding=settings.decoding("body", _sampling(body), schema, **others),
        choices=count(body, "n", 1, _MOST_CHOICES),
        messages=messages,
        tools=tools,
        function=call[0],
    )


def read_text(body: Body, settings: JobSettings) -> BatchRequest:
    _TEXT.check(body, "body")
    schema, others = vllm.decoding_fields(body, _schema(body))
    logprobs = count(body, "logprobs", 0, MOST_TOP_LOGPROBS) if "logprobs" in body else None
    sampling = {"max_tokens": settings.defaults.get("max_tokens", _TEXT_TOKENS)} | _sampling(body)
    return BatchRequest(
        dialect="text",
        body=body,
        decoding=settings.decoding("body", sampling, schema, logprobs=logprobs, **others),
        choices=count(body, "n", 1, _MOST_CHOICES),
        prompts=_prompts(body.get("prompt")),
    )


def _sampling(body: Body) -> Body:
    given = {name: value for name, value in body.items() if name in SamplingSettings.model_fields}
    if (limit := body.get("max_completion_tokens")) is not None and given.setdefault("max_tokens", limit) != limit:
        raise invalid("body.max_tokens and body.max_completion_tokens differ; give one of them")
    return given


def _schema(body: Body) -> Any:
    match body.get("response_format"):
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise invalid("body.response_format must have the type text, json_object, or json_schema with json_schema.schema")


def _prompts(prompt: Any) -> list[str]:
    prompts = prompt if isinstance(prompt, list) else [prompt]
    if prompt is None or not prompts:
        raise invalid("body has no prompt")
    if not all(isinstance(each, str) for each in prompts):
        raise unsupported("body.prompt must be text or a list of texts; token ids are not supported")
    return prompts
