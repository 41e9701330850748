"""OpenAI's `Response`."""

from prefixflow.pipeline.results.batch_replies.reply import Json, Reply, token_logprobs

_REPEATED = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p", "metadata")),
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "text": {"format": {"type": "text"}}},
}
"""The fields that it takes from the request, with their defaults."""


def response(reply: Reply) -> Json:
    answer, request = reply.finals[-1], reply.request
    is_cut = answer.finish_reason == "length"
    status = "incomplete" if is_cut else "completed"
    item: Json
    if request.function:
        item = {"type": "function_call", "id": f"fc_{reply.name}", "call_id": f"call_{reply.name}"}
        item |= {"name": request.function, "arguments": answer.text}
    else:
        text = {"type": "output_text", "text": answer.text, "annotations": [], "logprobs": token_logprobs(answer)}
        item = {"type": "message", "id": f"msg_{reply.name}", "role": "assistant", "content": [text]}
    return {
        "id": f"resp_{reply.name}",
        "object": "response",
        "created_at": reply.created,
        "model": reply.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": [item | {"status": status}],
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        },
        **{name: request.body.get(name, default) for name, default in _REPEATED.items()},
    }
