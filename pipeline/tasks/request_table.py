"""The one task of a request table, whose rows are finished prompts."""

import json
import logging
import re
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa
from more_itertools import rstrip
from pydantic import ValidationError

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.answers.grammar import check_schema
from prefixflow.pipeline.answers.labels import check_labels
from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.sampling import SamplingSettings
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.prompts.layout import paragraphs
from prefixflow.pipeline.prompts.messages import Message, canonical_tools, check_messages, without_nulls
from prefixflow.pipeline.tables.names import template_names
from prefixflow.pipeline.tables.rows import Row, describe
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.tasks.fitting.conversations import fit_conversation
from prefixflow.pipeline.tasks.fitting.window import Window
from prefixflow.pipeline.tasks.outputs import TextOutput
from prefixflow.pipeline.tasks.prompt import Program, prompt_for
from prefixflow.pipeline.tasks.task import StandaloneTask
from prefixflow.pipeline.templates.untyped import Untyped, is_untyped
from prefixflow.pipeline.validation import explain

logger = logging.getLogger(__name__)

CONVERSATIONS = ("messages", "conversations", "conversation")
"""The last two are the names in data sets, such as ShareGPT and WildChat."""
_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
_COLUMNS = ("prompt", "messages", "tools", "labels", "schema", "sampling_params", *_SYSTEM)
_INSTEAD = {
    "Name it 'max_tokens'": ("max_new_tokens", "max_completion_tokens", "max_output_tokens"),
    "Name it 'stop'": ("stop_sequences", "stop_strings"),
    "Name it 'labels'": ("guided_choice",),
    "Name it 'sampling_params'": ("generation_config", "generation_kwargs"),
    "Give the JSON Schema as 'schema'": ("guided_json", "json_schema", "response_format", "response_schema"),
    "Give 'labels', or a JSON Schema as 'schema'": (
        *("guided_regex", "guided_grammar", "guided_decoding", "structured_outputs", "logit_bias"),
    ),
    "Repeat the row, or use 'n' in a batch file": ("n", "best_of", "num_return_sequences"),
    "Use it in a batch file": ("logprobs", "top_logprobs", "tool_choice"),
    "Give 'temperature', which samples if it is above 0": ("do_sample", "num_beams"),
    "Set the job's 'chat_template_options'": ("chat_template_kwargs",),
    "Set the job's 'thinking'": ("enable_thinking", "reasoning_effort"),
}
"""Columns that change the answer in other tools, by what does that here."""


class RequestTableTask(StandaloneTask):
    def __init__(self, job: Job, options: Options, table: Table) -> None:
        super().__init__(job, options)
        names = template_names(table.names)
        self._turns = "messages" if "prompt" in names else next((n for n in CONVERSATIONS if n in names), "messages")
        if names and "prompt" not in names and (self._turns not in names or options.raw):
            wanted = "--raw needs a 'prompt' column" if options.raw else "a request table needs 'prompt' or 'messages'"
            found = f"the columns are: {', '.join(table.names)}. A job file can make prompts of them."
            raise JobError(f"{wanted}, but {found}{table.header_hint}")
        self._settings = [name for name in SamplingSettings.model_fields if name in names]
        self.columns = [name for name in _COLUMNS if name in names] + self._settings
        if self._turns != "messages":
            self.columns.append(self._turns)
            logger.info("Each of '%s' is answered at its last user turn; a reply to that is left out.", self._turns)
        elif {"prompt", "messages"} <= names:
            logger.info("Where 'prompt' is a turn of 'messages', it is answered, and later turns are left out.")
        self.output = TextOutput(self.name, "finish_reason", *(["probability"] if "labels" in names else []))
        self.expected = "expected" if "expected" in names else None
        self._structs = {f.name for f in table.schema_of(["labels", "schema"]) if pa.types.is_struct(f.type)}
        self._stop_is_untyped = is_untyped(table.schema_of(["stop"]).field("stop"))
        self._system = [name for name in _SYSTEM if name in names]
        _check_columns(names - template_names([*job.keep.values(), *filter(None, [job.id])]))
        self._has_own_decoding = bool(self._settings) or bool(names & {"labels", "schema", "sampling_params"})
        self._common: Decoding | None = None

    def program(self, row: Row, window: Window) -> Program:
        messages, decoding = self._messages(row, window.chat.raw), self.decoding(row)
        messages = self._with_system(messages, row, window.chat.raw)
        own_tools = row.nested("tools")
        tools = self._tools if own_tools is None else canonical_tools(without_nulls(own_tools))
        prompt_with = partial(prompt_for, tools=tools, decoding=decoding, chat=window.chat)
        fitted = yield from fit_conversation(messages, prompt_with, self._long_conversations, window, keep_last=True)
        yield lambda: [fitted.mark(prompt_with(fitted.messages))]

    def decoding(self, row: Row) -> Decoding:
        if self._has_own_decoding:
            return self._decoding(row)
        self._common = self._common or self._decoding(row)
        return self._common

    def _decoding(self, row: Row) -> Decoding:
        own = {name: row[name] for name in self._settings if row[name] not in (None, "")}
        is_typed = not (self._stop_is_untyped or isinstance(own.get("stop"), Untyped))
        if not is_typed and re.fullmatch(r'\[\s*(".*")?\s*\]', own.get("stop", ""), re.DOTALL):
            own["stop"] = row.nested("stop")
        kinds = [without_nulls(row[n]) if n in self._structs else row.nested(n) for n in ("labels", "schema")]
        given = [self._defaults | _sampling_params(row) | own | self._overrides, *kinds, self._thinking]
        decoding = _decoding(json.dumps(given, default=str))
        if isinstance(decoding, RowError):
            raise RowError(decoding.code, str(decoding))
        return decoding

    def _messages(self, row: Row, raw: bool) -> list[Message]:
        if (given := row.nested(self._turns)) is None and "prompt" in self.columns:
            return _prompt(row, raw)
        messages = _conversation(given, self._turns, raw)
        if row["prompt"] not in (None, ""):
            return _up_to(_prompt(row, raw), messages)
        if self._turns == "messages":
            return messages
        # A data set's conversation ends with a whole reply, which leaves nothing to continue.
        return list(rstrip(messages, lambda turn: turn["role"] == "assistant")) or messages

    def _with_system(self, messages: list[Message], row: Row, raw: bool) -> list[Message]:
        if not (texts := [row.text(name) for name in self._system if row[name] not in (None, "")]):
            return messages
        if raw:
            raise RowError("invalid_messages", "the row has a system turn, but --raw takes only a prompt")
        if messages[0]["role"] == "system":
            texts, messages = [*texts, messages[0]["content"]], messages[1:]
        return [{"role": "system", "content": paragraphs(*dict.fromkeys(texts))}, *messages]


def _prompt(row: Row, raw: bool) -> list[Message]:
    """TRL's may be a conversation."""
    if isinstance(given := row["prompt"], list):
        return _conversation(given, "prompt", raw)
    return [{"role": "user", "content": row.text("prompt")}]


def _conversation(given: Any, column: str, raw: bool) -> list[Message]:
    if raw:
        raise RowError("invalid_messages", "the row has messages, but --raw takes only a prompt that is text")
    if not (messages := check_messages(given, column)):
        raise RowError("invalid_messages", f"column '{column}' is an empty list")
    return messages


def _up_to(prompt: list[Message], messages: list[Message]) -> list[Message]:
    """UltraChat and its like have the prompt, and beside it a conversation that goes on from there."""
    wanted, turns = ([(turn["role"], turn["content"].strip()) for turn in each] for each in (prompt, messages))
    for end in range(len(wanted), len(turns) + 1):
        if turns[end - 1] == wanted[-1] and turns[end - len(wanted) : end] == wanted:
            return messages[:end]
    raise RowError("invalid_messages", "the row has both a prompt and messages that lack it; give one of them")


def _check_columns(names: set[str]) -> None:
    faults = [f"'{name}': {way}." for way, others in _INSTEAD.items() for name in others if name in names]
    if faults:
        raise JobError(
            f"a request table does not read these columns. {' '.join(faults)} "
            "If a column is only data, list it under 'keep' in a job file."
        )


def _sampling_params(row: Row) -> dict[str, Any]:
    if not isinstance(given := row.nested("sampling_params") or {}, dict):
        raise RowError("invalid_setting", f"column 'sampling_params' must be an object, not {describe(given)}")
    # vLLM's ways of asking for nothing.
    return {k: v for k, v in given.items() if v is not None and (k, v) not in (("n", 1), ("top_k", -1))}


@lru_cache(maxsize=1024)
def _decoding(given: str) -> Decoding | RowError:
    """From a row's settings, labels, schema and thinking as JSON. Rows repeat them, and a schema checks slowly."""
    settings, labels, schema, thinking = json.loads(given)
    try:
        sampling = SamplingSettings.model_validate(settings).given()
    except ValidationError as error:
        return RowError("invalid_setting", f"sampling settings: {explain(error)}")
    if labels is not None and schema is not None:
        return RowError("invalid_setting", "the row has both labels and a schema; give one of them")
    try:
        if labels is not None:
            return Decoding(labels=tuple(check_labels(labels))).with_thinking(thinking, sampling)
        if schema is not None:
            check_schema(schema)
    except ValueError as error:
        column = "schema" if labels is None else "labels"
        return RowError(f"invalid_{column}", f"column '{column}': {error}")
    return Decoding(json_schema=schema, **sampling).with_thinking(thinking, sampling)
