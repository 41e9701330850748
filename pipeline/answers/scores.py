"""An answer's scores or log-probabilities as one JSON text, which is how the cache stores them."""

import json
from typing import Any

from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.templates.template import to_json


def dump_scores(answer: Answer) -> str | None:
    if answer.logprobs is not None:
        return to_json([[(token.hex(), logprob) for token, logprob in ranking] for ranking in answer.logprobs])
    return None if answer.scores is None else to_json(dict(answer.scores))


def load_scores(text: str | None) -> dict[str, Any]:
    """As fields of an `Answer`."""
    if text is None:
        return {}
    if isinstance(stored := json.loads(text), dict):
        return {"scores": list(stored.items())}
    return {"logprobs": [[(bytes.fromhex(token), logprob) for token, logprob in ranking] for ranking in stored]}
