"""OpenAI's `ChatCompletion` and `Completion`."""

from itertools import accumulate

from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.results.batch_replies.reply import Json, Reply, token_logprobs, token_text


def chat_completion(reply: Reply) -> Json:
    name, function = reply.name, reply.request.function
    choices = [_chat_choice(answer, function, f"{name}-{index}") for index, answer in enumerate(reply.finals)]
    return {"id": f"chatcmpl-{name}", "object": "chat.completion"} | _completion(reply, choices)


def text_completion(reply: Reply) -> Json:
    choices = list(map(_text_choice, reply.finals))
    return {"id": f"cmpl-{reply.name}", "object": "text_completion"} | _completion(reply, choices)


def _completion(reply: Reply, choices: list[Json]) -> Json:
    ended = "tool_calls" if reply.request.body.get("tool_choice") == "required" else "stop"
    return {
        "choices": [
            {"index": index, "finish_reason": "length" if answer.finish_reason == "length" else ended} | choice
            for index, (answer, choice) in enumerate(zip(reply.finals, choices, strict=True))
        ],
        "usage": {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        },
        "created": reply.created,
        "model": reply.model,
    }


def _chat_choice(answer: Answer, function: str | None, name: str) -> Json:
    message: Json = {"role": "assistant", "content": answer.text, "refusal": None}
    if answer.reasoning is not None:
        message["reasoning"] = answer.reasoning
    if function:
        call = {"id": f"call_{name}", "type": "function", "function": {"name": function, "arguments": answer.text}}
        message |= {"content": None, "tool_calls": [call]}
    logprobs = None if answer.logprobs is None else {"content": token_logprobs(answer), "refusal": None}
    return {"message": message, "logprobs": logprobs}


def _text_choice(answer: Answer) -> Json:
    if answer.logprobs is None:
        return {"text": answer.text, "logprobs": None}
    picked = [ranking[0] for ranking in answer.logprobs]
    ends = list(accumulate((token for token, _ in picked), initial=b""))
    logprobs = {
        "tokens": [token_text(token) for token, _ in picked],
        "token_logprobs": [logprob for _, logprob in picked],
        "top_logprobs": [{token_text(token): logprob for token, logprob in ranking} for ranking in answer.logprobs],
        "text_offset": [len(before.decode(errors="ignore")) for before in ends[:-1]],
    }
    return {"text": answer.text, "logprobs": logprobs}
