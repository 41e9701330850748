"""The job's own model as the verifier."""

import json
from collections.abc import Callable, Sequence
from functools import partial

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.caches.semantic.verifiers import Pair, Verifier, load_cross_encoder
from prefixflow.pipeline.job.semantic import OWN_MODEL
from prefixflow.pipeline.planning.builder import RequestBuilder
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.records import Answer, Origin, Request
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.prompt import prompt_for

AnswerAlone = Callable[[list[Request]], list[Answer]]
"""A back end's `answer_alone`."""

_QUESTION = "First text: {}\nSecond text: {}\nDo the two texts mean the same? Answer yes or no."
_YES_OR_NO = Decoding(labels=("yes", "no"), scores=True)


def choose_verifier(name: str, builder: RequestBuilder, answer_alone: AnswerAlone) -> Verifier:
    """It loads when it first has something to read."""
    if name == OWN_MODEL:
        return partial(model_doubts, builder, answer_alone)
    return lambda pairs: load_cross_encoder(name)(pairs)


def model_doubts(builder: RequestBuilder, answer_alone: AnswerAlone, pairs: Sequence[Pair]) -> list[float]:
    """The probability of `no`."""
    chat, task, drafts = builder.model.chat, next(iter(builder.encoder.openings)), []
    for order, pair in enumerate(pairs):
        question = _QUESTION.format(*(json.dumps(text, ensure_ascii=False) for text in pair))
        content = chat.tokenizer.escape(question) if chat.raw else question
        prompt = prompt_for([{"role": "user", "content": content}], (), _YES_OR_NO, chat)
        origin = Origin(order=order, row=order, task=task.name)
        drafts.append(Draft(origin, task, Row(order, f"pair {order}", {}), prompt))
    requests = list(builder.encoder.requests(drafts))
    answers = answer_alone(requests) if requests else []
    doubts = {each.order: dict(each.scores)["no"] for each in answers if each.scores}
    return [doubts.get(order, 1.0) for order in range(len(pairs))]
