"""One line of a batch file. Each field of its body is honored, or cannot change the answer, or is refused by name."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic import ValidationError

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.answers.grammar import check_schema
from prefixflow.pipeline.errors import RowError, suggestion
from prefixflow.pipeline.job.sampling import SamplingSettings
from prefixflow.pipeline.prompts.messages import Message, Tool, canonical_tools, check_messages, is_prefilled
from prefixflow.pipeline.tables.rows import Row, describe
from prefixflow.pipeline.validation import explain

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"

_SETTINGS = {*SamplingSettings.model_fields, "max_completion_tokens", "n", "logprobs", "response_format"}
_HONORED = {CHAT: {*_SETTINGS, "messages", "top_logprobs", "tools", "tool_choice"}, TEXT: {*_SETTINGS, "prompt"}}
BODY_FIELDS = _HONORED[CHAT] | _HONORED[TEXT]
_CONTINUES = {"continue_final_message": True, "add_generation_prompt": False}
"""vLLM's switches, with the value that asks to continue the last turn."""
_WITHOUT_EFFECT = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_options"),
}
_NEUTRAL = {
    **{"logit_bias": {}, "stream": False, "echo": False, "best_of": 1, "suffix": "", "modalities": ["text"]},
    **{"use_beam_search": False, "ignore_eos": False, "min_tokens": 0, "stop_token_ids": [], "length_penalty": 1},
    **{"skip_special_tokens": True, "include_stop_str_in_output": False},
}
"""Fields that are not supported, with the value that asks for nothing."""
_MOST_CHOICES, _MOST_TOP_LOGPROBS = 128, 20
_TEXT_TOKENS = 16
"""The service's default for a text completion."""


@dataclass(frozen=True, kw_only=True)
class BatchRequest:
    decoding: Decoding
    choices: int
    messages: Sequence[Message] = ()
    tools: Sequence[Tool] = ()
    function: str | None = None
    """The tool whose arguments the answer is."""
    stop_reason: str = "stop"
    """The `finish_reason` of an answer that ends by itself."""
    prompts: Sequence[str] = ()
    """For a text completion."""


def body_of(row: Row) -> dict[str, Any]:
    """Without its null fields, which mean their defaults. Raises `RowError`."""
    row.check()
    if not isinstance(body := row.nested("body"), dict):
        raise _invalid(f"body must be an object, not {describe(body)}")
    return {name: value for name, value in body.items() if value is not None}


def read_request(row: Row, defaults: dict[str, Any], overrides: dict[str, Any]) -> BatchRequest:
    """`defaults` and `overrides` are sampling settings. Raises `RowError`."""
    body = body_of(row)
    url = _endpoint(row, body)
    if outside := [name for name, value in row.cells.items() if name in BODY_FIELDS and value is not None]:
        raise _invalid(f"{', '.join(outside)}: must be inside body")
    _check_fields(body, url)
    tools = canonical_tools(body.get("tools", []))
    # The canonical tools have their keys sorted, but arguments are written in the order that the line gives.
    function = _forced_function(body.get("tools", []), body.get("tool_choice", "auto"))
    schema = _schema(body.get("response_format", {"type": "text"}))
    if function:
        if schema is not None:
            raise _invalid("give a forced tool_choice or a JSON response_format, not both")
        schema = _arguments_schema(function)
    settings = ({"max_tokens": _TEXT_TOKENS} if url == TEXT else {}) | defaults | _sampling(body) | overrides
    decoding = _decoding(json.dumps([settings, schema, _top_logprobs(body, url)], default=str))
    if isinstance(decoding, RowError):
        raise RowError(decoding.code, str(decoding))
    choices = _count(body, "n", 1, _MOST_CHOICES)
    if url == TEXT:
        return BatchRequest(decoding=decoding, choices=choices, prompts=_prompts(body.get("prompt")))
    if not body.get("messages"):
        raise _invalid("body has no messages")
    messages, name = check_messages(body["messages"], "body.messages"), function["name"] if function else None
    for switch, continues in _CONTINUES.items():
        if switch in body and (body[switch] == continues) != is_prefilled(messages):
            raise _unsupported(f"body.{switch}: a last assistant turn is always continued, and no other turn is")
    reason = "tool_calls" if body.get("tool_choice") == "required" else "stop"
    return BatchRequest(
        decoding=decoding, choices=choices, messages=messages, tools=tools, function=name, stop_reason=reason
    )


def _invalid(message: str) -> RowError:
    return RowError("invalid_request", message)


def _unsupported(message: str) -> RowError:
    return RowError("unsupported_parameter", message)


def _endpoint(row: Row, body: dict[str, Any]) -> str:
    if row["custom_id"] is None:
        raise _invalid("the line has no custom_id")
    if str(row["method"] or "POST").upper() != "POST":
        raise _invalid(f"method must be POST, not {row['method']!r}")
    url = str(row["url"] or (TEXT if "prompt" in body else CHAT))
    for known in (CHAT, TEXT):
        if url.strip("/") in (known.lstrip("/"), known.removeprefix("/v1/")):  # Azure's files leave the version out.
            return known
    raise _unsupported(f"the url {url} is not supported, only {CHAT} and {TEXT}")


def _check_fields(body: dict[str, Any], url: str) -> None:
    others = [name for name in body if not any(name in known for known in (_HONORED[url], _WITHOUT_EFFECT, _CONTINUES))]
    if refused := [name for name in others if body[name] != _NEUTRAL.get(name)]:
        hint = "" if refused[0] in _NEUTRAL else suggestion(refused[0], _HONORED[url])
        raise _unsupported(f"{', '.join(f'body.{name}' for name in refused)}: not supported for {url}.{hint}")


def _sampling(body: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in body.items() if name in SamplingSettings.model_fields}
    if (limit := body.get("max_completion_tokens")) is not None and given.setdefault("max_tokens", limit) != limit:
        raise _invalid("body.max_tokens and body.max_completion_tokens differ; give one of them")
    if given.get("top_k") == -1:  # vLLM's way of saying all.
        given["top_k"] = 0
    if given.get("top_p") == 0:  # The service keeps the likeliest token.
        given |= {"top_p": 1, "top_k": 1}
    return given


def _count(body: dict[str, Any], name: str, least: int, most: int) -> int:
    if type(value := body.get(name, least)) is not int or not least <= value <= most:
        raise _invalid(f"body.{name} must be a whole number from {least} to {most}, not {value!r}")
    return value


def _top_logprobs(body: dict[str, Any], url: str) -> int | None:
    if url == TEXT:
        return _count(body, "logprobs", 0, _MOST_TOP_LOGPROBS) if "logprobs" in body else None
    top = _count(body, "top_logprobs", 0, _MOST_TOP_LOGPROBS)
    if not isinstance(is_wanted := body.get("logprobs", False), bool) or (top and not is_wanted):
        raise _invalid("body.logprobs must be true or false, and true if top_logprobs is given")
    return top if is_wanted else None


def _schema(response_format: Any) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise _invalid("body.response_format must have the type text, json_object, or json_schema with json_schema.schema")


def _forced_function(tools: list[Tool], choice: Any) -> dict[str, Any] | None:
    if choice == "none" or (choice == "auto" and not tools):
        return None
    functions = [tool["function"] for tool in tools if isinstance(tool.get("function"), dict)]
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            if (found := next((each for each in functions if each.get("name") == name), None)) is None:
                raise _invalid(f"body.tool_choice names '{name}', which is not among body.tools")
            return dict(found)
        case "required" if len(functions) == len(tools) == 1 and isinstance(functions[0].get("name"), str):
            return dict(functions[0])
    raise _unsupported(
        "body.tools: a call that the model chooses for itself is not supported; "
        "name one function in body.tool_choice, or set it to 'none'"
    )


def _arguments_schema(function: dict[str, Any]) -> Any:
    """A function that lists no parameters takes none, whereas such a schema alone would allow any."""
    schema = function.get("parameters") or {}
    if isinstance(schema, dict) and not any(
        schema.get(key) for key in schema.keys() - {"type", "title", "description"}
    ):
        return {"type": "object", "additionalProperties": False} | schema
    return schema


def _prompts(prompt: Any) -> list[str]:
    prompts = prompt if isinstance(prompt, list) else [prompt]
    if prompt is None or not prompts:
        raise _invalid("body has no prompt")
    if not all(isinstance(each, str) for each in prompts):
        raise _unsupported("body.prompt must be text or a list of texts; token ids are not supported")
    return prompts


@lru_cache(maxsize=1024)
def _decoding(given: str) -> Decoding | RowError:
    """Lines repeat their settings, and checking a schema is slow."""
    settings, schema, logprobs = json.loads(given)
    try:
        sampling = SamplingSettings.model_validate(settings).given()
        if schema is not None:
            check_schema(schema)
    except ValidationError as error:
        return RowError("invalid_setting", f"body.{explain(error)}")
    except ValueError as error:
        return RowError("invalid_schema", f"the schema in the body: {error}")
    if schema is not None and sampling.get("stop"):
        return _unsupported("body.stop would cut the JSON short; leave it out")
    return Decoding(json_schema=schema, logprobs=logprobs, **sampling)
