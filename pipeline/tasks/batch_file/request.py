"""What all dialects share. Each field of a line is honored, or cannot change the answer, or is refused by name."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from pydantic import ValidationError

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.answers.grammar import check_schema
from prefixflow.pipeline.errors import RowError, suggestion
from prefixflow.pipeline.job.sampling import SamplingSettings
from prefixflow.pipeline.prompts.messages import Message, Tool
from prefixflow.pipeline.validation import explain

Body = dict[str, Any]
Dialect = Literal["chat", "text", "responses", "anthropic"]
MOST_TOP_LOGPROBS = 20


@dataclass(frozen=True, kw_only=True)
class BatchRequest:
    dialect: Dialect
    body: Body
    """As the line has it, since a reply repeats parts of it."""
    decoding: Decoding
    choices: int = 1
    messages: Sequence[Message] = ()
    tools: Sequence[Tool] = ()
    function: str | None = None
    """The tool whose arguments the answer is."""
    prompts: Sequence[str] = ()
    """For a text completion."""


@dataclass(frozen=True)
class Fields:
    """Those of one dialect, or of an object within it."""

    honored: Collection[str]
    without_effect: Collection[str] = ()
    neutral: Mapping[str, Any] = field(default_factory=dict)
    """Fields that are not supported, with the value that asks for nothing."""

    def check(self, given: Any, place: str) -> Body:
        """Returns it without its null fields, which mean their defaults."""
        if not isinstance(given, dict):
            raise invalid(f"{place} must be an object")
        others = [name for name in given if name not in self.honored and name not in self.without_effect]
        if refused := [name for name in others if given[name] not in (None, self.neutral.get(name))]:
            hint = "" if refused[0] in self.neutral else suggestion(refused[0], self.honored)
            raise unsupported(f"{', '.join(f'{place}.{name}' for name in refused)}: not supported here.{hint}")
        return {name: value for name, value in given.items() if value is not None}


@dataclass(frozen=True)
class JobSettings:
    """What the job and its options say about every line."""

    defaults: Body
    overrides: Body
    template_options: Body

    def decoding(self, place: str, sampling: Body, schema: Any, **others: Any) -> Decoding:
        """`others` are fields of `Decoding`."""
        given = {name: value for name, value in sampling.items() if value is not None}
        if given.get("top_k") == -1:  # vLLM's way of saying all.
            given["top_k"] = 0
        if given.get("top_p") == 0:  # The services keep the likeliest token.
            given |= {"top_p": 1, "top_k": 1}
        decoding = _decoding(json.dumps([place, self.defaults | given | self.overrides, schema, others], default=str))
        if isinstance(decoding, RowError):
            raise RowError(decoding.code, str(decoding))
        return decoding


def invalid(message: str) -> RowError:
    return RowError("invalid_request", message)


def unsupported(message: str) -> RowError:
    return RowError("unsupported_parameter", message)


def count(body: Body, name: str, least: int, most: int, place: str = "body") -> int:
    if type(value := body.get(name, least)) is not int or not least <= value <= most:
        raise invalid(f"{place}.{name} must be a whole number from {least} to {most}, not {value!r}")
    return value


def objects(given: Any, place: str) -> list[Body]:
    if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
        raise invalid(f"{place} must be a list of objects")
    return given


def as_tool(name: Any, description: Any, parameters: Any) -> Tool:
    """In the form that chat templates take."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def forced_call(tools: list[Tool], choice: Any, schema: Any, place: str) -> tuple[str | None, Any]:
    """The function that the answer calls, if any, and the answer's schema. `choice` is spelled as in a chat."""
    if choice == "none" or (choice == "auto" and not tools):
        return None, schema
    functions = [tool["function"] for tool in tools if isinstance(tool.get("function"), dict)]
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            if (function := next((each for each in functions if each.get("name") == name), None)) is None:
                raise invalid(f"{place}.tool_choice names '{name}', which is not among {place}.tools")
        case "required" if len(functions) == len(tools) == 1 and isinstance(functions[0].get("name"), str):
            function = functions[0]
        case _:
            raise unsupported(
                f"{place}.tools: a call that the model chooses for itself is not supported; "
                f"name one function in {place}.tool_choice, or set it to 'none'"
            )
    if schema is not None:
        raise invalid("give a forced tool_choice or a format for the answer, not both")
    return function["name"], _arguments_schema(function)


def _arguments_schema(function: Body) -> Any:
    """A function that lists no parameters takes none, whereas such a schema alone would allow any."""
    schema = function.get("parameters") or {}
    if isinstance(schema, dict) and not any(
        schema.get(key) for key in schema.keys() - {"type", "title", "description"}
    ):
        return {"type": "object", "additionalProperties": False} | schema
    return schema


@lru_cache(maxsize=1024)
def _decoding(given: str) -> Decoding | RowError:
    """Lines repeat their settings, and checking a schema is slow."""
    place, settings, schema, others = json.loads(given)
    try:
        sampling = SamplingSettings.model_validate(settings).given()
        if schema is not None:
            check_schema(schema)
        decoding = Decoding(json_schema=schema, **sampling, **others)
    except ValidationError as error:
        return RowError("invalid_setting", f"{place}.{explain(error)}")
    except ValueError as error:
        return RowError("invalid_schema", f"the schema in {place}: {error}")
    if schema is not None or decoding.grammar:
        if decoding.stop or decoding.stop_token_ids:
            return unsupported(f"{place}.stop would cut the constrained answer short; leave it out")
        if decoding.min_tokens:
            return unsupported(f"{place}.min_tokens cannot be used with a constrained answer; leave it out")
    if decoding.min_tokens > (decoding.max_tokens or decoding.min_tokens):
        return invalid(f"{place}.min_tokens is above max_tokens")
    return decoding
