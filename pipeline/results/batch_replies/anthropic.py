"""The `result` of a line in Anthropic's Message Batches."""

import json

from prefixflow.pipeline.results.batch_replies.reply import Json, Reply


def succeeded(reply: Reply) -> Json:
    answer, request = reply.finals[-1], reply.request
    text, reason = answer.text or "", "max_tokens" if answer.finish_reason == "length" else "end_turn"
    stops = [stop for stop in request.decoding.stop or () if request.decoding.keeps_stop and text.endswith(stop)]
    if stop := max(stops, key=len, default=None):
        text, reason = text.removesuffix(stop), "stop_sequence"
    content: list[Json] = []
    if answer.reasoning is not None:
        content.append({"type": "thinking", "thinking": answer.reasoning, "signature": ""})
    if name := request.function:
        content.append({"type": "tool_use", "id": f"toolu_{reply.name}", "name": name, "input": json.loads(text)})
    else:
        content.append({"type": "text", "text": text})
    message = {
        "id": f"msg_{reply.name}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": content,
        "stop_reason": "tool_use" if name else reason,
        "stop_sequence": stop,
        "usage": {
            "input_tokens": reply.prompt_tokens - reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": reply.cached_tokens,
            "output_tokens": reply.completion_tokens,
        },
    }
    return {"type": "succeeded", "message": message}


def errored(message: str | None, is_invalid: bool) -> Json:
    error = {"type": "invalid_request_error" if is_invalid else "api_error", "message": message}
    return {"type": "errored", "error": {"type": "error", "error": error}}
