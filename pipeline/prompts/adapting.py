"""Rewrites a conversation as little as it takes for the model's chat template to show all of it.

Templates refuse, or drop in silence, what their model was not trained on. What they drop depends on a conversation's
shape: its roles, calls and tools. So each shape is probed once, with a mark in place of every text.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import count, groupby
from typing import Any, NamedTuple

from prefixflow.pipeline.prompts.layout import paragraphs
from prefixflow.pipeline.prompts.messages import Message, Tool, calls_as_text, is_prefilled
from prefixflow.pipeline.templates.template import to_json

Probing = Callable[[Sequence[Message], Sequence[Tool]], str]
"""Gives the prompt, or nothing if the template refuses."""
_MARK = re.compile(r"(?<!'text': ')70315\d{6}")
"""It does not count inside a text part that the template prints as Python would."""


class _Turn(NamedTuple):
    """A message without its texts. Ids keep their lengths, and stay equal where they were."""

    role: str
    has_text: bool
    has_name: bool
    result_id: str | None
    call_ids: tuple[str | None, ...]


class Adaptation:
    def __init__(self, probing: Probing) -> None:
        self._probing = probing
        self._steps = lru_cache(maxsize=1024)(self._fewest_steps)

    def can_show(self, messages: Sequence[Message]) -> bool:
        return self._steps(_shape(messages), False) is not None

    def apply(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[Sequence[Message], Sequence[Tool]]:
        """Raises `ValueError` if no rewriting helps."""
        if (steps := self._steps(_shape(messages), bool(tools))) is None:
            roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
            raise ValueError(f"it does not show all of a conversation with the roles {roles}")
        return _rewritten(steps, messages, tools)

    def _fewest_steps(self, shape: tuple[_Turn, ...], has_tools: bool) -> list[Any] | None:
        messages, tools, marks = _probe(shape, has_tools)
        shown: dict[str, set[str]] = {}

        def shows_all(steps: Sequence[Any]) -> bool:
            if (key := repr(probe := _rewritten(steps, messages, tools))) not in shown:
                shown[key] = set(_MARK.findall(self._probing(*probe)))
            return shown[key].issuperset(marks)

        steps = next(filter(shows_all, (_STEPS[:end] for end in range(len(_STEPS) + 1))), None)
        while steps and (spare := next((s for s in reversed(steps) if shows_all(_without(s, steps))), None)):
            steps = _without(spare, steps)
        return steps


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    text = "\n".join(["You can call these tools:", *map(to_json, tools)])
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": paragraphs(messages[0]["content"], text)}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def without_tool_syntax(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    return _calls_as_text(with_tools_as_text(messages, tools) if tools else messages)


def transcript(messages: Sequence[Message]) -> list[str]:
    """Each text, behind its speaker's name."""
    return [m["content"] if m["role"] == "system" else f"{m['role'].title()}: {m['content']}" for m in messages]


def _rewritten(
    steps: Sequence[Any], messages: Sequence[Message], tools: Sequence[Tool]
) -> tuple[Sequence[Message], Sequence[Tool]]:
    for step in steps:
        if step is not with_tools_as_text:
            messages = step(messages)
        elif tools:
            messages, tools = step(messages, tools), ()
    return messages, tools


def _without(spare: object, steps: Sequence[Any]) -> list[Any]:
    return [step for step in steps if step is not spare]


def _shape(messages: Sequence[Message]) -> tuple[_Turn, ...]:
    ids: dict[str, str] = {}

    def like(id: object) -> str | None:
        return None if id is None else ids.setdefault(str(id), str(len(ids)).zfill(len(str(id))))

    calls = [tuple(like(call.get("id")) for call in message.get("tool_calls", ())) for message in messages]
    return tuple(
        _Turn(m["role"], bool(m["content"]), "name" in m, like(m.get("tool_call_id")), own)
        for m, own in zip(messages, calls, strict=True)
    )


def _probe(shape: Sequence[_Turn], has_tools: bool) -> tuple[list[Message], list[Tool], list[str]]:
    """A conversation of this shape, its tools, and the marks that its prompt must have."""
    marks: list[str] = []

    def mark() -> str:
        marks.append(f"70315{len(marks):06}")
        return marks[-1]

    def given(**keys: Any) -> dict[str, Any]:
        return {key: value for key, value in keys.items() if value is not None}

    messages = []
    for role, has_text, has_name, result_id, call_ids in shape:
        calls = [
            given(id=id, type="function", function={"name": mark(), "arguments": {"a": mark()}}) for id in call_ids
        ]
        others = given(name="f" if has_name else None, tool_call_id=result_id, tool_calls=calls or None)
        messages.append({"role": role, "content": mark() if has_text else "", **others})
    about = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return messages, [{"type": "function", "function": {"name": mark(), **about}}] if has_tools else [], marks


def _nine_digit_ids(messages: Sequence[Message]) -> list[Message]:
    """As Mistral's templates demand. A result without an id belongs to the first call that has none yet."""
    numbers, waiting, rewritten = (f"{number:09}" for number in count(1)), list[tuple[Any, str]](), []
    for message in messages:
        if "tool_calls" in message:
            waiting = [(call.get("id"), next(numbers)) for call in message["tool_calls"]]
            calls = [{**call, "id": new} for call, (_, new) in zip(message["tool_calls"], waiting, strict=True)]
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            own = next((index for index, (old, _) in enumerate(waiting) if old == message.get("tool_call_id")), 0)
            message = {**message, "tool_call_id": waiting.pop(own)[1] if waiting else next(numbers)}
        rewritten.append(message)
    return rewritten


def _joined(messages: Sequence[Message]) -> list[Message]:
    """Neighbors of one role become one turn. Calls and their results stay apart."""
    joined: list[Message] = []
    for (_, is_text), run in groupby(messages, lambda m: (m["role"], m["role"] != "tool" and "tool_calls" not in m)):
        turns = list(run)
        joined += [{**turns[0], "content": paragraphs(*(turn["content"] for turn in turns))}] if is_text else turns
    return joined


def _user_first(messages: Sequence[Message]) -> list[Message]:
    first = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    is_missing = first == len(messages) or messages[first]["role"] != "user"
    return [*messages[:first], *[_user("")] * is_missing, *messages[first:]]


def _system_as_user(messages: Sequence[Message], kept: int = 0) -> list[Message]:
    return _joined([*messages[:kept], *(_user(m["content"]) if m["role"] == "system" else m for m in messages[kept:])])


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """A turn's text goes ahead of its calls, and each call ahead of its own result."""
    turns: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            turns += waiting
            waiting = [{**message, "content": "", "tool_calls": [call]} for call in message.get("tool_calls", ())]
        elif waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting]
            turns.append(waiting.pop(ids.index(id) if (id := message.get("tool_call_id")) in ids else 0))
        if "tool_calls" not in message:
            turns.append(message)
        elif message["content"]:
            turns.append({"role": "assistant", "content": message["content"]})
    return turns + waiting


def _calls_as_text(messages: Sequence[Message]) -> list[Message]:
    return [calls_as_text(message) for message in messages]


def _results_as_user(messages: Sequence[Message]) -> list[Message]:
    return _joined([_user(f"Tool result: {m['content']}") if m["role"] == "tool" else m for m in messages])


def _one_turn(messages: Sequence[Message]) -> list[Message]:
    """But for a last assistant turn, which the model is to continue."""
    end = len(messages) - is_prefilled(messages)
    return [_user(paragraphs(*transcript(messages[:end]))), *messages[end:]] if len(messages) > 1 else list(messages)


def text_in_parts(messages: Sequence[Message]) -> list[Message]:
    """Some templates of models that also see images take nothing else."""
    return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


_STEPS: list[Any] = [
    *(_nine_digit_ids, _joined, _user_first, partial(_system_as_user, kept=1), _one_call_a_turn, with_tools_as_text),
    *(_system_as_user, _calls_as_text, _results_as_user, _one_turn, text_in_parts),
]
"""In the order in which they apply, which is also from the least change to the most."""
