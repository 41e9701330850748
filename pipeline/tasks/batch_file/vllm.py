"""The fields that vLLM adds to OpenAI's completions."""

import json
from collections.abc import Sequence
from typing import Any

from prefixflow.pipeline.answers.text_grammar import text_grammar
from prefixflow.pipeline.job.thinking import TEMPLATE_SWITCHES
from prefixflow.pipeline.prompts.messages import Message, is_prefilled
from prefixflow.pipeline.tasks.batch_file.request import Body, Fields, invalid, unsupported

_CONSTRAINTS = ("json", "choice", "regex", "grammar")
"""Each is a key of `structured_outputs`, and in older files a field with `guided_` before it."""
_STRUCTURED = Fields(
    (*_CONSTRAINTS, "json_object"),
    ("disable_fallback",),
    {"disable_any_whitespace": False, "disable_additional_properties": False},
)
_CONTINUES = {"continue_final_message": True, "add_generation_prompt": False}
"""With the value that asks to continue the last turn."""
_ENDINGS = {"min_tokens": "min_tokens", "stop_token_ids": "stop_token_ids", "include_stop_str_in_output": "keeps_stop"}

FIELDS = {"structured_outputs", *(f"guided_{kind}" for kind in _CONSTRAINTS), *_ENDINGS}
CHAT_FIELDS = {*FIELDS, *_CONTINUES, "chat_template_kwargs"}
WITHOUT_EFFECT = {"guided_decoding_backend", "priority", "request_id"}
NEUTRAL = {
    **{"use_beam_search": False, "ignore_eos": False, "length_penalty": 1, "bad_words": []},
    **{"skip_special_tokens": True, "spaces_between_special_tokens": True, "return_token_ids": False},
}


def decoding_fields(body: Body, schema: Any) -> tuple[Any, Body]:
    """The answer's schema, which may be that of `response_format`, and other fields of its `Decoding`."""
    fields = {own: body[name] for name, own in _ENDINGS.items() if name in body}
    structured = _STRUCTURED.check(body.get("structured_outputs", {}), "body.structured_outputs")
    given = [(f"guided_{kind}", kind, body[f"guided_{kind}"]) for kind in _CONSTRAINTS if f"guided_{kind}" in body]
    given += [(f"structured_outputs.{kind}", kind, structured[kind]) for kind in _CONSTRAINTS if kind in structured]
    if structured.get("json_object"):
        given.append(("structured_outputs.json_object", "json", {"type": "object"}))
    if not given:
        return schema, fields
    name, kind, value = given[0]
    if len(given) > 1 or schema is not None:
        raise invalid(f"body.{name}: the line constrains its answer in another way too; give one of them")
    try:
        if kind == "json":
            return json.loads(value) if isinstance(value, str) else value, fields
        return None, fields | {"grammar": text_grammar(kind, value)}
    except (ValueError, RecursionError) as error:
        raise invalid(f"body.{name}: {error}") from None


def check_continuation(body: Body, messages: Sequence[Message]) -> None:
    for switch, continues in _CONTINUES.items():
        if switch in body and (body[switch] == continues) != is_prefilled(messages):
            raise unsupported(f"body.{switch}: a last assistant turn is always continued, and no other turn is")


def thinks(body: Body, template_options: Body) -> bool:
    """A run has one chat template, so of its variables only the switch for thinking may differ from line to line."""
    if not isinstance(given := body.get("chat_template_kwargs", {}), dict):
        raise invalid("body.chat_template_kwargs must be an object")
    own = {name: value for name, value in given.items() if template_options.get(name) != value}
    switches = TEMPLATE_SWITCHES if template_options.keys().isdisjoint(TEMPLATE_SWITCHES) else ()
    for name, value in own.items():
        if name not in switches or not isinstance(value, bool):
            raise unsupported(f"body.chat_template_kwargs.{name}: set the same in a job's 'chat_template_options'")
    return any(own.values())
