"""Writes a commented job file to start from."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from prefixflow.pipeline.commands.guesses import Guesses, guess, unnamed_columns
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.json_schema import job_schema
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.results.columns import OWN_COLUMNS
from prefixflow.pipeline.store.durable import durable
from prefixflow.pipeline.tables.names import template_name
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.tasks.batch_file.task import is_batch_file
from prefixflow.pipeline.tasks.request_table import CONVERSATIONS
from prefixflow.pipeline.urls import Url
from prefixflow.pipeline.validation import user_path

logger = logging.getLogger(__name__)

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SCHEMA_FILE = ".job.schema.json"
"""Hidden, so that a folder of input is not taken to hold one more table."""
_FOR_DOCUMENTS = """\
# ocr: true  # reads scanned pages, with Tesseract
id: path  # names a row in the results
document: text  # stands before each prompt
long_documents: retrieve  # of a text that does not fit the window, each field gets the passages that match it
tasks:  # each becomes a column of the results; for a spreadsheet, run with --export xlsx --flat
  details:
    prompt: Extract the title and the date of the document above.
    sources: true  # finds each value's page, and marks those that are not in the document
    schema:
      type: object
      properties:
        title: {type: string, maxLength: 100}
        date: {type: [string, "null"], maxLength: 30}
      required: [title, date]
"""
_WORDS = {"null", "true", "false", "yes", "no", "on", "off", "y", "n"}


def write_starter(input: str, path: Path, options: Options) -> None:
    """Writes the job to `path`, and the editor's schema beside it. Raises `JobError`."""
    model, overwrite = options.model, options.overwrite
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise JobError(f"--output: a job file's name ends in .yaml or .yml, unlike {path}")
    if os.path.lexists(path) and not overwrite:
        raise JobError(f"{path} exists: choose another name with --output, or replace it with --overwrite")
    table = Table(input, Path.cwd(), settings=options)
    if not table.names:
        raise JobError(f"{Url.parse(input) or input} has no columns to make a job from")
    if columns := None if options.columns else unnamed_columns(table):
        options = options.model_copy(update={"columns": columns})
        table = Table(input, Path.cwd(), settings=options)
    if model and user_path(model).is_dir():
        model = _from(path.parent, model)
    text = "".join(f"{line}\n" for line in _lines(table, _from(path.parent, input), model, options.reading_given()))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for file, content in ((path.with_name(SCHEMA_FILE), job_schema()), (path, text)):
            if overwrite or not os.path.lexists(file):
                with durable(file) as written:
                    written.write(content.encode())
    except OSError as error:
        raise JobError(f"cannot write {path}: {error.strerror}") from None


def _from(folder: Path, name: str) -> str:
    """What a job file in `folder` calls it. A URL's credentials stay out of the file."""
    if url := Url.parse(name):
        if url.is_database and url.may_hold_credentials:
            logger.warning("The job file does not get the password: give it in PGPASSWORD or ~/.pgpass.")
            return url.without_password.in_full
        return str(url) if url.may_hold_credentials else url.in_full
    if (path := user_path(name)).is_absolute():
        return path.as_posix()
    return Path(os.path.relpath(path.parent.resolve(), folder.resolve()), path.name).as_posix()


def _lines(table: Table, input: str, model: str | None, reading: dict[str, Any]) -> Iterator[str]:
    yield f"# yaml-language-server: $schema={SCHEMA_FILE}"
    yield "# A job to start from. The use of each column is a guess, so check it, and write your own prompts."
    yield f"# The columns, as a prompt writes them: {', '.join(map(template_name, table.names))}"
    is_batch = is_batch_file(Job(), table)
    if model or not is_batch:
        yield _key("model", model or MODEL, "a hub name or a folder")
    yield _key("input", input, "a path is relative to this file")
    yield from (f"{key}: {_scalar(value)}" for key, value in reading.items() if key != "columns")
    if "columns" in reading:
        yield f"columns: {_list(reading['columns'])}  # the first row looks like data; if not, list its names here"
    if is_batch:
        yield "# Each line of a batch file is a finished request, so there are no tasks."
        return
    if table.has_documents:
        yield from _FOR_DOCUMENTS.splitlines()
        return
    guesses = guess(table)
    if guesses.id and _can_be_kept(guesses.id):
        yield _key("id", guesses.id, "names a row in the results")
    yield "# keep: []  # more columns to copy to the results"
    has_turns = template_name(guesses.messages or "") in CONVERSATIONS and guesses.awaits_answer
    if guesses.has_prompts or (has_turns and not guesses.expected):
        yield "# Each row is a finished request, so there are no tasks."
        yield "max_tokens: 128  # the longest answer, unless a row has its own"
    else:
        yield from _tasks(guesses)


def _tasks(guesses: Guesses) -> Iterator[str]:
    if not (guesses.document or guesses.messages):
        raise JobError("no column holds text or conversations in its first rows, so there is nothing to ask about")
    subject = "conversation" if guesses.messages else "text"
    prompt = f"Which label fits the {subject} above?"
    if guesses.expected and guesses.is_short and guesses.document and not guesses.messages:
        yield "system: Classify the user's text."
        prompt = _scalar(f"{{{{ {template_name(guesses.document)} }}}}")
    else:
        yield "system: You read carefully and answer briefly."
        if guesses.document:
            yield _key("document", guesses.document, "stands before each prompt, and is computed once for all tasks")
            yield _key("long_documents", "map_reduce", "a text that does not fit the window is read in parts")
    if guesses.messages:
        yield _key("messages", guesses.messages, "the turns before each prompt")
    yield "tasks:  # each becomes a column of the results; a prompt may place a column as {{ name }}"
    if guesses.expected:
        yield "  predicted_label:"
        yield f"    prompt: {prompt}"
        yield f"    labels: {_list(guesses.labels)}"
        yield "    " + _key("expected", guesses.expected, "the right answers, for the accuracy")
        return
    yield "  short_summary:"
    yield f"    prompt: Summarize the {subject} above in one sentence."
    yield "    max_tokens: 60"
    if guesses.candidates:
        yield "  # If one of these columns holds right labels, keep the task below with that column's two lines."
        yield f"  # predicted_label:\n  #   prompt: {prompt}"
    for column, labels in guesses.candidates.items():
        yield f"  #   expected: {_scalar(column)}\n  #   labels: {_list(labels)}"


def _can_be_kept(column: str) -> bool:
    return column not in OWN_COLUMNS and not column.startswith(("predicted_label", "short_summary", "output"))


def _key(key: str, value: str, comment: str) -> str:
    return f"{key}: {_scalar(value)}  # {comment}"


def _list(texts: list[str]) -> str:
    return f"[{', '.join(map(_scalar, texts))}]"


def _scalar(text: str) -> str:
    if re.fullmatch(r"[A-Za-z][\w./-]*( [\w./-]+)*", text, re.ASCII) and text.lower() not in _WORDS:
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=sys.maxsize).strip()
