"""An answer that breaks its schema is asked for once more, with the reason, in a further round of its task."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from prefixflow.pipeline.prompts.messages import Message, is_prefilled
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tasks.fitting.excerpts import truncate
from prefixflow.pipeline.tasks.fitting.window import JOIN_TOKENS, Window
from prefixflow.pipeline.tasks.prompt import Program, Prompt, Prompts

_REASON_CHARACTERS = 400


def needs_retry(answers: Sequence[Answer]) -> bool:
    """Takes a task's answers of one round. Any other error fails the row whatever a retry gives."""
    failed = [answer for answer in answers if answer.error_code]
    return bool(failed) and all(answer.is_retried for answer in failed)


def with_retry(program: Program, window: Window) -> Program:
    prompts = next(program)
    while not needs_retry(answers := (yield prompts)):
        prompts = program.send(answers)
    yield partial(_retries, prompts, answers, window)


def settled(answers: list[Answer]) -> list[Answer]:
    """A row's answers with each retry as the answer, right behind its first try, whose stage is then `rejected`."""
    retries: defaultdict[tuple[str, int | None], deque[Answer]] = defaultdict(deque)
    for answer in answers:
        if answer.stage == "retry":
            retries[answer.task, answer.item].append(answer)
    if not retries:
        return answers
    result = []
    for answer in answers:
        if answer.is_retried and (own := retries[answer.task, answer.item]):
            retry = replace(own.popleft(), stage="answer", choice=answer.choice)
            if retry.error_code == "too_long":
                retry.error_code = answer.error_code
                retry.error = f"{answer.error}. The window has no room to try again."
            result += [replace(answer, stage="rejected"), retry]
        elif answer.stage != "retry":
            result.append(answer)
    return result


def _retries(prompts: Prompts, answers: list[Answer], window: Window) -> Iterator[Prompt]:
    first = {(prompt.item, prompt.choice): prompt for prompt in prompts()}
    for answer in answers:
        if answer.is_retried:
            prompt = first.get((answer.item, answer.choice)) or first[None, answer.choice]
            yield _fitted(prompt, answer, window)


def _fitted(first: Prompt, answer: Answer, window: Window) -> Prompt:
    """A text that was cut to fill the window gives up its middle. Otherwise the answer gives up its spare room."""
    retry = _retry(first, answer, window)
    if window.fits(retry):
        return retry
    if first.fitted_by or first.span:
        longest = max(first.messages, key=lambda message: len(message.get("content") or ""))
        if (room := window.count(longest["content"]) + window.room(retry) - JOIN_TOKENS) > 0:
            text, dropped = truncate(longest["content"], room, "both", window)
            messages = [{**each, "content": text} if each is longest else each for each in first.messages]
            cut = replace(first, messages=messages, text=window.chat.render(messages, first.tools))
            return _retry(cut.fitted("truncate", dropped), answer, window)
    if (limit := retry.decoding.max_tokens) and (left := limit + window.room(retry)) > 0:
        return replace(retry, decoding=retry.decoding.changed(max_tokens=left))
    return retry


def _retry(first: Prompt, answer: Answer, window: Window) -> Prompt:
    chat, decoding, wrong, cause = window.chat, first.decoding, answer.text or "", answer.cause
    if len(cause) > _REASON_CHARACTERS:  # It quotes the value, and ends with what is wrong with it.
        cause = f"{cause[: _REASON_CHARACTERS // 2]} ... {cause[-_REASON_CHARACTERS // 2 :]}"
    reason = f"{cause[:1].upper()}{cause[1:]}. Correct that, and answer again with the whole JSON."
    messages: list[Message] = list(first.messages)
    if first.is_raw or chat.raw:
        text = first.text + chat.tokenizer.escape(f"{wrong}\n\n{reason}\n")
    else:
        begun = [messages.pop()] if is_prefilled(messages) else []
        written = "".join(turn["content"] for turn in begun) + wrong
        messages += [{"role": "assistant", "content": written}, {"role": "user", "content": reason}, *begun]
        text = chat.render(messages, first.tools, bool(decoding.thinking))
    if decoding.seed is not None:  # Its prompt is its own, so it is a request by itself, and no later choice.
        decoding = decoding.changed(seed=decoding.seed ^ first.choice)
    return replace(first, text=text, messages=messages, decoding=decoding, stage="retry", choice=0, quoted=wrong)
