"""Writes `output.jsonl` and `errors.jsonl`, in input order."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.results.batch_replies import anthropic
from prefixflow.pipeline.results.batch_replies.completions import chat_completion, text_completion
from prefixflow.pipeline.results.batch_replies.reply import Json, Reply
from prefixflow.pipeline.results.batch_replies.responses import response
from prefixflow.pipeline.store.durable import durable
from prefixflow.pipeline.store.folder import RunFolder
from prefixflow.pipeline.tables.rows import read_rows
from prefixflow.pipeline.tasks.batch_file.task import ID, BatchFileTask
from prefixflow.pipeline.tasks.graph import TaskGraph

AddLines = Callable[[pa.RecordBatch, Sequence[list[Answer]]], None]
"""Takes some lines of the input, and the answers of each."""

_BODIES = {"chat": chat_completion, "text": text_completion, "responses": response}
_INVALID_REQUEST = {
    *("invalid_request", "unsupported_parameter", "invalid_setting", "invalid_schema", "invalid_messages"),
    *("invalid_tools", "invalid_json", "invalid_text", "null_value", "empty_prompt", "chat_template_error"),
    *("too_long", "too_large"),
}
"""The errors for which a service would refuse the request."""


@contextmanager
def batch_replies(tasks: TaskGraph, model: str | None, folder: RunFolder, run_id: str) -> Iterator[AddLines]:
    """For any other kind of job it writes nothing."""
    if not isinstance(task := tasks.in_order[0], BatchFileTask):
        yield lambda *_: None
        return
    created = int(time.time())
    with durable(folder.batch_output) as output, durable(folder.batch_errors) as errors:

        def add(batch: pa.RecordBatch, rows: Sequence[list[Answer]]) -> None:
            for row, answers in zip(read_rows([batch], task.columns), rows, strict=True):
                name = f"{run_id}-{answers[0].row}"
                if failed := next((answer for answer in answers if answer.fails_its_row), None):
                    line = _failure(failed, name, task.is_anthropic)
                else:
                    line = _success(Reply(task.request(row), answers, name, model, created))
                line = {ID: row.cells[ID]} | line
                (errors if failed else output).write(json.dumps(line, default=str).encode() + b"\n")

        yield add


def _success(reply: Reply) -> Json:
    if reply.request.dialect == "anthropic":
        return {"result": anthropic.succeeded(reply)}
    return _http(reply.name, 200, _BODIES[reply.request.dialect](reply))


def _failure(answer: Answer, name: str, is_anthropic: bool) -> Json:
    is_invalid, error = answer.error_code in _INVALID_REQUEST, {"code": answer.error_code, "message": answer.error}
    if is_anthropic:
        return {"result": anthropic.errored(answer.error, is_invalid)}
    if is_invalid:
        return _http(name, 400, {"error": error | {"type": "invalid_request_error", "param": None}})
    return {"id": f"batch_req_{name}", "response": None, "error": error}


def _http(name: str, status: int, body: Json) -> Json:
    sent = {"status_code": status, "request_id": f"req_{name}", "body": body}
    return {"id": f"batch_req_{name}", "response": sent, "error": None}
