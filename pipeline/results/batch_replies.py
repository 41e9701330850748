"""Writes `output.jsonl` and `errors.jsonl`, in input order."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import pyarrow as pa

from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.store.durable import durable
from prefixflow.pipeline.store.folder import RunFolder
from prefixflow.pipeline.tables.rows import read_rows
from prefixflow.pipeline.tasks.batch_file.lines import BatchRequest
from prefixflow.pipeline.tasks.batch_file.task import ID, BatchFileTask
from prefixflow.pipeline.tasks.graph import TaskGraph

AddLines = Callable[[pa.RecordBatch, Sequence[list[Answer]]], None]
"""Takes some lines of the input, and the answers of each."""


@contextmanager
def batch_replies(tasks: TaskGraph, model: str | None, folder: RunFolder, run_id: str) -> Iterator[AddLines]:
    """For any other kind of job it writes nothing."""
    if not isinstance(task := tasks.in_order[0], BatchFileTask):
        yield lambda *_: None
        return
    common = {"created": int(time.time()), "model": model}
    with durable(folder.batch_output) as output, durable(folder.batch_errors) as errors:

        def add(batch: pa.RecordBatch, rows: Sequence[list[Answer]]) -> None:
            for row, answers in zip(read_rows([batch], task.columns), rows, strict=True):
                name, custom_id = f"{run_id}-{answers[0].row}", row.cells[ID]
                line = {"id": f"batch_req_{name}", ID: custom_id, "response": None, "error": None}
                if failed := next((answer for answer in answers if answer.fails_its_row), None):
                    line["error"] = {"code": failed.error_code, "message": failed.error}
                else:
                    body = _completion(task.request(row), answers, name) | common
                    line["response"] = {"status_code": 200, "request_id": f"req_{name}", "body": body}
                (errors if failed else output).write(json.dumps(line, default=str).encode() + b"\n")

        yield add


def _completion(request: BatchRequest, answers: list[Answer], name: str) -> dict[str, Any]:
    prompt, answered = sum(e.prompt_tokens for e in answers), sum(e.completion_tokens for e in answers)
    finals = [answer for answer in answers if answer.stage == "answer"]
    return {
        "id": f"cmpl-{name}" if request.prompts else f"chatcmpl-{name}",
        "object": "text_completion" if request.prompts else "chat.completion",
        "choices": [
            {"index": index, "finish_reason": "length" if answer.finish_reason == "length" else request.stop_reason}
            | (_text_choice(answer) if request.prompts else _chat_choice(answer, request.function, f"{name}-{index}"))
            for index, answer in enumerate(finals)
        ],
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": answered,
            "total_tokens": prompt + answered,
            "prompt_tokens_details": {"cached_tokens": prompt - sum(answer.computed_tokens for answer in answers)},
        },
    }


def _chat_choice(answer: Answer, function: str | None, name: str) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": answer.text, "refusal": None}
    if function:
        call = {"id": f"call_{name}", "type": "function", "function": {"name": function, "arguments": answer.text}}
        message |= {"content": None, "tool_calls": [call]}
    content = [
        _described(*picked) | {"top_logprobs": [_described(*token) for token in top]}
        for picked, *top in answer.logprobs or ()
    ]
    return {"message": message, "logprobs": None if answer.logprobs is None else {"content": content, "refusal": None}}


def _text_choice(answer: Answer) -> dict[str, Any]:
    if answer.logprobs is None:
        return {"text": answer.text, "logprobs": None}
    picked = [ranking[0] for ranking in answer.logprobs]
    ends = list(accumulate((token for token, _ in picked), initial=b""))
    logprobs = {
        "tokens": [_text(token) for token, _ in picked],
        "token_logprobs": [logprob for _, logprob in picked],
        "top_logprobs": [{_text(token): logprob for token, logprob in ranking} for ranking in answer.logprobs],
        "text_offset": [len(before.decode(errors="ignore")) for before in ends[:-1]],
    }
    return {"text": answer.text, "logprobs": logprobs}


def _described(token: bytes, logprob: float) -> dict[str, Any]:
    return {"token": _text(token), "logprob": logprob, "bytes": list(token)}


def _text(token: bytes) -> str:
    return token.decode(errors="backslashreplace")
